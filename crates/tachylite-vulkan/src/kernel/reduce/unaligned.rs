//! Vectorised reductions of rows whose length is not a multiple of the vector width.

use itertools::iproduct;
use tachylite_ir::{Dim, Expr, Result};

use super::{ArithmeticReduce, Step, TreeReduce, max_accumulator_width};
use crate::kernel::cooperative_group::{Arithmetic, Monoid};
use crate::kernel::{KernelContext, flatten};
use crate::link::{Epilogue, Id, Linked, Point, loads_vectors, share_scratch};

/// A shorter row is not worth the parts of its neighbours that are read with it.
pub(super) const MIN_ROW_VECTORS: usize = 4;
/// The rows of each misalignment that it takes to pay for a second pass over their totals.
const MIN_ROWS: usize = 32;

impl ArithmeticReduce {
    /// Links a reduction down the columns of matrices that lie one after the other in `flat`, and whose
    /// rows are not whole vectors. Rows that are a multiple of a vector's width apart are misaligned
    /// alike. So a first pass reduces the aligned vectors that cover such rows, and a second finds each
    /// column in its totals.
    pub(super) fn link_unaligned_columns(
        &self,
        context: KernelContext,
        flat: &Expr,
        [matrices, columns]: [Dim; 2],
    ) -> Result<Vec<Linked>> {
        let vector_width = max_accumulator_width(context, self.accumulator);
        let [wide, single] = [vector_width, 1].map(|width| Arithmetic {
            reduction: self.reduction,
            dtype: self.accumulator,
            width,
        });
        let vectors = (&columns + (vector_width - 1)).div_ceil(vector_width);
        let covering = TreeReduce {
            monoid: &wide,
            items: &matrices * &vectors,
            steps: self.terms.clone(),
            adjacent_steps: false,
            step: Step::Vector,
            weights: &[],
        };
        let parts = covering.parts(context).next_multiple_of(vector_width);
        let first_pass = covering.total_parts(context, parts, |emitter, item, row| {
            let start = (item / &vectors * &self.terms + row) * &columns;
            let first = (start / vector_width + item % &vectors) * vector_width;
            let mut point = Point::new([first], vector_width);
            point.require_below(first, &context.fused.operands[0].shape.count());
            wide.pack(emitter, &emitter.read(flat, &point))
        })?;
        let second_pass = TreeReduce::of_totals(context, &single, &matrices * &columns, parts)
            .pass(
                context,
                None,
                |emitter, result, part| {
                    let (matrix, column) = (result / &columns, result % &columns);
                    let misalignment = (matrix * &self.terms + part) * &columns % vector_width;
                    let component = (part * &covering.items + matrix * &vectors) * vector_width
                        + misalignment
                        + column;
                    emitter.load_scratch(component * single.words(), single.words())
                },
                |emitter, result, words| {
                    let values = self.finalize(emitter, single.unpack(emitter, words));
                    emitter.write(
                        &Epilogue::flat(context.fused),
                        &Point::new([result], 1),
                        &values,
                    );
                },
            )?;
        Ok(share_scratch(
            vec![first_pass, second_pass],
            &covering.scratch_words(parts),
        ))
    }

    /// Links a reduction whose item is several short rows of `flat`, which together are whole vectors.
    pub(super) fn link_short_rows(
        &self,
        context: KernelContext,
        flat: &Expr,
        length: usize,
    ) -> Result<Vec<Linked>> {
        self.link_flat(context, |emitter, first, _| {
            let vector = |vector| Point::new([first * length + vector * self.width], self.width);
            let rows = (0..length).flat_map(|position| emitter.read(flat, &vector(position)));
            let rows = Vec::from_iter(rows);
            let terms = iproduct!(0..length, 0..self.width);
            terms.map(|(term, row)| rows[row * length + term]).collect()
        })
    }

    /// Links a reduction of rows that lie one after the other in `flat`, but are not whole vectors.
    /// Each is read as the aligned vectors that cover it. Every buffer is padded to hold the last.
    pub(super) fn link_unaligned_rows(
        mut self,
        context: KernelContext,
        flat: &Expr,
    ) -> Result<Vec<Linked>> {
        let vector_width = context.max_vector_width();
        self.steps = (&self.terms + (vector_width - 1)).div_ceil(vector_width);
        let (length, end) = (&self.terms, context.fused.operands[0].shape.count());
        self.link_flat(context, |emitter, result, step| {
            let start = result * length;
            let first = (start / vector_width + step) * vector_width;
            let mut point = Point::new([first], vector_width);
            point.require_below(first, &end);
            let identity = emitter.constant(self.reduction.identity(self.accumulator));
            let term = |(component, term): (usize, Id)| {
                let is_own = (first - start + component).is_below(length);
                emitter.select(self.accumulator, is_own, term, identity)
            };
            let components = emitter.read(flat, &point).into_iter();
            components.enumerate().map(term).collect()
        })
    }
}

/// The operand over one axis, and its count of matrices and of their columns, if a reduction is down
/// large matrices whose rows are not whole vectors of `vector_width`.
pub(super) fn as_unaligned_matrices(
    context: KernelContext,
    axes: &[usize],
    vector_width: usize,
) -> Option<(Expr, [Dim; 2])> {
    let input = &context.fused.operands[0];
    let (first, end) = (*axes.first()?, axes.last()? + 1);
    let [matrices, rows, columns]: [Dim; 3] = [0..first, first..end, end..input.shape.len()]
        .map(|axes| input.shape[axes].iter().product());
    let flat = flatten(input);
    let is_large = context.estimate(&rows) >= MIN_ROWS * vector_width
        && context.estimate(&columns) >= MIN_ROW_VECTORS * vector_width
        && context.estimate(&input.shape.count()) >= MIN_ROWS * context.saturating_threads();
    let is_unaligned = end - first == axes.len() && !columns.is_multiple_of(vector_width);
    (is_large && is_unaligned && loads_vectors(&flat, vector_width))
        .then_some((flat, [matrices, columns]))
}
