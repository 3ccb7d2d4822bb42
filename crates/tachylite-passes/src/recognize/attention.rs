//! Attention: `softmax(scale * query * keyᵀ + mask) * value`.
//!
//! Exporters apply the scale to the scores, to the query, or in halves to the query and the key.

use tachylite_ir::ScalarOp::{Add, Equal, Select};
use tachylite_ir::{Attention, DType, Op, Scalar, ValueId};

use super::pattern::factorize;
use crate::rewrite::{Rewriter, Rewritten, either_order, need, splat_value};

pub(super) fn attention(rewriter: &mut Rewriter<'_>, value: ValueId) -> Rewritten {
    need!(let Some([weights, values]) = batched_product(rewriter, value));
    // The scale is an `f32`, which would change an `f64` result.
    need!(rewriter.ty(value).dtype != DType::F64 && !rewriter.is_shared(weights));
    let guarded = without_nan_guard(rewriter, weights);
    let softmax = guarded.unwrap_or(weights);
    need!(let Op::Softmax = rewriter.op(softmax));

    let logits = rewriter.input(softmax);
    need!(!rewriter.is_shared(logits));
    let found = match rewriter.operands(logits, Add) {
        Some(summands) => (either_order(summands).into_iter())
            .find_map(|(scores, mask)| Some((Scores::find(rewriter, scores)?, Some(mask)))),
        None => Scores::find(rewriter, logits).map(|scores| (scores, None)),
    };
    need!(let Some((scores, mask)) = found);

    let op = Op::Attention(Attention {
        scale: Scalar::from_f64(DType::F32, scores.scale),
        zero_nan_rows: guarded.is_some(),
    });
    let key = rewriter.transpose_matrices(scores.transposed_key)?;
    let mut inputs = vec![scores.query, key, values];
    inputs.extend(mask);
    rewriter.emit(op, &inputs).map(Some)
}

/// `scale * query * transposed_key`.
struct Scores {
    scale: f64,
    query: ValueId,
    transposed_key: ValueId,
}

impl Scores {
    fn find(rewriter: &Rewriter<'_>, scores: ValueId) -> Option<Self> {
        let (outer_scale, product) = unscaled(rewriter, scores);
        let [query, transposed_key] = batched_product(rewriter, product)?;
        let (query_scale, query) = unscaled(rewriter, query);
        let (key_scale, transposed_key) = unscaled(rewriter, transposed_key);
        let scale = outer_scale * query_scale * key_scale;
        let is_private = !rewriter.is_shared(scores) && !rewriter.is_shared(product);
        (is_private && (scale as f32).is_normal()).then_some(Self {
            scale,
            query,
            transposed_key,
        })
    }
}

/// The inputs of a matrix product whose inputs have the same batch axes.
fn batched_product(rewriter: &Rewriter<'_>, value: ValueId) -> Option<[ValueId; 2]> {
    let (Op::MatMul { .. }, &[left, right]) = (rewriter.op(value), &rewriter[value].inputs[..])
    else {
        return None;
    };
    (rewriter.ty(left).rank() == rewriter.ty(right).rank()).then_some([left, right])
}

/// The value as a constant times another value.
fn unscaled(rewriter: &Rewriter<'_>, value: ValueId) -> (f64, ValueId) {
    match factorize(rewriter, value) {
        (scale, factors) if factors.len() == 1 => (scale, factors[0]),
        _ => (1.0, value),
    }
}

/// The `x` of `select(x == x, x, 0)`.
fn without_nan_guard(rewriter: &Rewriter<'_>, value: ValueId) -> Option<ValueId> {
    let [is_number, kept, replacement] = rewriter.operands(value, Select)?;
    let is_guard = rewriter.operands(is_number, Equal)? == [kept, kept]
        && splat_value(rewriter, replacement)?.bits() == 0;
    is_guard.then_some(kept)
}
