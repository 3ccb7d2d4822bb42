//! The decomposition of a determinant: Gaussian elimination with partial pivoting, unrolled.

use tachylite_ir::ScalarOp::{Abs, Div, Equal, Mul, Neg, Select, Sub};
use tachylite_ir::{ArgReduce, Op, Reduction, Result, Scalar, ScalarOp, Slice, ValueId};

use super::Decomposer;
use crate::rewrite::Rewriter;

impl Decomposer<'_, '_> {
    pub(super) fn determinant(&mut self, mut matrix: ValueId) -> Result<ValueId> {
        let shape = self.rewriter.shape(matrix);
        let (rows, columns) = (shape.len() - 2, shape.len() - 1);
        let (one, scalars) = (
            Scalar::from_f64(self.rewriter.ty(matrix).dtype, 1.0),
            shape.with(rows, 1).with(columns, 1),
        );
        let mut product = self.rewriter.splat(one, &scalars)?;
        for _ in 0..shape[rows].as_constant().unwrap_or(0) {
            let column = first(self.rewriter, matrix, columns)?;
            let column = self.rewriter.transpose_matrices(column)?;
            let sizes = self.rewriter.emit(Abs, &[column])?;
            let (largest, last) = (true, false);
            let best = self.emit(Op::ArgReduce(ArgReduce { largest, last }), &[sizes])?;
            let rewriter = &mut *self.rewriter;
            let pivot;
            (pivot, matrix) = eliminate(rewriter, matrix, best)?;
            let (stays, negated) = (
                rewriter.with_scalar(Equal, best, 0.0)?,
                rewriter.emit(Neg, &[pivot])?,
            );
            let signed = rewriter.emit(Select, &[stays, pivot, negated])?;
            product = rewriter.emit(Mul, &[product, signed])?;
        }
        self.rewriter.reshape(product, &shape[..rows])
    }
}

/// Swaps the first row with the best, and clears the first column with that. Gives the pivot, and
/// the matrix without its row and column.
fn eliminate(
    rewriter: &mut Rewriter<'_>,
    matrix: ValueId,
    best: ValueId,
) -> Result<(ValueId, ValueId)> {
    let shape = rewriter.shape(matrix);
    let (rows, columns) = (shape.len() - 2, shape.len() - 1);
    let rest = |axis| Op::Slice(Slice::run(axis, 1, &shape[axis] - 1));
    let positions = rewriter.iota(&shape[rows])?;
    let positions = rewriter.along(positions, rows, &shape.with(columns, 1))?;
    let is_best = broadcasting(rewriter, Equal, &[positions, best])?;
    let zeros = rewriter.splat_like(0.0, matrix)?;
    let alone = broadcasting(rewriter, Select, &[is_best, matrix, zeros])?;
    let pivot_row = rewriter.reduce_keep_dims(Reduction::Sum, alone, &[rows])?;
    let (pivot, top) = (
        first(rewriter, pivot_row, columns)?,
        first(rewriter, matrix, rows)?,
    );
    let swapped = broadcasting(rewriter, Select, &[is_best, top, matrix])?;
    let others = rewriter.emit(rest(rows), &[swapped])?;

    let (is_zero, ones) = (
        rewriter.with_scalar(Equal, pivot, 0.0)?,
        rewriter.splat_like(1.0, pivot)?,
    );
    let divisor = rewriter.emit(Select, &[is_zero, ones, pivot])?;
    let column = first(rewriter, others, columns)?;
    let factors = broadcasting(rewriter, Div, &[column, divisor])?;
    let multiples = broadcasting(rewriter, Mul, &[factors, pivot_row])?;
    let cleared = rewriter.emit(Sub, &[others, multiples])?;
    Ok((pivot, rewriter.emit(rest(columns), &[cleared])?))
}

fn first(rewriter: &mut Rewriter<'_>, value: ValueId, axis: usize) -> Result<ValueId> {
    rewriter.emit(Op::Slice(Slice::run(axis, 0, 1)), &[value])
}

/// An elementwise operator on operands of one rank, whose axes of size 1 are repeated as needed.
fn broadcasting(
    rewriter: &mut Rewriter<'_>,
    op: ScalarOp,
    operands: &[ValueId],
) -> Result<ValueId> {
    let mut shape = rewriter.shape(operands[0]);
    for &operand in operands {
        let sizes = shape.0.iter_mut().zip(rewriter.shape(operand).0);
        sizes
            .filter(|(size, _)| **size == 1)
            .for_each(|(size, other)| *size = other);
    }
    let repeated = operands
        .iter()
        .map(|&operand| rewriter.broadcast(operand, &shape));
    let repeated = repeated.collect::<Result<Vec<_>>>()?;
    rewriter.emit(op, &repeated)
}
