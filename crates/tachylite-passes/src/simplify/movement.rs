//! Rules that remove data movement: empty results, identities, and padding before a window.

use tachylite_ir::{DType, Dim, Op, Padding, Scalar, Type, ValueId, Window};

use crate::rewrite::{Rewriter, Rewritten, Rule, need};

pub(super) const RULES: &[Rule] = &[
    skip_empty_result,
    drop_identity,
    fold_pad_into_conv,
    fold_pad_into_pooling,
];

/// A tensor without elements needs no computing, nor does anything that only it uses.
fn skip_empty_result(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Type::Tensor(ty) = rewriter[value].ty.clone());
    let op = rewriter.op(value);
    need!(ty.shape.contains(&Dim::ZERO) && !op.is_leaf() && !op.is_view());
    // There is no broadcast of strings.
    need!(ty.dtype != DType::String);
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

/// A convolution pads with zeros by itself.
fn fold_pad_into_conv(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((Op::Conv(conv), [input, weights])) = rewriter.parts(value));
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
    add_padding(&mut conv.windows, &padding[conv.layout.spatial_axes(rank)]);
    let inputs = [rewriter.input(input), weights];
    rewriter.emit(Op::Conv(conv), &inputs).map(Some)
}

/// Padding takes no part in a window's reduction, just as its identity would not.
fn fold_pad_into_pooling(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Op::WindowReduce { reduction, mut windows } = rewriter.op(value).clone());
    let input = rewriter.input(value);
    need!(let Op::Pad { padding, value: fill } = rewriter.op(input));
    need!(*fill == reduction.identity(fill.dtype()));
    add_padding(&mut windows, padding);
    let op = Op::WindowReduce { reduction, windows };
    rewriter.emit(op, &[rewriter.input(input)]).map(Some)
}

fn add_padding(windows: &mut [Window], padding: &[Padding]) {
    for (window, ends) in windows.iter_mut().zip(padding) {
        window.padding.before = &window.padding.before + &ends.before;
        window.padding.after = &window.padding.after + &ends.after;
    }
}
