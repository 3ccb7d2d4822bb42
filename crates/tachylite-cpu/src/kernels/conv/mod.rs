//! Convolution and pooling. The format that a convolution's weights were packed in decides its
//! algorithm: Winograd, depthwise, or an indirect GEMM.

mod channelwise;
pub mod depth_first;
mod depthwise;
pub mod pool;
mod prologue;
mod sliding;
mod winograd;
mod winograd_outliers;

use tachylite_ir::{self as ir, Conv, ConvLayout, DType, Result, ensure};

use self::sliding::{can_slide, windowed};
use self::winograd::Filters;
use super::binder::Binder;
use super::contraction::Contraction;
use super::matmul;
use crate::base::axis::Axis;
use crate::base::view::{Access, Grouping};
use crate::base::window::Windowed;
use crate::microkernels::{Channelwise, GemmConfig};
use crate::weights::Format;

/// Refuses a window with more taps than an indirection buffer should have entries.
pub fn check_windows(windows: &[ir::Window]) -> Result<()> {
    const MAX_TAPS: usize = 1 << 26;

    let taps = (windows.iter().map(|window| window.size)).fold(1, usize::saturating_mul);
    ensure!(
        taps <= MAX_TAPS,
        Unsupported,
        "the CPU target has no kernel for a window of {taps} positions"
    );
    Ok(())
}

/// The input with each channel repeated, so that every output channel has one of its own.
fn repeat_channels(binder: &mut Binder<'_>, copies: usize) -> Result<Access> {
    let mut shape = binder.operand_shape(0)?;
    let last = shape.len() - 1;
    let channels = Axis::linear(shape[last], copies as isize);
    shape[last] *= copies;
    let repeated = binder.temporary(DType::F32, &shape);
    for offset in 0..copies as isize {
        let mut copy = Access {
            offset,
            ..repeated.clone()
        };
        copy.axes[last] = channels.clone();
        binder.write_operand(0, copy)?;
    }
    Ok(repeated)
}

pub fn bind(binder: &mut Binder<'_>, conv: &Conv) -> Result<()> {
    ensure!(
        conv.layout == ConvLayout::ChannelsLast,
        Internal,
        "a convolution's channels are not last"
    );
    let rank = binder.shape.len();
    let config = matmul::choose_gemm(binder, binder.operand_shape(1)?[1..].iter().product());
    let (by_pixel, filters) = (Grouping::by_last_axis(rank), binder.operand_shape(1)?);
    let mut reads_bytes = false;
    let (words, depth, pending) = match (binder.weight, filters[0] / conv.groups, filters[rank - 1])
    {
        (Some((_, Format::Channelwise)), copies @ 2.., 1) => {
            (repeat_channels(binder, copies)?, 1, None)
        }
        (Some((_, Format::Channelwise)), _, depth)
            if depthwise::suits(binder, &conv.windows)
                && let Some(words) = depthwise::bytes_in_place(binder)? =>
        {
            reads_bytes = true;
            (words, depth, None)
        }
        _ => {
            let (words, pending) =
                matmul::input(binder, config, |access| can_slide(access, &by_pixel))?;
            let depth = words.axes[rank - 1].len() / conv.groups;
            (words, depth, pending)
        }
    };
    let over_batch = ir::Window::UNIT;
    let windows = [&over_batch].into_iter().chain(&conv.windows);
    let input = windowed(binder, &words, windows.enumerate())?;
    match binder.weight {
        Some((place, Format::Channelwise)) if depthwise::suits(binder, &conv.windows) => {
            depthwise::bind(binder, input, reads_bytes, place, depth)
        }
        _ => convolve(binder, input, config, conv.groups, depth),
    }?;
    pending.map_or(Ok(()), |pending| prologue::supply(binder, pending))
}

/// Adds the launch that suits the form of the weights. Each group reads `depth` words of a pixel.
fn convolve(
    binder: &mut Binder<'_>,
    input: Windowed,
    config: Option<GemmConfig>,
    groups: usize,
    depth: usize,
) -> Result<()> {
    let rank = binder.shape.len();
    match binder.weight {
        Some((place, Format::Winograd(tile_size))) => winograd::bind(
            binder,
            input,
            depth,
            (place, Filters::Transformed),
            tile_size,
        ),
        Some((place, Format::WinogradOnTheFly(tile_size))) => {
            let filters = Filters::untransformed(binder, tile_size);
            winograd::bind(binder, input, depth, (place, filters), tile_size)
        }
        Some((place, Format::Channelwise)) => {
            let kind = if depth == 1 {
                Channelwise::Depthwise
            } else {
                Channelwise::SmallGroups
            };
            let by_pixel = Grouping::by_last_axis(rank);
            channelwise::bind(binder, input, &by_pixel, kind, (place, depth))
        }
        _ => {
            let contraction = Contraction {
                input,
                batch: Axis::linear(groups, depth as isize),
                grouped: true,
                first_column: rank - 1,
                depth,
                columns: binder.shape[rank - 1] / groups,
                config,
                weights: matmul::weights(
                    binder,
                    config,
                    &Grouping {
                        rows: (1..rank).collect(),
                        columns: vec![0],
                    },
                )?,
            };
            matmul::contract(binder, contraction)
        }
    }
}
