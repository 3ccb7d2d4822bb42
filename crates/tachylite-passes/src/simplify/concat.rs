//! Rules that shorten concatenations, or turn them into views.

use tachylite_ir::ScalarOp::{Mul, Neg};
use tachylite_ir::{Dim, Op, Scalar, Shape, Slice, ValueId};

use crate::rewrite::{Rewriter, Rewritten, Rule, need};

pub(super) const RULES: &[Rule] = &[
    drop_empty_inputs,
    merge_adjacent_slices,
    broadcast_repeated_input,
    rotate_half,
    slice_of_concat,
];

fn drop_empty_inputs(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Concat { axis } = rewriter.op(value));
    let mut inputs = rewriter[value].inputs.clone();
    inputs.retain(|&input| rewriter.ty(input).shape[axis] != 0);
    need!((1..rewriter[value].inputs.len()).contains(&inputs.len()));
    rewriter.emit(Op::Concat { axis }, &inputs).map(Some)
}

/// The source and the slice, if the value is consecutive positions along the axis.
fn as_range(rewriter: &Rewriter<'_>, value: ValueId, axis: usize) -> Option<(ValueId, Slice)> {
    match rewriter.op(value) {
        Op::Slice(slice) if slice.axis == axis && slice.step == 1 => {
            Some((rewriter.input(value), slice.clone()))
        }
        _ => None,
    }
}

/// Neighbouring slices of one value are one slice.
fn merge_adjacent_slices(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Concat { axis } = rewriter.op(value));
    let mut inputs: Vec<ValueId> = Vec::new();
    for input in rewriter[value].inputs.clone() {
        if let Some(last) = inputs.last_mut()
            && let Some((source, mut before)) = as_range(rewriter, *last, axis)
            && let Some((same, after)) = as_range(rewriter, input, axis)
            && (source, &before.start + &before.length) == (same, after.start)
        {
            before.length = before.length + after.length;
            *last = rewriter.emit(Op::Slice(before), &[source])?;
        } else {
            inputs.push(input);
        }
    }
    need!(inputs.len() < rewriter[value].inputs.len());
    rewriter.emit(Op::Concat { axis }, &inputs).map(Some)
}

/// The shape with an axis split into an outer and an inner one.
fn split(shape: &Shape, axis: usize, outer: impl Into<Dim>, inner: impl Into<Dim>) -> Shape {
    let mut split = shape.with(axis, inner);
    split.0.insert(axis, outer.into());
    split
}

fn broadcast_repeated_input(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Concat { axis } = rewriter.op(value));
    let (input, inputs) = (rewriter.input(value), &rewriter[value].inputs);
    need!(inputs.iter().all(|&other| other == input));
    let (count, shape) = (inputs.len(), rewriter.shape(input));
    let single = rewriter.reshape(input, &split(&shape, axis, 1, &shape[axis]))?;
    let repeated = rewriter.broadcast(single, &split(&shape, axis, count, &shape[axis]))?;
    rewriter.reshape(repeated, &rewriter.shape(value)).map(Some)
}

/// The halves of a value in the other order, negated or not, as a rotary embedding has them. They
/// are a view times a sign, which fuses with the work around it.
fn rotate_half(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((&Op::Concat { axis }, [first, second])) = rewriter.parts(value));
    let [(first, first_sign), (second, second_sign)] =
        [first, second].map(|half| match rewriter.operands(half, Neg) {
            Some([negated]) => (negated, -1),
            None => (half, 1),
        });
    need!(let Some((source, upper)) = as_range(rewriter, first, axis));
    need!(let Some((same, lower)) = as_range(rewriter, second, axis));
    let (ty, half) = (rewriter.ty(source).clone(), lower.length);
    need!(source == same && lower.start == 0 && upper.start == half && upper.length == half);
    need!(ty.dtype.is_float() && ty.shape[axis] == &half * 2);

    let paired = split(&ty.shape, axis, 2, &half);
    let pairs = rewriter.reshape(source, &paired)?;
    let backwards = Slice {
        axis,
        start: Dim::ONE,
        length: 2.into(),
        step: -1,
    };
    let swapped = rewriter.emit(Op::Slice(backwards), &[pairs])?;
    let swapped = rewriter.reshape(swapped, &ty.shape)?;
    let half_row = Shape(vec![Dim::ONE; ty.rank()]).with(axis, half);
    let mut signs = Vec::new();
    for sign in [first_sign, second_sign] {
        signs.push(rewriter.splat(Scalar::from_i64(ty.dtype, sign), &half_row)?);
    }
    let signs = rewriter.emit(Op::Concat { axis }, &signs)?;
    let signs = rewriter.broadcast(signs, &ty.shape)?;
    rewriter.emit(Mul, &[swapped, signs]).map(Some)
}

/// A slice that stays within one input of a concatenation needs no other.
fn slice_of_concat(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Op::Slice(slice @ Slice { step: 1.., .. }) = rewriter.op(value));
    let concat = &rewriter[rewriter.input(value)];
    need!(concat.op == Op::Concat { axis: slice.axis });
    let mut start = slice.start.clone();
    for &input in &concat.inputs {
        let size = &rewriter.ty(input).shape[slice.axis];
        let last = &start + (&slice.length - 1) * slice.step;
        if start.is_never_negative() && (size - 1 - last).is_never_negative() {
            let within = Slice {
                start,
                ..slice.clone()
            };
            // A slice of a symbolic length may start past the end, if that length is 0.
            need!(
                rewriter
                    .result_type(&Op::Slice(within.clone()), &[input])
                    .is_ok()
            );
            return rewriter.emit(Op::Slice(within), &[input]).map(Some);
        }
        start = start - size;
    }
    Ok(None)
}
