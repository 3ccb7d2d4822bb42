//! Batch norm folding: any constant scale for each channel moves into a convolution's weights.

use tachylite_ir::ScalarOp::{Add, Mul};
use tachylite_ir::{DType, Dim, Module, Op, Result, Scalar, ScalarOp, Shape, ValueId};

use crate::rewrite::{Rewriter, Rewritten, broadcast_constant, either_order, need, rewrite};
use crate::simplify::followed_by_simplify;

/// Rewrites `(conv(x, w) + b) * s + t` as `conv(x, w * s) + (b * s + t)` where all but `x` are
/// constant.
pub fn fold_conv_scales(module: &Module) -> Result<Module> {
    let rules = followed_by_simplify(&[scale_weights, scale_before_bias, merge_biases]);
    rewrite(module, &rules)
}

/// Whether the value is a convolution whose weights may be rescaled for its only user. Scaled
/// 16-bit weights could leave their type's range, so those are left alone.
fn is_scalable_conv(rewriter: &Rewriter<'_>, value: ValueId) -> bool {
    matches!(rewriter.op(value), Op::Conv(_))
        && matches!(rewriter.op(rewriter[value].inputs[1]), Op::Literal(_))
        && matches!(rewriter.ty(value).dtype, DType::F32 | DType::F64)
        && !rewriter.is_shared(value)
}

/// Whether the value holds one finite constant for each channel of `conv`.
fn is_per_channel(rewriter: &Rewriter<'_>, value: ValueId, conv: ValueId) -> bool {
    let (Op::Conv(conv), Some(constant)) = (rewriter.op(conv), broadcast_constant(rewriter, value))
    else {
        return false;
    };
    let channels = conv.layout.channel_axis(constant.shape().len());
    let is_finite = |tensor| Scalar::elements_of(&tensor).all(|scalar| scalar.to_f64().is_finite());
    constant.shape()[channels] == constant.count()
        && constant.stored().ok().flatten().is_some_and(is_finite)
}

/// The convolution and the constant, if the value combines the two with `op`.
fn conv_with_constant(
    rewriter: &Rewriter<'_>,
    value: ValueId,
    op: ScalarOp,
) -> Option<(ValueId, ValueId)> {
    (either_order(rewriter.operands(value, op)?).into_iter()).find(|&(conv, constant)| {
        is_scalable_conv(rewriter, conv) && is_per_channel(rewriter, constant, conv)
    })
}

/// The convolution, its bias and a further constant, if the value is `(conv + bias) op constant`.
fn biased_conv_with_constant(
    rewriter: &Rewriter<'_>,
    value: ValueId,
    op: ScalarOp,
) -> Option<[ValueId; 3]> {
    (either_order(rewriter.operands(value, op)?).into_iter()).find_map(|(biased, constant)| {
        let (conv, bias) = conv_with_constant(rewriter, biased, Add)?;
        (!rewriter.is_shared(biased) && is_per_channel(rewriter, constant, conv))
            .then_some([conv, bias, constant])
    })
}

fn scale_weights(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((conv, scale)) = conv_with_constant(rewriter, value, Mul));
    need!(let Some(scale) = broadcast_constant(rewriter, scale).cloned());
    need!(let &[input, weights] = &rewriter[conv].inputs[..]);
    let shape = rewriter.shape(weights);
    let per_output = Shape(vec![Dim::ONE; shape.len()]).with(0, scale.count());
    let scale = rewriter.literal(&scale)?;
    let scale = rewriter.emit(Op::Reshape(per_output), &[scale])?;
    let scale = rewriter.emit(Op::Broadcast(shape), &[scale])?;
    let weights = rewriter.emit(Mul, &[weights, scale])?;
    rewriter.emit_copy(conv, &[input, weights]).map(Some)
}

fn scale_before_bias(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([conv, bias, scale]) = biased_conv_with_constant(rewriter, value, Mul));
    let conv = rewriter.emit(Mul, &[conv, scale])?;
    let bias = rewriter.emit(Mul, &[bias, scale])?;
    rewriter.emit(Add, &[conv, bias]).map(Some)
}

fn merge_biases(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([conv, bias, shift]) = biased_conv_with_constant(rewriter, value, Add));
    let bias = rewriter.emit(Add, &[bias, shift])?;
    rewriter.emit(Add, &[conv, bias]).map(Some)
}
