//! Canonicalisation of matmuls and attention, to the forms that targets are quickest at.

use tachylite_ir::{Op, Scalar, ValueId};

use crate::rewrite::{Rewriter, Rewritten, Rule, broadcast_constant, need};

pub(super) const RULES: &[Rule] = &[unbatch_right_operand, drop_zero_mask];

/// A right operand that is broadcast over the batch is one matrix, which makes a batched matmul one
/// GEMM.
fn unbatch_right_operand(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((op @ Op::MatMul { .. }, [left, right])) = rewriter.parts(value));
    let op = op.clone();
    let source = match rewriter.op(right) {
        Op::Broadcast(_) => rewriter.input(right),
        _ => right,
    };
    let (own, shape) = (rewriter.shape(source), rewriter.shape(right));
    let batch_axes = shape.len() - 2;
    // A matmul of two computed batches of one may yet turn out to be attention.
    let is_weight = source != right || matches!(rewriter.op(source), Op::Literal(_));
    need!(is_weight && batch_axes > 0 && own[..batch_axes].iter().all(|size| *size == 1));
    let matrix = rewriter.reshape(source, &own[batch_axes..])?;
    let matrix = rewriter.broadcast(matrix, &shape[batch_axes..])?;
    rewriter.emit(op, &[left, matrix]).map(Some)
}

fn drop_zero_mask(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some((op @ Op::Attention(_), [query, key, values, mask])) = rewriter.parts(value));
    need!(let Some(mask) = broadcast_constant(rewriter, mask));
    need!(let Some(mask) = mask.stored()?);
    need!(Scalar::elements_of(&mask).all(|element| element.to_f64() == 0.0));
    rewriter.emit(op.clone(), &[query, key, values]).map(Some)
}
