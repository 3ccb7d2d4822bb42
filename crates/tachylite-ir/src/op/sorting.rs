//! The operators that compare or sort elements to choose among them.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, no_flops};
use super::infer::{exactly, may_be_a_size, tensor, typed};
use crate::{DType, Dim, Reduction, Shape, TensorType};

/// The element of a row that [`ARG_REDUCE`] finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ArgReduce {
    /// Whether it is the largest, and not the smallest. NaN counts as both.
    pub largest: bool,
    /// Whether it is the last of several such, and not the first.
    pub last: bool,
}

impl ArgReduce {
    /// The reduction that gives the element itself.
    pub fn reduction(self) -> Reduction {
        match self.largest {
            true => Reduction::Max,
            false => Reduction::Min,
        }
    }
}

/// Argmax or argmin: an `i64` position along the last axis, which stays with size 1. It is a
/// composite of two reductions. An empty row gives some number.
pub const ARG_REDUCE: Definition<ArgReduce> = Definition {
    name: "arg_reduce",
    attributes: |visit| {
        let orders = [("largest", true), ("smallest", false)];
        let largest = visit.choice(&orders, |wanted| &wanted.largest)?;
        let last = visit.choice(&[("first", false), ("last", true)], |wanted| &wanted.last)?;
        Ok(ArgReduce { largest, last })
    },
    infer: |_, inputs| {
        let [input] = exactly(inputs)?;
        require!(
            input.dtype != DType::Bool && input.rank() > 0,
            "takes numbers with at least one axis, not {input}"
        );
        Ok(tensor(DType::I64, input.shape.with(input.rank() - 1, 1)))
    },
    kind: OpKind::Anchor,
    access: Access::Rowwise,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: |_, inputs, _| inputs[0].shape.count(),
};

/// The `i64` positions of the first `count` numbers when the last axis is sorted, with the largest
/// first or else the smallest. Equal numbers keep their order, and NaN is above every other. The
/// count is at most the size of the axis.
pub const TOP_K: Definition<(bool, Dim)> = Definition {
    name: "top_k",
    attributes: |visit| {
        let orders = [("largest", true), ("smallest", false)];
        let largest = visit.choice(&orders, |(largest, _)| largest)?;
        Ok((largest, visit.named("count", |(_, count)| count)?))
    },
    infer: |(_, count), inputs| {
        let [input] = exactly(inputs)?;
        let has_enough = |size: &Dim| may_be_a_size(&(size - count));
        require!(
            input.dtype != DType::Bool && input.shape.last().is_some_and(has_enough),
            "cannot choose {count} numbers from each row of {input}"
        );
        let shape = input.shape.with(input.rank() - 1, count);
        Ok(tensor(DType::I64, shape))
    },
    kind: OpKind::Anchor,
    access: Access::Rowwise,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// A composite: the `i64` positions of a vector's true values, and then zeros to fill its length.
pub const NONZERO: Definition<()> = Definition {
    name: "nonzero",
    attributes: |_| Ok(()),
    infer: |(), inputs| {
        let [flags] = exactly(inputs)?;
        require!(
            flags.dtype == DType::Bool && flags.rank() == 1,
            "takes a vector of truth values, not {flags}"
        );
        Ok(tensor(DType::I64, flags.shape.clone()))
    },
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};

/// `(boxes [B, N, 4], scores [B, C, N], limit, overlap threshold, score threshold)`: for each image
/// and class, the indices of the chosen boxes and then −1s, as `i64[B, C, N]`.
///
/// A box is two opposite corners. Those that score above the threshold are tried best first, ties
/// in order, until `limit` are chosen. One is passed over if its intersection over union with a
/// chosen box is above the threshold. The limit is an `i64` and the thresholds are `f32`s, with no
/// axes; boxes and scores are `f32`.
pub const NON_MAX_SUPPRESSION: Definition<()> = Definition {
    name: "non_max_suppression",
    attributes: |_| Ok(()),
    infer: |(), inputs| {
        let [boxes, scores, limit, overlap, threshold] = exactly(inputs)?;
        let shapes_fit = match &scores.shape[..] {
            [images, _, count] => *boxes == TensorType::new(DType::F32, [images, count, &4.into()]),
            _ => false,
        };
        require!(
            scores.dtype == DType::F32 && shapes_fit,
            "the boxes {boxes} and scores {scores} are not f32[B, N, 4] and f32[B, C, N]"
        );
        let is_scalar = |ty: &TensorType, dtype| *ty == typed(dtype, Shape::default());
        require!(
            is_scalar(limit, DType::I64)
                && is_scalar(overlap, DType::F32)
                && is_scalar(threshold, DType::F32),
            "the limit {limit} and thresholds {overlap} and {threshold} are not i64[], f32[] and f32[]"
        );
        Ok(tensor(DType::I64, scores.shape.clone()))
    },
    kind: OpKind::Anchor,
    access: Access::General,
    folding: Folding::IfSmall,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};
