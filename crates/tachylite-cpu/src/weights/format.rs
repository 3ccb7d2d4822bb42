//! The packed formats of weights, and which one a kernel gets. For a convolution that is also the
//! choice of algorithm.

use tachylite_ir::{Constant, Conv, DType, Fused, Op, Operand, Recurrent, Sizes};

use super::panels::Panels;
use super::winograd_cost::best_tile;
use crate::elements::ComputeType;
use crate::microkernels::{GemmConfig, Microkernels, WinogradTile};
use crate::simd::MAX_LANES;

/// How a weight is laid out. All but the first two hold 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Row-major and aligned.
    Plain,
    /// Row-major at any alignment, so that a gather's table is read from its file.
    Table,
    /// The right side of a matmul, as [`Panels`]. Floats take a compressed form if they have one.
    Matrix(GemmConfig),
    /// A convolution's filters: [`Panels`] for each group, with taps and channels as the depth.
    ///
    /// Each tap's channels are filled up to whole words. For a shifted input, both kinds of panels
    /// are followed by a row per matrix of compensation: what the shift adds to the sums, negated.
    Filters { groups: usize, gemm: GemmConfig },
    /// Filters for [`Channelwise`](crate::microkernels::Channelwise) tiles: a row of all output
    /// channels for each tap and each channel of a group.
    Channelwise,
    /// Transformed 3×3 filters: [`Panels`] for each position. Their depth is the channels, for
    /// each tap of any axes before the last two.
    Winograd(WinogradTile),
    /// 3×3 filters that are transformed as they are used: [`Panels`] with nine rows, one for each
    /// tap, for each step of that depth.
    WinogradOnTheFly(WinogradTile),
}

/// A constant, and the form in which a kernel wants it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Request {
    pub constant: Constant,
    /// The shape under which the kernel reads it.
    pub shape: Vec<usize>,
    pub format: Format,
}

impl Format {
    /// The format for a kernel's second operand, a constant of the given shape, if it has a use for
    /// one. `hints` are typical sizes.
    pub fn choose(
        fused: &Fused,
        constant: &Constant,
        shape: &[usize],
        hints: &Sizes,
        microkernels: &dyn Microkernels,
    ) -> Option<Self> {
        let (anchor, terms) = (fused.anchor.as_ref()?, shape.iter().skip(1).product());
        if let Op::Recurrent(layer) = anchor {
            let format = Self::for_recurrent(layer, fused.operands[1].dtype(), microkernels);
            return format.filter(|_| !shape.contains(&0));
        }
        let is_float = ComputeType::of(fused.operands[1].dtype()) == ComputeType::F32;
        let (gemms, dtypes) = (
            microkernels.gemms(),
            [0, 1].map(|at| fused.operands[at].dtype()),
        );
        let gemm = match is_float {
            // Codes stay compressed, and the microkernel is then chosen for each number of rows.
            true if constant.as_quantized().is_some() && !matches!(anchor, Op::Conv(_)) => {
                Some(gemms.for_floats(DType::F32))
            }
            true => {
                let depth = fused.operands[0].shape.last()?.as_constant()? as usize;
                Some(gemms.for_rows_of(dtypes[0], depth))
            }
            false => gemms
                .choose(dtypes, DType::I32)
                .filter(|_| sums_in_i32(fused)),
        };
        let gemm = gemm.filter(|_| !shape.contains(&0))?;
        match (anchor, shape) {
            (Op::MatMul { .. }, [_, 1]) if is_float => None,
            (Op::MatMul { .. }, [_, _]) | (Op::GatherMatMul, _) => Some(Self::Matrix(gemm)),
            (Op::Conv(conv), &[outputs, .., channels]) => {
                let (groups, takes_floats) =
                    (conv.groups, is_float || is_exact_in_floats(fused, terms));
                // An integer GEMM is quicker once a group fills a vector.
                let widest = microkernels.lanes() - usize::from(!is_float);
                let is_narrow = channels == 1
                    || (groups > 1 && channels.is_power_of_two() && channels <= widest);
                // A few outputs for each channel are a depthwise filter on copies of it.
                let has_few_copies =
                    channels == 1 && groups > 1 && outputs < groups * microkernels.lanes();
                if takes_floats && (has_few_copies || is_narrow && outputs == groups * channels) {
                    return Some(Self::Channelwise);
                }
                if groups > 1 && !channels.is_multiple_of(gemm.spec.per_word()) {
                    return takes_floats.then_some(Self::Filters {
                        groups,
                        gemm: gemms.for_floats(DType::F32),
                    });
                }
                let result = fused.shape.evaluate(hints).ok().filter(|_| is_float);
                let tiled = result
                    .and_then(|result| best_tile(conv, &result, channels, gemm.spec, microkernels));
                Some(match tiled {
                    Some((tile, true)) => Self::Winograd(tile),
                    Some((tile, false)) => Self::WinogradOnTheFly(tile),
                    None => Self::Filters { groups, gemm },
                })
            }
            _ => None,
        }
    }

    /// A matrix for each gate, so that a block of units starts a panel in all of them.
    fn for_recurrent(
        layer: &Recurrent,
        weights: DType,
        microkernels: &dyn Microkernels,
    ) -> Option<Self> {
        let gemms = microkernels.gemms();
        // A shifted input's compensation serves any zero point, and `i16`s are centred and need none.
        let gemm = match layer.is_quantized {
            true => (gemms.choose([DType::I8, weights], DType::I32))
                .filter(|gemm| gemm.is_shifted && !gemm.spec.saturates)
                .or_else(|| gemms.choose([DType::I16, weights], DType::I32))?,
            false => gemms.for_floats(DType::F32),
        };
        let groups = layer.directions() * layer.cell.gates();
        Some(Self::Filters { groups, gemm })
    }

    /// The GEMM microkernel that the panels are for.
    pub fn gemm(self, microkernels: &dyn Microkernels) -> GemmConfig {
        match self {
            Self::Matrix(gemm) | Self::Filters { gemm, .. } => gemm,
            _ => microkernels.gemms().for_floats(DType::F32),
        }
    }

    /// Whether its panels are in their GEMM microkernel's own layout, rather than row-major.
    pub fn is_gemm_operand(self) -> bool {
        matches!(
            self,
            Self::Matrix(_) | Self::Filters { .. } | Self::Winograd(_)
        )
    }

    /// The number of matrices in a weight of the given shape, and their row-major panels.
    pub fn matrices(self, shape: &[usize], microkernels: &dyn Microkernels) -> (usize, Panels) {
        let rest = || shape[1..].iter().product::<usize>();
        let (count, depth, columns) = match self {
            Self::Plain | Self::Table => (0, 0, 0),
            Self::Matrix(gemm) => (1, shape[0].div_ceil(gemm.spec.per_word()), shape[1]),
            Self::Filters { groups, gemm } => {
                let channels = shape[shape.len() - 1];
                (
                    groups,
                    rest() / channels * channels.div_ceil(gemm.spec.per_word()),
                    shape[0] / groups,
                )
            }
            Self::Channelwise => (1, rest(), Self::channelwise_stride(shape[0])),
            Self::WinogradOnTheFly(_) => (1, rest(), shape[0]),
            Self::Winograd(tile_size) => (tile_size.positions(), rest() / 9, shape[0]),
        };
        let mut panels = Panels::row_major(self.gemm(microkernels).spec, depth, columns);
        if self == Self::Channelwise {
            panels.padded_columns = columns;
        }
        (count, panels)
    }

    /// The distance between the rows of [`Self::Channelwise`] filters. An odd number of cache lines
    /// spreads the taps of a channel over all the sets of a cache.
    pub fn channelwise_stride(channels: usize) -> usize {
        (channels.div_ceil(MAX_LANES) | 1) * MAX_LANES
    }

    /// The most words that packing writes.
    pub fn len(self, shape: &[usize], microkernels: &dyn Microkernels) -> usize {
        let (count, panels) = self.matrices(shape, microkernels);
        let gemm = self.gemm(microkernels);
        let panels = match self.is_gemm_operand() {
            true => panels.packed(gemm.spec),
            false => panels,
        };
        panels.offset(count, 0) + usize::from(gemm.is_shifted) * count * panels.padded_columns
    }
}

fn sums_in_i32(fused: &Fused) -> bool {
    matches!(
        fused.anchor,
        Some(
            Op::MatMul {
                accumulator: DType::I32
            } | Op::Conv(Conv {
                accumulator: DType::I32,
                ..
            })
        )
    )
}

/// Whether a kernel sums products of bytes, and so few of them that `f32` loses nothing.
pub fn is_exact_in_floats(fused: &Fused, terms: usize) -> bool {
    const MAX_TERMS: usize = (1 << f32::MANTISSA_DIGITS) / (255 * 255);
    let is_byte = |operand: &Operand| operand.dtype().bits() == 8;
    sums_in_i32(fused) && fused.operands.iter().all(is_byte) && terms <= MAX_TERMS
}
