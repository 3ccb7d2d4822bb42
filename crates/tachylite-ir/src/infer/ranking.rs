//! Types of the operators that choose elements by their order.

use super::{may_be_a_size, typed};
use crate::{DType, Dim, Result, Shape, TensorType};

pub(super) fn top_k(input: &TensorType, count: &Dim) -> Result<TensorType> {
    let has_enough = |size: &Dim| may_be_a_size(&(size - count));
    require!(
        input.dtype != DType::Bool && input.shape.last().is_some_and(has_enough),
        "cannot choose {count} numbers from each row of {input}"
    );
    Ok(typed(DType::I64, input.shape.with(input.rank() - 1, count)))
}

pub(super) fn non_max_suppression(inputs: [&TensorType; 5]) -> Result<TensorType> {
    let [boxes, scores, limit, overlap, threshold] = inputs;
    let shapes_fit = match &scores.shape[..] {
        [images, _, count] => *boxes == TensorType::new(DType::F32, [images, count, &4.into()]),
        _ => false,
    };
    require!(
        scores.dtype == DType::F32 && shapes_fit,
        "the boxes {boxes} and scores {scores} are not f32[B, N, 4] and f32[B, C, N]"
    );
    let is_one = |ty: &TensorType, dtype| *ty == typed(dtype, Shape::default());
    require!(
        is_one(limit, DType::I64) && is_one(overlap, DType::F32) && is_one(threshold, DType::F32),
        "the limit {limit} and thresholds {overlap} and {threshold} are not i64[], f32[] and f32[]"
    );
    Ok(typed(DType::I64, scores.shape.clone()))
}
