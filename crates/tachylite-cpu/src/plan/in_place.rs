//! In-place results: they take the place of an input, such as a residual, that nothing reads
//! afterwards.
//!
//! That saves a buffer, and the kernel writes to cache lines that it has just fetched. In return
//! every kernel reads an element of its epilogue's inputs before it writes that element's result.

use tachylite_ir::{Op, TensorType};
use tachylite_target::{Buffer, Kernel, Schedule, Temporary};

/// Moves each result that can into the temporary of such an input. Its own is left empty.
pub fn reuse_dead_inputs(schedule: &mut Schedule) {
    let Schedule {
        kernels,
        temporaries,
        ..
    } = schedule;
    let mut homes = Vec::from_iter(0..temporaries.len());
    for kernel in kernels {
        for buffer in kernel.inputs.iter_mut().chain(&mut kernel.outputs) {
            if let Buffer::Temporary(index) = buffer {
                *index = homes[*index];
            }
        }
        if let Some((input, result)) = dead_input(kernel, temporaries) {
            (homes[result], kernel.outputs[0]) = (input, Buffer::Temporary(input));
            temporaries[input].last_step = temporaries[result].last_step;
            let ty = &mut temporaries[result].ty;
            *ty = TensorType::new(ty.dtype, [0_usize]);
        }
    }
}

/// A temporary that the kernel is the last to read, and only where it stores; and its result.
fn dead_input(kernel: &Kernel, temporaries: &[Temporary]) -> Option<(usize, usize)> {
    let (fused, &[Buffer::Temporary(result)]) = (&kernel.fused, &kernel.outputs[..]) else {
        return None;
    };
    // A layer that narrows has a larger input than either, and is better left free to end a chain.
    if let (Some(Op::Conv(_)), [input, _]) = (&fused.anchor, &fused.operands[..])
        && let [Some(inputs), Some(outputs)] =
            [&input.shape, &fused.shape].map(|shape| shape.last()?.as_constant())
        && outputs < inputs
    {
        return None;
    }
    let is_dead = |&input: &usize| {
        let is_it = |position: usize| kernel.inputs[position] == Buffer::Temporary(input);
        let mut of_operands = fused
            .operands
            .iter()
            .flat_map(|operand| operand.expr.loads());
        let mut of_epilogue = fused.epilogue.loads().filter(|load| is_it(load.0));
        input != result
            && temporaries[input].last_step == kernel.step
            && temporaries[result].first_step == kernel.step
            && temporaries[input].ty == temporaries[result].ty
            && !of_operands.any(|load| is_it(load.0))
            && of_epilogue.all(|(_, layout)| *layout == fused.stores[0].layout)
    };
    let mut inputs = kernel.inputs.iter().filter_map(|buffer| match *buffer {
        Buffer::Temporary(index) => Some(index),
        _ => None,
    });
    Some((inputs.find(is_dead)?, result))
}
