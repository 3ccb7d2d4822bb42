//! The decompositions of determinants and inverses: Gaussian elimination with partial pivoting,
//! unrolled.

use tachylite_ir::ScalarOp::{Abs, Add, Div, Equal, Mul, Neg, Select, Sub};
use tachylite_ir::{ArgReduce, Dim, Op, Reduction, Result, Scalar, ScalarOp, Slice, ValueId};

use super::Decomposer;
use crate::rewrite::Rewriter;

/// The axes of a matrix, counted from the end.
const ROWS: usize = 2;
const COLUMNS: usize = 1;

/// The outcome of choosing a pivot in the first column.
struct Pivoted {
    /// The row that was chosen, and its position.
    row: ValueId,
    position: ValueId,
    /// The matrix, with the row that the chosen one replaces in that one's place.
    others: ValueId,
}

impl Decomposer<'_, '_> {
    /// Each step leaves a matrix without the pivot's row and column.
    pub(super) fn determinant(&mut self, mut matrix: ValueId) -> Result<ValueId> {
        let shape = self.rewriter.shape(matrix);
        let rank = shape.len();
        let one = Scalar::from_f64(self.rewriter.ty(matrix).dtype, 1.0);
        let ones =
            (self.rewriter).splat(one, &shape.with(rank - ROWS, 1).with(rank - COLUMNS, 1))?;
        let mut product = ones;
        for _ in 0..shape[rank - ROWS].as_constant().unwrap_or(0) {
            let Pivoted {
                row,
                position,
                others,
            } = self.pivot(matrix, 0)?;
            let rewriter = &mut *self.rewriter;
            let pivot = line(rewriter, row, COLUMNS, 0)?;
            let is_zero = rewriter.with_scalar(Equal, pivot, 0.0)?;
            let divisor = rewriter.emit(Select, &[is_zero, ones, pivot])?;
            let others = lines_from(rewriter, others, ROWS, 1)?;
            let column = line(rewriter, others, COLUMNS, 0)?;
            let factors = broadcasting(rewriter, Div, &[column, divisor])?;
            let multiples = broadcasting(rewriter, Mul, &[factors, row])?;
            let cleared = rewriter.emit(Sub, &[others, multiples])?;
            matrix = lines_from(rewriter, cleared, COLUMNS, 1)?;

            let stays = rewriter.with_scalar(Equal, position, 0.0)?;
            let negated = rewriter.emit(Neg, &[pivot])?;
            let signed = rewriter.emit(Select, &[stays, pivot, negated])?;
            product = rewriter.emit(Mul, &[product, signed])?;
        }
        self.rewriter.reshape(product, &shape[..rank - ROWS])
    }

    /// Gauss–Jordan elimination with the identity beside the matrix. Each step drops a column.
    pub(super) fn inverse(&mut self, matrix: ValueId) -> Result<ValueId> {
        let (shape, rewriter) = (self.rewriter.shape(matrix), &mut *self.rewriter);
        let (rows, axis) = (positions(rewriter, matrix, ROWS)?, shape.len() - COLUMNS);
        let columns = positions(rewriter, matrix, COLUMNS)?;
        let is_diagonal = broadcasting(rewriter, Equal, &[rows, columns])?;
        let identity = rewriter.cast(is_diagonal, rewriter.ty(matrix).dtype)?;
        let identity = rewriter.broadcast(identity, &shape)?;
        let mut both = rewriter.emit(Op::Concat { axis }, &[matrix, identity])?;
        for step in 0..shape[axis].as_constant().unwrap_or(0) {
            let Pivoted { row, others, .. } = self.pivot(both, step)?;
            let rewriter = &mut *self.rewriter;
            let pivot = line(rewriter, row, COLUMNS, 0)?;
            let unit_row = broadcasting(rewriter, Div, &[row, pivot])?;
            let factors = line(rewriter, others, COLUMNS, 0)?;
            let multiples = broadcasting(rewriter, Mul, &[factors, unit_row])?;
            let cleared = rewriter.emit(Sub, &[others, multiples])?;
            let is_here = rewriter.with_scalar(Equal, rows, step as f64)?;
            let next = broadcasting(rewriter, Select, &[is_here, unit_row, cleared])?;
            both = lines_from(rewriter, next, COLUMNS, 1)?;
        }
        Ok(both)
    }

    /// Chooses the row, from `first` on, whose first element is the largest.
    fn pivot(&mut self, matrix: ValueId, first: i64) -> Result<Pivoted> {
        let column = line(self.rewriter, matrix, COLUMNS, 0)?;
        let candidates = lines_from(self.rewriter, column, ROWS, first)?;
        let candidates = self.rewriter.transpose_matrices(candidates)?;
        let sizes = self.rewriter.emit(Abs, &[candidates])?;
        let (largest, last) = (true, false);
        let best = self.emit(Op::ArgReduce(ArgReduce { largest, last }), &[sizes])?;

        let rewriter = &mut *self.rewriter;
        let position = rewriter.with_scalar(Add, best, first as f64)?;
        let rows = positions(rewriter, matrix, ROWS)?;
        let is_best = broadcasting(rewriter, Equal, &[rows, position])?;
        let zeros = rewriter.splat_like(0.0, matrix)?;
        let alone = broadcasting(rewriter, Select, &[is_best, matrix, zeros])?;
        let axis = rewriter.ty(matrix).rank() - ROWS;
        let top = line(rewriter, matrix, ROWS, first)?;
        Ok(Pivoted {
            row: rewriter.reduce_keep_dims(Reduction::Sum, alone, &[axis])?,
            position,
            others: broadcasting(rewriter, Select, &[is_best, top, matrix])?,
        })
    }
}

/// The number of each row or column, shaped to broadcast against the matrices.
fn positions(rewriter: &mut Rewriter<'_>, matrix: ValueId, from_end: usize) -> Result<ValueId> {
    let shape = rewriter.shape(matrix);
    let (axis, mut aligned) = (shape.len() - from_end, vec![Dim::ONE; shape.len()]);
    aligned[axis] = shape[axis].clone();
    let numbers = rewriter.iota(&shape[axis])?;
    rewriter.reshape(numbers, &aligned)
}

/// One row or column.
fn line(rewriter: &mut Rewriter<'_>, matrix: ValueId, from_end: usize, at: i64) -> Result<ValueId> {
    let axis = rewriter.ty(matrix).rank() - from_end;
    rewriter.emit(Op::Slice(Slice::run(axis, at, 1)), &[matrix])
}

fn lines_from(
    rewriter: &mut Rewriter<'_>,
    matrix: ValueId,
    from_end: usize,
    first: i64,
) -> Result<ValueId> {
    let shape = rewriter.shape(matrix);
    let axis = shape.len() - from_end;
    rewriter.emit(
        Op::Slice(Slice::run(axis, first, &shape[axis] - first)),
        &[matrix],
    )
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
