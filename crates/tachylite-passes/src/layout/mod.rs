//! Layout propagation: convolutions become channels-last (NHWC), and stay so from one layer to the
//! next.
//!
//! Each convolution is wrapped in a pair of transposes. The one after it then sinks through every
//! operator that does not care about the order of axes, until it cancels against the one before the
//! next convolution. Fusion turns those that are left into the layouts of loads and stores.

mod reshape;

use tachylite_ir::{
    Conv, ConvLayout, Module, Op, Result, Slice, ValueId, inverse_permutation, permuted,
};

use crate::rewrite::{Rewriter, Rewritten, broadcast_constant, need, rewrite};
use crate::simplify::followed_by_simplify;

/// Makes every convolution channels-last, between a pair of transposes.
pub fn move_channels_last(module: &Module) -> Result<Module> {
    rewrite(module, &followed_by_simplify(&[wrap_conv]))
}

/// Transpose sinking: moves transposes towards the outputs, so that they meet and cancel.
pub fn sink_transposes(module: &Module) -> Result<Module> {
    let rules = followed_by_simplify(&[
        sink_through_elementwise,
        sink_through_concat,
        sink_through_reduce,
        reduce_all_in_memory_order,
        sink_through_axis_operator,
        reshape::sink_through_reshape,
        reshape::normalize_in_memory_order,
    ]);
    rewrite(module, &rules)
}

fn wrap_conv(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Op::Conv(conv @ Conv { layout: ConvLayout::ChannelsFirst, .. }) = rewriter.op(value));
    let op = Op::Conv(Conv {
        layout: ConvLayout::ChannelsLast,
        ..conv.clone()
    });
    let mut channels_last: Vec<_> = (0..rewriter.ty(value).rank()).collect();
    channels_last[1..].rotate_left(1);
    sink(rewriter, value, op, &inverse_permutation(&channels_last))
}

/// Replaces a value with `transpose(op(untransposed inputs))`.
fn sink(rewriter: &mut Rewriter<'_>, value: ValueId, op: Op, permutation: &[usize]) -> Rewritten {
    let undo = Op::Transpose(inverse_permutation(permutation));
    let mut inputs = rewriter[value].inputs.clone();
    for input in &mut inputs {
        *input = rewriter.emit(undo.clone(), &[*input])?;
    }
    let result = rewriter.emit(op, &inputs)?;
    rewriter.transpose(result, permutation).map(Some)
}

fn permutation_of(rewriter: &Rewriter<'_>, value: ValueId) -> Option<Vec<usize>> {
    match rewriter.op(value) {
        Op::Transpose(permutation) => Some(permutation.clone()),
        _ => None,
    }
}

/// The value that a chain of views reads.
fn beneath_views(rewriter: &Rewriter<'_>, mut value: ValueId) -> ValueId {
    while rewriter.op(value).is_view() {
        value = rewriter.input(value);
    }
    value
}

/// The input that is computed last, whose kernel an elementwise operator will join. Views of the
/// inputs do not change which it is, so a transpose that has sunk is never brought back.
fn leading_input(rewriter: &Rewriter<'_>, value: ValueId) -> Option<ValueId> {
    let inputs = rewriter[value].inputs.iter();
    let sources = inputs.map(|&input| (input, beneath_views(rewriter, input)));
    let varying = sources.filter(|&(input, source)| {
        !matches!(rewriter.op(input), Op::Broadcast(_))
            && !matches!(rewriter.op(source), Op::Literal(_))
    });
    Some(varying.max_by_key(|&(_, source)| source)?.0)
}

fn sink_through_elementwise(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let op @ Op::Elementwise(_) = rewriter.op(value).clone());
    need!(let Some(leader) = leading_input(rewriter, value));
    if let Some(permutation) = permutation_of(rewriter, leader) {
        return sink(rewriter, value, op, &permutation);
    }
    // A reshape that merges transposed axes sinks first, and lets the transpose follow.
    need!(let Op::Reshape(shape) = rewriter.op(leader).clone());
    let transposed = rewriter.input(leader);
    need!(permutation_of(rewriter, transposed).is_some());
    let mut inputs = rewriter[value].inputs.clone();
    for input in &mut inputs {
        *input = rewriter.reshape(*input, &rewriter.shape(transposed))?;
    }
    let result = rewriter.emit(op, &inputs)?;
    rewriter.reshape(result, &shape).map(Some)
}

/// Follows the leading input if the others agree, or if it would otherwise be read across memory.
fn sink_through_concat(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Concat { axis } = rewriter.op(value));
    need!(let Some(leader) = leading_input(rewriter, value));
    need!(let Some(permutation) = permutation_of(rewriter, leader));
    let agrees = |&input: &ValueId| {
        broadcast_constant(rewriter, input).is_some()
            || permutation_of(rewriter, input).as_ref() == Some(&permutation)
    };
    let keeps_rows = permutation.last() == Some(&(permutation.len() - 1));
    need!(!keeps_rows || rewriter[value].inputs.iter().all(agrees));
    let axis = permutation[axis];
    sink(rewriter, value, Op::Concat { axis }, &permutation)
}

fn sink_through_reduce(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Op::Reduce { reduction, axes } = rewriter.op(value).clone());
    let input = rewriter.input(value);
    need!(let Some(mut permutation) = permutation_of(rewriter, input));
    let mut axes = permuted(&permutation, &axes);
    axes.sort_unstable();
    permutation.retain(|axis| !axes.contains(axis));
    for kept in &mut permutation {
        *kept -= axes.partition_point(|reduced| reduced < kept);
    }
    let reduced = rewriter.emit(Op::Reduce { reduction, axes }, &[rewriter.input(input)])?;
    rewriter.transpose(reduced, &permutation).map(Some)
}

/// A reduction of every axis does not mind a reshape, which would hide a transpose from it.
fn reduce_all_in_memory_order(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((&Op::Reduce { reduction, .. }, [reshaped])) = rewriter.parts(value));
    need!(let Some((Op::Reshape(_), [transposed])) = rewriter.parts(reshaped));
    need!(rewriter.ty(value).rank() == 0 && permutation_of(rewriter, transposed).is_some());
    let axes = (0..rewriter.ty(transposed).rank()).collect();
    rewriter
        .emit(Op::Reduce { reduction, axes }, &[transposed])
        .map(Some)
}

/// Operators that keep the rank and treat each axis on its own.
fn sink_through_axis_operator(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let [input, ref others @ ..] = rewriter[value].inputs[..]);
    need!(let Some(permutation) = permutation_of(rewriter, input));
    let inverse = inverse_permutation(&permutation);
    let mut op = rewriter.op(value).clone();
    match &mut op {
        Op::Slice(Slice { axis, .. }) => *axis = permutation[*axis],
        Op::Gather { axis } if rewriter.ty(others[0]).rank() == 1 => *axis = permutation[*axis],
        Op::GatherReduce { axis, .. } if rewriter.ty(others[0]).rank() == 2 => {
            *axis = permutation[*axis];
        }
        Op::Pad { padding, .. } => *padding = permuted(padding, &inverse),
        Op::WindowReduce { windows, .. } => *windows = permuted(windows, &inverse),
        _ => return Ok(None),
    }
    let inputs = [&[rewriter.input(input)], others].concat();
    let result = rewriter.emit(op, &inputs)?;
    rewriter.transpose(result, &permutation).map(Some)
}
