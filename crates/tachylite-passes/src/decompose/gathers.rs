//! The decompositions of weighted gathers, of gathers by element and of stream compaction.

use tachylite_ir::ScalarOp::{Add, Equal, Mul, Select, Sub};
use tachylite_ir::{DType, Dim, Op, Reduction, Result, Slice, ValueId};

use super::Decomposer;
use crate::rewrite::Rewriter;

impl Decomposer<'_, '_> {
    /// One gather from all the rows, end to end.
    pub(super) fn gather_elements(&mut self, data: ValueId, indices: ValueId) -> Result<ValueId> {
        let (shape, rewriter) = (self.rewriter.shape(data), &mut *self.rewriter);
        let (last, result) = (shape.len() - 1, rewriter.shape(indices));
        let (_, positions) = rewriter.wrapped_and_clamped(indices, &shape[last])?;
        let rows = rewriter.iota(&shape[..last].iter().product())?;
        let size = rewriter.dim_like(&shape[last], rows)?;
        let starts = rewriter.emit(Mul, &[rows, size])?;
        let starts = rewriter.reshape(starts, &shape.with(last, 1))?;
        let starts = rewriter.broadcast(starts, &result)?;
        let offsets = rewriter.emit(Add, &[starts, positions])?;
        let elements = rewriter.reshape(data, &[shape.count()])?;
        rewriter.emit(Op::Gather { axis: 0 }, &[elements, offsets])
    }

    /// A gather for each tap, whose epilogue weights it and combines it with those before.
    pub(super) fn gather_reduce(
        &mut self,
        inputs: &[ValueId],
        reduction: Reduction,
        axis: usize,
    ) -> Result<ValueId> {
        let (rewriter, data) = (&mut *self.rewriter, inputs[0]);
        let (taps, dtype) = (rewriter.shape(inputs[1]), rewriter.ty(inputs[2]).dtype);
        let points = &taps[1..];
        let mut aligned = vec![Dim::ONE; rewriter.ty(data).rank()];
        aligned.splice(axis..=axis, points.iter().cloned());
        let term = |rewriter: &mut Rewriter<'_>, tap: i64| {
            let mut of_tap = |value, shape: &[Dim]| {
                let slice = rewriter.emit(Op::Slice(Slice::run(0, tap, Dim::ONE)), &[value])?;
                rewriter.reshape(slice, shape)
            };
            let (indices, weights) = (of_tap(inputs[1], points)?, of_tap(inputs[2], &aligned)?);
            let elements = rewriter.emit(Op::Gather { axis }, &[data, indices])?;
            let elements = rewriter.cast(elements, dtype)?;
            let weights = rewriter.broadcast(weights, &rewriter.shape(elements))?;
            let product = rewriter.emit(Mul, &[elements, weights])?;
            let zero = rewriter.splat_like(0.0, weights)?;
            // A test of the weights alone would move ahead of their broadcast, into a kernel of its own.
            let is_number = rewriter.emit(Equal, &[product, product])?;
            let telling = rewriter.emit(Select, &[is_number, product, weights])?;
            let is_unused = rewriter.emit(Equal, &[telling, zero])?;
            rewriter.emit(Select, &[is_unused, zero, product])
        };
        let first = term(rewriter, 0)?;
        (1..taps[0].as_constant().unwrap_or(1)).try_fold(first, |total, tap| {
            let next = term(rewriter, tap)?;
            rewriter.emit(reduction.combiner(), &[total, next])
        })
    }

    /// A prefix sum gives each true value its place, and a scatter skips the others.
    pub(super) fn nonzero(&mut self, flags: ValueId) -> Result<ValueId> {
        let (rewriter, reduction) = (&mut *self.rewriter, Reduction::Sum);
        let (length, ones) = (
            rewriter.shape(flags)[0].clone(),
            rewriter.cast(flags, DType::I32)?,
        );
        let counts = rewriter.emit(Op::Scan { reduction }, &[ones])?;
        let places = rewriter.with_scalar(Sub, counts, 1.0)?;
        let beyond = rewriter.dim_like(&length, flags)?;
        let beyond = rewriter.cast(beyond, DType::I32)?;
        let places = rewriter.emit(Select, &[flags, places, beyond])?;
        let positions = rewriter.iota(&length)?;
        let zeros = rewriter.splat_like(0.0, positions)?;
        rewriter.emit(Op::Scatter { combine: None }, &[zeros, places, positions])
    }
}
