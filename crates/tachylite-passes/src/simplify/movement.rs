//! Rules that turn copying operators into views, or into nothing.

use tachylite_ir::{Dim, Op, Padding, Scalar, Slice, Type, ValueId, Window};

use crate::rewrite::{Rewriter, Rewritten, Rule, need};

pub(super) const RULES: &[Rule] = &[
    skip_empty_result,
    drop_identity,
    drop_empty_concat_inputs,
    gather_one_position,
    pad_inside_conv,
];

/// A tensor without elements needs no computing, nor does anything that only it uses.
fn skip_empty_result(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Type::Tensor(ty) = rewriter[value].ty.clone());
    let op = rewriter.op(value);
    need!(ty.shape.contains(&Dim::ZERO) && !op.is_source() && !op.is_view());
    let zero = Scalar::from_i64(ty.dtype, 0);
    rewriter.splat(zero, &ty.shape).map(Some)
}

fn drop_identity(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    let is_identity = match rewriter.op(value) {
        Op::Concat { .. } => rewriter[value].inputs.len() == 1,
        Op::Pad { padding, .. } => padding.iter().all(|ends| *ends == Padding::NONE),
        Op::WindowReduce { windows, .. } => windows.iter().all(|window| *window == Window::UNIT),
        Op::Reduce { axes, .. } => {
            let shape = &rewriter.ty(rewriter.input(value)).shape;
            axes.iter().all(|&axis| shape[axis] == 1)
        }
        _ => false,
    };
    need!(is_identity);
    let reshape = Op::Reshape(rewriter.shape(value));
    rewriter.emit(reshape, &[rewriter.input(value)]).map(Some)
}

fn drop_empty_concat_inputs(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let &Op::Concat { axis } = rewriter.op(value));
    let mut inputs = rewriter[value].inputs.clone();
    inputs.retain(|&input| rewriter.ty(input).shape[axis] != 0);
    need!((1..rewriter[value].inputs.len()).contains(&inputs.len()));
    rewriter.emit(Op::Concat { axis }, &inputs).map(Some)
}

/// Gathering at one known index is a slice.
fn gather_one_position(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let (&Op::Gather { axis }, &[data, indices]) = (rewriter.op(value), &rewriter[value].inputs[..]));
    need!(let Op::Literal(indices) = rewriter.op(indices));
    need!(let Some(index) = indices.as_scalar().map(Scalar::to_i64));
    need!(let Some(size @ 1..) = rewriter.ty(data).shape[axis].as_constant());
    let position = if index < 0 { index + size } else { index };
    let slice = Slice {
        axis,
        start: position.clamp(0, size - 1).into(),
        length: Dim::ONE,
        step: 1,
    };
    let sliced = rewriter.emit(Op::Slice(slice), &[data])?;
    let reshape = Op::Reshape(rewriter.shape(value));
    rewriter.emit(reshape, &[sliced]).map(Some)
}

/// A convolution pads with zeros by itself.
fn pad_inside_conv(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let (Op::Conv(conv), &[input, weights]) = (rewriter.op(value), &rewriter[value].inputs[..]));
    need!(let Op::Pad { padding, value: fill } = rewriter.op(input));
    let rank = padding.len();
    let other_axes = [0, conv.layout.channel_axis(rank)];
    need!(
        fill.bits() == 0
            && other_axes
                .iter()
                .all(|&axis| padding[axis] == Padding::NONE)
    );
    let mut conv = conv.clone();
    for (window, ends) in (conv.windows.iter_mut()).zip(&padding[conv.layout.spatial_axes(rank)]) {
        window.padding.before = &window.padding.before + &ends.before;
        window.padding.after = &window.padding.after + &ends.after;
    }
    let inputs = [rewriter.input(input), weights];
    rewriter.emit(Op::Conv(conv), &inputs).map(Some)
}
