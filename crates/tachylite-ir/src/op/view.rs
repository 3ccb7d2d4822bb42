//! Views: the operators that only change how their input is indexed.

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, no_flops};
use super::infer::{check_axis, exactly, may_be_a_size, tensor};
use crate::{Dim, Shape, permuted};

/// The same elements, in row-major order, under another shape.
pub const RESHAPE: Definition<Shape> = Definition {
    name: "reshape",
    attributes: |visit| visit.positional(|shape| shape),
    infer: |shape, inputs| {
        let [input] = exactly(inputs)?;
        require!(
            input.shape.count() == shape.count(),
            "cannot reshape {input} to {shape}"
        );
        Ok(tensor(input.dtype, shape.clone()))
    },
    kind: OpKind::View,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: no_flops,
};

/// Reorders axes: axis `i` of the result is axis `permutation[i]` of the input.
pub const TRANSPOSE: Definition<Vec<usize>> = Definition {
    name: "transpose",
    attributes: |visit| visit.positional(|permutation| permutation),
    infer: |permutation, inputs| {
        let [input] = exactly(inputs)?;
        let mut sorted = permutation.clone();
        sorted.sort_unstable();
        require!(
            sorted.into_iter().eq(0..input.rank()),
            "{permutation:?} does not permute the axes of {input}"
        );
        let shape = Shape(permuted(&input.shape, permutation));
        Ok(tensor(input.dtype, shape))
    },
    kind: OpKind::View,
    access: Access::General,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: no_flops,
};

/// Repeats axes of size 1 to reach a shape of the same rank.
pub const BROADCAST: Definition<Shape> = Definition {
    name: "broadcast",
    attributes: |visit| visit.positional(|shape| shape),
    infer: |shape, inputs| {
        let [input] = exactly(inputs)?;
        let mut sizes = input.shape.iter().zip(shape.iter());
        require!(
            input.rank() == shape.len() && sizes.all(|(from, to)| from == to || *from == 1),
            "cannot broadcast {input} to {shape}"
        );
        Ok(tensor(input.dtype, shape.clone()))
    },
    kind: OpKind::View,
    access: Access::General,
    // The copies would take memory, and the view takes none.
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: no_flops,
};

/// The positions `start + i * step` for `i` below `length`, all of which must exist.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    /// The axis that is sliced.
    pub axis: usize,
    /// The first position.
    pub start: Dim,
    /// The number of positions.
    pub length: Dim,
    /// The distance between positions; negative to go backwards.
    pub step: i64,
}

impl Slice {
    /// Consecutive positions.
    pub fn run(axis: usize, start: impl Into<Dim>, length: impl Into<Dim>) -> Self {
        Self {
            axis,
            start: start.into(),
            length: length.into(),
            step: 1,
        }
    }
}

/// Evenly spaced positions along one axis.
pub const SLICE: Definition<Slice> = Definition {
    name: "slice",
    attributes: |visit| {
        Ok(Slice {
            axis: visit.named("axis", |slice| &slice.axis)?,
            start: visit.named("start", |slice| &slice.start)?,
            length: visit.named("length", |slice| &slice.length)?,
            step: visit.optional("step", 1, |slice| &slice.step)?,
        })
    },
    infer: |slice, inputs| {
        let [input] = exactly(inputs)?;
        let (axis, start, length, step) = (slice.axis, &slice.start, &slice.length, slice.step);
        check_axis(input, axis)?;
        require!(step != 0, "the step is 0");
        let may_exist = |position: &Dim| {
            may_be_a_size(position) && may_be_a_size(&(&input.shape[axis] - 1 - position))
        };
        require!(
            *length == 0 || (may_exist(start) && may_exist(&(start + (length - 1) * step))),
            "{length} positions from {start} by {step} leave axis {axis} of {input}"
        );
        Ok(tensor(input.dtype, input.shape.with(axis, length)))
    },
    kind: OpKind::View,
    access: Access::Indexed,
    folding: Folding::Always,
    half_precision: |_| HalfPrecision::FollowsInputs,
    flops: no_flops,
};
