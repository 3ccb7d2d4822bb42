//! Liveness: how much of a module's memory is in use at each step, and what that leaves for scratch
//! memory.

use std::collections::HashMap;

use itertools::Itertools;
use tachylite_ir::{Fused, Sizes, TensorType};
use tachylite_target::{Lifetime, Schedule};

/// Scratch memory may add this part to the most that is live at one time.
const SCRATCH_DIVISOR: usize = 8;

/// The bytes of the buffers that are in use, for each step up to the last that has any.
pub(super) fn live_bytes(buffers: &[Lifetime]) -> Vec<usize> {
    let steps = buffers.iter().map(|buffer| buffer.last_step + 1).max();
    let mut live = vec![0_usize; steps.unwrap_or(0)];
    for buffer in buffers {
        for bytes in &mut live[buffer.first_step..=buffer.last_step] {
            *bytes = bytes.saturating_add(buffer.bytes);
        }
    }
    live
}

/// The scratch bytes that each distinct kernel can have, wherever it occurs, with little growth of
/// the arena. The kernels of a step share what its temporaries leave.
pub(super) fn scratch_budget<'a>(
    schedule: &'a Schedule,
    sizes: &Sizes,
) -> HashMap<&'a Fused, usize> {
    // A bucket's rounded sizes can make a derived size negative.
    let bytes = |ty: &TensorType| ty.bytes(sizes).unwrap_or(0);
    let lifetimes = schedule.temporaries.iter().map(|temporary| Lifetime {
        bytes: bytes(&temporary.ty),
        first_step: temporary.first_step,
        last_step: temporary.last_step,
    });
    let live = live_bytes(&Vec::from_iter(lifetimes));
    let peak = live.iter().copied().max().unwrap_or(0);
    let ports = schedule.inputs.iter().chain(&schedule.outputs);
    let allowance = ports.map(bytes).fold(peak, usize::saturating_add) / SCRATCH_DIVISOR;

    let steps = (schedule.kernels).chunk_by(|first, second| first.step == second.step);
    let shares = steps.flat_map(|kernels| {
        let unused = peak - live.get(kernels[0].step).unwrap_or(&0);
        let share = unused.saturating_add(allowance) / kernels.len();
        kernels.iter().map(move |kernel| (&*kernel.fused, share))
    });
    shares.into_grouping_map().min()
}
