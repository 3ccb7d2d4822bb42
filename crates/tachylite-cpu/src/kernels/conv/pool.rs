//! Max and sum pooling.

use tachylite_ir::{self as ir, DType, Reduction, Result};

use super::sliding::{can_slide, windowed};
use super::{channelwise, prologue};
use crate::base::view::{Access, Grouping, Place};
use crate::elements::ComputeType;
use crate::kernels::binder::Binder;
use crate::kernels::gemm::input_words;
use crate::kernels::naive;
use crate::microkernels::Channelwise;

/// The axes that a pool slides over, and those that serve as its channels. These are the last ones
/// without a window, or else the first if they fill more of a vector.
fn arrange_pool(windows: &[ir::Window], shape: &[usize], lanes: usize) -> Grouping {
    let (rank, is_unit) = (shape.len(), |window: &&ir::Window| {
        **window == ir::Window::UNIT
    });
    let leading = windows.iter().take_while(is_unit).count();
    let end = rank - usize::from(windows.last().as_ref().is_some_and(is_unit));
    let [first, last] =
        [&shape[..leading], &shape[end..]].map(|sizes| sizes.iter().product::<usize>());
    match leading < end && last < first.min(lanes) {
        true => Grouping {
            rows: (leading..rank).collect(),
            columns: (0..leading).collect(),
        },
        false => Grouping::split(end, rank),
    }
}

pub fn bind(binder: &mut Binder<'_>, reduction: Reduction, windows: &[ir::Window]) -> Result<()> {
    let dtype = binder.fused.operands[0].dtype();
    let is_small = dtype.bits() <= 16 && reduction == Reduction::Max;
    let compute_type = if is_small {
        ComputeType::F32
    } else {
        ComputeType::of(dtype)
    };
    let grouping = arrange_pool(windows, &binder.shape, binder.microkernels.lanes());
    let order = [&grouping.rows[..], &grouping.columns].concat();
    let suits = |access: &Access| can_slide(access, &grouping);
    let (values, pending) = match grouping.columns == [grouping.rows.len()] {
        // With channels last, a narrower type is widened in bands.
        true if compute_type == ComputeType::F32 => input_words(
            binder,
            binder.microkernels.gemms().for_floats(DType::F32),
            suits,
        )?,
        _ => (
            binder.operand_in_order(0, compute_type.dtype(), &order, suits)?,
            None,
        ),
    };
    let input = windowed(
        binder,
        &values,
        grouping.rows.iter().map(|&axis| (axis, &windows[axis])),
    )?;
    if compute_type != ComputeType::F32 {
        return naive::pool(binder, input, &grouping, reduction);
    }
    let kind = if reduction == Reduction::Max {
        Channelwise::Maximum
    } else {
        Channelwise::Sum
    };
    channelwise::bind(binder, input, &grouping, kind, (Place::Nowhere, 0))?;
    pending.map_or(Ok(()), |pending| prologue::supply(binder, pending))
}
