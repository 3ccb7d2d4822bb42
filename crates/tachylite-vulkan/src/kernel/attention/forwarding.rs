//! Store-to-load forwarding for the newest key and value of a paged KV cache.
//!
//! In decode, the kernels that write them do next to nothing, but the barrier after them costs as
//! much as any. So a write of a single row moves into the step of the attention that reads it. That
//! attention leaves the row's slot alone, and computes the row for itself.

use tachylite_ir::{Expr, Layout, Op};
use tachylite_target::{Buffer, Kernel, Schedule};

use crate::kernel::KernelContext;
use crate::kernel::scatter::ScatterOperands;

/// The positions of the keys and the values among attention's operands.
const POOLS: [usize; 2] = [1, 2];

/// Moves each write of one row into the step of its first readers, if they can all forward it.
pub(crate) fn overlap_kv_writes(schedule: &mut Schedule) {
    for position in 0..schedule.kernels.len() {
        let Some(step) = step_of_readers(&schedule.kernels, &schedule.kernels[position]) else {
            continue;
        };
        let write = &mut schedule.kernels[position];
        write.step = step;
        for input in &write.inputs {
            if let Buffer::Temporary(temporary) = *input {
                let last_step = &mut schedule.temporaries[temporary].last_step;
                *last_step = step.max(*last_step);
            }
        }
    }
    schedule.kernels.sort_by_key(|kernel| kernel.step);
}

fn step_of_readers(kernels: &[Kernel], write: &Kernel) -> Option<usize> {
    let fused = &write.fused;
    if fused.anchor != Some(Op::ScatterInPlace) || fused.operands[1].shape[0] != 1 {
        return None;
    }
    let readers = || (kernels.iter()).filter(|kernel| kernel.inputs.contains(&write.outputs[0]));
    let step = readers().map(|reader| reader.step).min()?;
    let mut first_readers = readers().filter(|reader| reader.step == step);
    first_readers
        .all(|reader| can_forward(reader, write))
        .then_some(step)
}

/// Whether a kernel reads what another writes only as the keys or values of paged attention.
fn can_forward(reader: &Kernel, write: &Kernel) -> bool {
    let whole = Layout::contiguous(&write.fused.shape);
    let is_forwardable = |(position, expr): (usize, &Expr)| {
        !reads(reader, expr, write)
            || (POOLS.contains(&position) && expr.as_load().is_some_and(|load| *load.1 == whole))
    };
    matches!(reader.fused.anchor, Some(Op::PagedAttention(_)))
        && reader.fused.exprs().enumerate().all(is_forwardable)
}

fn reads(reader: &Kernel, expr: &Expr, write: &Kernel) -> bool {
    (expr.loads()).any(|(input, _)| write.outputs.contains(&reader.inputs[input]))
}

/// The writes that run beside an attention kernel.
pub(super) struct Forwarded {
    /// The kernel's inputs, and then those of the writes.
    pub inputs: Vec<Buffer>,
    /// Of the keys and of the values, with loads that count in `inputs`.
    pub writes: [Option<ForwardedWrite>; 2],
}

pub(super) struct ForwardedWrite {
    pub scatter: ScatterOperands,
    /// `[1, KV heads, head size]`.
    pub row: Expr,
}

impl Forwarded {
    pub fn find(context: KernelContext) -> Self {
        let reader = context.kernel;
        let mut inputs = reader.inputs.clone();
        let writes = POOLS.map(|position| {
            let pool = &context.fused.operands[position].expr;
            let mut concurrent = context.concurrent.iter();
            let write = concurrent.find(|write| {
                write.fused.anchor == Some(Op::ScatterInPlace) && reads(reader, pool, write)
            })?;
            let mut fused = (*write.fused).clone();
            for operand in &mut fused.operands {
                operand.expr.renumber_inputs(|input| inputs.len() + input);
            }
            inputs.extend_from_slice(&write.inputs);
            Some(ForwardedWrite {
                scatter: ScatterOperands::new(&fused),
                row: fused.operands.swap_remove(2).expr,
            })
        });
        Self { inputs, writes }
    }
}
