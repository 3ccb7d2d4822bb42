//! The names that profiles give to the ways of running an operator.

use std::fmt;

use crate::microkernels::{Compressed, GemmSpec, WinogradTile};

/// How a kernel computes its anchor, where there is more than one way.
#[derive(Clone, Copy)]
pub enum Algorithm {
    Gemm(&'static GemmSpec, Option<Compressed>),
    Gemv(Option<Compressed>),
    Winograd {
        tile: WinogradTile,
        /// Whether the filters are transformed as they are used.
        is_on_the_fly: bool,
    },
    Depthwise,
    Channelwise,
    FlashAttention,
    FlashDecoding,
    Pairwise,
    Naive,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Gemm(spec, _) if spec.lhs == spec.rhs => {
                write!(formatter, "gemm {} {}x{}", spec.lhs, spec.mr, spec.nr)
            }
            Self::Gemm(spec, _) => {
                write!(
                    formatter,
                    "gemm {}{} {}x{}",
                    spec.lhs, spec.rhs, spec.mr, spec.nr
                )
            }
            Self::Gemv(_) => write!(formatter, "gemv"),
            Self::Winograd { tile, .. } => write!(formatter, "winograd {0}x{0}", tile.outputs()),
            Self::Depthwise => write!(formatter, "depthwise"),
            Self::Channelwise => write!(formatter, "channelwise"),
            Self::FlashAttention => write!(formatter, "flash attention"),
            Self::FlashDecoding => write!(formatter, "flash decoding"),
            Self::Pairwise => write!(formatter, "pairwise"),
            Self::Naive => write!(formatter, "naive"),
        }?;
        match *self {
            Self::Gemm(_, Some(form)) | Self::Gemv(Some(form)) => {
                write!(formatter, ", {}-bit weights", 32 / form.code.per_word())
            }
            Self::Winograd {
                is_on_the_fly: true,
                ..
            } => write!(formatter, ", filters on the fly"),
            _ => Ok(()),
        }
    }
}
