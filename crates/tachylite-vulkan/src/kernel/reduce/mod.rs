//! Kernels that fold many terms into each element: reductions and pooling.

mod tree;

use itertools::iproduct;
use tachylite_ir::{Constant, DType, Dim, Expr, Reduction, Result, Scalar, Window};

use super::cooperative_group::{ACCUMULATOR_BITS, Arithmetic, Monoid};
use super::{KernelContext, is_adjacent_along, regroup};
use crate::link::{
    Emitter, Epilogue, Id, Index, Linked, Point, loads_vectors, share_scratch, width_dividing,
};
pub(super) use tree::{Step, TreeReduce};

/// A shorter row is not worth the parts of its neighbours that are read with it.
const COVERED_VECTORS: usize = 4;
/// The rows of each misalignment that it takes to pay for a second pass over their totals.
const SKEWED_ROWS: usize = 32;
/// A thread can hold several rows of up to this length.
const MAX_SHORT_ROW: usize = 8;

pub(super) struct ArithmeticReduce {
    pub reduction: Reduction,
    pub accumulator: DType,
    /// The results that one item stands for.
    pub width: usize,
    pub steps: Dim,
    /// The terms of each result, which a mean divides by.
    pub terms: Dim,
    pub adjacent_steps: bool,
    pub step: Step,
}

impl ArithmeticReduce {
    /// `terms(emitter, first result, step)` gives a term for each lane, any number of times over.
    /// `store(emitter, first result, values)` stores them.
    pub fn link(
        &self,
        context: KernelContext,
        weights: &[Constant],
        terms: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>,
        store: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, &[Id]),
    ) -> Result<Vec<Linked>> {
        let (reduction, dtype, width) = (self.reduction, self.accumulator, self.width);
        let arithmetic = Arithmetic {
            reduction,
            dtype,
            width,
        };
        let tree = TreeReduce {
            monoid: &arithmetic,
            items: context.fused.shape.count().div_floor(width),
            steps: self.steps.clone(),
            adjacent_steps: self.adjacent_steps,
            step: self.step,
            weights,
        };
        tree.link(
            context,
            |emitter, item, step| arithmetic.pack(emitter, &terms(emitter, item * width, step)),
            |emitter, item, words| {
                let values = self.finished(emitter, arithmetic.unpack(emitter, words));
                store(emitter, item * width, &values);
            },
        )
    }

    /// The results that some totals give.
    fn finished(&self, emitter: &Emitter, mut values: Vec<Id>) -> Vec<Id> {
        let dtype = self.accumulator;
        if self.reduction == Reduction::Mean && self.terms == 0 {
            // Mesa 22 folds a constant 0 / 0 to 0.
            values.fill(emitter.constant(Scalar::from_f64(dtype, f64::NAN)));
        } else if self.reduction == Reduction::Mean {
            let count = emitter.cast(emitter.size(&self.terms), DType::I32, dtype);
            for value in &mut values {
                *value = emitter.mean(dtype, *value, count);
            }
        }
        values
    }

    /// Links a fold down the columns of matrices that lie one after the other in `flat`, and whose
    /// rows are not whole vectors. Rows that are a multiple of a vector's width apart are misaligned
    /// alike. So a first pass folds the aligned vectors that cover such rows, and a second finds each
    /// column in its totals.
    fn link_skewed(
        &self,
        context: KernelContext,
        flat: &Expr,
        [matrices, columns]: [Dim; 2],
    ) -> Result<Vec<Linked>> {
        let step_width = max_accumulator_width(context, self.accumulator);
        let [wide, single] = [step_width, 1].map(|width| Arithmetic {
            reduction: self.reduction,
            dtype: self.accumulator,
            width,
        });
        let vectors = (&columns + (step_width - 1)).div_ceil(step_width);
        let covering = TreeReduce {
            monoid: &wide,
            items: &matrices * &vectors,
            steps: self.terms.clone(),
            adjacent_steps: false,
            step: Step::Vector,
            weights: &[],
        };
        let parts = covering.parts(context).next_multiple_of(step_width);
        let first_pass = covering.total_parts(context, parts, |emitter, item, row| {
            let start = (item / &vectors * &self.terms + row) * &columns;
            let first = (start / step_width + item % &vectors) * step_width;
            let mut point = Point::new([first], step_width);
            point.require_below(first, &context.fused.operands[0].shape.count());
            wide.pack(emitter, &emitter.read(flat, &point))
        })?;
        let second_pass = TreeReduce::of_totals(context, &single, &matrices * &columns, parts)
            .pass(
                context,
                None,
                |emitter, result, part| {
                    let (matrix, column) = (result / &columns, result % &columns);
                    let skew = (matrix * &self.terms + part) * &columns % step_width;
                    let component =
                        (part * &covering.items + matrix * &vectors) * step_width + skew + column;
                    emitter.load_scratch(component * single.words(), single.words())
                },
                |emitter, result, words| {
                    let values = self.finished(emitter, single.unpack(emitter, words));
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

    /// Links a fold of the kernel's one operand.
    fn link_flat(
        &self,
        context: KernelContext,
        terms: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>,
    ) -> Result<Vec<Linked>> {
        let epilogue = Epilogue::flat(context.fused);
        self.link(context, &[], terms, |emitter, first, values| {
            emitter.write(&epilogue, &Point::new([first], self.width), values);
        })
    }

    /// Links a fold whose item is several short rows of `flat`, which together are whole vectors.
    fn link_short_rows(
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

    /// Links a fold of rows that lie one after the other in `flat`, but are not whole vectors. Each
    /// is read as the aligned vectors that cover it. Every buffer is padded to hold the last.
    fn link_covering(mut self, context: KernelContext, flat: &Expr) -> Result<Vec<Linked>> {
        let step_width = context.max_vector_width();
        self.steps = (&self.terms + (step_width - 1)).div_ceil(step_width);
        let (length, end) = (&self.terms, context.fused.operands[0].shape.count());
        self.link_flat(context, |emitter, result, step| {
            let start = result * length;
            let first = (start / step_width + step) * step_width;
            let mut point = Point::new([first], step_width);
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

pub(super) fn max_accumulator_width(context: KernelContext, accumulator: DType) -> usize {
    context
        .max_vector_width()
        .min(ACCUMULATOR_BITS / accumulator.bits().max(32))
}

pub(super) fn reduce(
    context: KernelContext,
    reduction: Reduction,
    axes: &[usize],
) -> Result<Vec<Linked>> {
    let input = &context.fused.operands[0];
    let accumulator = input.dtype().accumulator();
    let kept: Vec<usize> = (0..input.shape.len())
        .filter(|axis| !axes.contains(axis))
        .collect();
    let terms: Dim = axes.iter().map(|&axis| &input.shape[axis]).product();
    let along_terms = regroup(input, &[kept.clone(), axes.to_vec()]);
    let mut fold = ArithmeticReduce {
        reduction,
        accumulator,
        width: 1,
        steps: terms.clone(),
        terms,
        adjacent_steps: is_adjacent_along(&along_terms, 1),
        step: Step::Vector,
    };

    if fold.adjacent_steps {
        let step_width = width_dividing(&fold.terms, context.max_vector_width());
        let flat = regroup(input, &[[&kept, axes].concat()]);
        if step_width < context.max_vector_width()
            && loads_vectors(&flat, context.max_vector_width())
        {
            let (count, length) = (context.fused.shape.count(), context.estimate(&fold.terms));
            if length >= COVERED_VECTORS * context.max_vector_width() {
                return fold.link_covering(context, &flat);
            }
            let width = width_dividing(&count, max_accumulator_width(context, accumulator));
            let is_large = context.estimate(&count) >= width * context.saturating_threads();
            if fold.terms == Dim::from(length) && length <= MAX_SHORT_ROW && is_large {
                return ArithmeticReduce {
                    width,
                    steps: Dim::ONE,
                    ..fold
                }
                .link_short_rows(context, &flat, length);
            }
        }
        (fold.steps, fold.step) = (fold.terms.div_floor(step_width), Step::of(step_width));
        return fold.link_flat(context, |emitter, result, step| {
            emitter.read(
                &along_terms,
                &Point::new([result, step * step_width], step_width),
            )
        });
    }
    if let Some((flat, sides)) =
        as_skewed_matrices(context, axes, max_accumulator_width(context, accumulator))
    {
        return fold.link_skewed(context, &flat, sides);
    }
    let along_results = regroup(input, &[axes.to_vec(), kept]);
    fold.width = width_dividing(
        &context.fused.shape.count(),
        max_accumulator_width(context, accumulator),
    );
    fold.step = Step::of(fold.width);
    fold.link_flat(context, |emitter, first, step| {
        emitter.read(&along_results, &Point::new([step, first], fold.width))
    })
}

/// The operand over one axis, and its count of matrices and of their columns, if a reduction is down
/// large matrices whose rows are not whole vectors of `step_width`.
fn as_skewed_matrices(
    context: KernelContext,
    axes: &[usize],
    step_width: usize,
) -> Option<(Expr, [Dim; 2])> {
    let input = &context.fused.operands[0];
    let (first, end) = (*axes.first()?, axes.last()? + 1);
    let [matrices, rows, columns]: [Dim; 3] = [0..first, first..end, end..input.shape.len()]
        .map(|axes| input.shape[axes].iter().product());
    let flat = regroup(input, &[(0..input.shape.len()).collect()]);
    let is_large = context.estimate(&rows) >= SKEWED_ROWS * step_width
        && context.estimate(&columns) >= COVERED_VECTORS * step_width
        && context.estimate(&input.shape.count()) >= SKEWED_ROWS * context.saturating_threads();
    let is_skewed = end - first == axes.len() && !columns.is_multiple_of(step_width);
    (is_large && is_skewed && loads_vectors(&flat, step_width))
        .then_some((flat, [matrices, columns]))
}

pub(super) fn pool(
    context: KernelContext,
    reduction: Reduction,
    windows: &[Window],
) -> Result<Vec<Linked>> {
    let input = &context.fused.operands[0];
    let accumulator = input.dtype().accumulator();
    let sizes: Vec<Dim> = windows.iter().map(|window| window.size.into()).collect();
    let terms: Dim = sizes.iter().product();
    let width = match (windows.last(), input.shape.last()) {
        (Some(window), Some(channels)) if *window == Window::UNIT => {
            width_dividing(channels, max_accumulator_width(context, accumulator))
        }
        _ => 1,
    };
    let fold = ArithmeticReduce {
        reduction,
        accumulator,
        width,
        steps: terms.clone(),
        terms,
        adjacent_steps: false,
        step: Step::of(width),
    };
    fold.link_flat(context, |emitter, first, step| {
        let mut point = Point::new(first.split(context.fused.shape.iter()), width);
        for (axis, tap) in step.split(&sizes).into_iter().enumerate() {
            point.slide(axis, &windows[axis], tap, &input.shape[axis]);
        }
        emitter.read_or(&input.expr, &point, reduction.identity(input.dtype()))
    })
}
