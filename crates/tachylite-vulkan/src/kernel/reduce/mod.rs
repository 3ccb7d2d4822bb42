//! Reductions along axes, and what pooling and GEMV share with them.

mod pooling;
mod tree;
mod unaligned;

use tachylite_ir::{DType, Dim, Reduction, Result, Scalar};

use super::cooperative_group::{ACCUMULATOR_BITS, Arithmetic};
use super::{Anchor, KernelContext, Weight, is_adjacent_along, regroup};
use crate::link::{Emitter, Epilogue, Id, Index, Linked, Point, loads_vectors, width_dividing};
pub(super) use pooling::Pooling;
use tree::LoadTerms;
pub(super) use tree::{Step, TreeReduce};
use unaligned::{MIN_ROW_VECTORS, as_unaligned_matrices};

/// A thread can hold several rows of up to this length.
const MAX_SHORT_ROW: usize = 8;

/// A sum, product, minimum, maximum or mean for each element of the result.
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
    /// `terms(emitter, first result, step)` gives a term for each of `width` results, any number of
    /// times over. `store(emitter, first result, values)` stores them.
    pub fn link(
        &self,
        context: KernelContext,
        weights: &[Weight],
        terms: impl LoadTerms,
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
                let values = self.finalize(emitter, arithmetic.unpack(emitter, words));
                store(emitter, item * width, &values);
            },
        )
    }

    /// The results that some totals give.
    fn finalize(&self, emitter: &Emitter, mut values: Vec<Id>) -> Vec<Id> {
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

    /// Links a reduction of the kernel's one operand.
    fn link_flat(&self, context: KernelContext, terms: impl LoadTerms) -> Result<Vec<Linked>> {
        let epilogue = Epilogue::flat(context.fused);
        self.link(context, &[], terms, |emitter, first, values| {
            emitter.write(&epilogue, &Point::new([first], self.width), values);
        })
    }
}

/// The widest vector of results that fits one accumulator.
pub(super) fn max_accumulator_width(context: KernelContext, accumulator: DType) -> usize {
    context
        .max_vector_width()
        .min(ACCUMULATOR_BITS / accumulator.bits().max(32))
}

pub(super) struct Reduce<'a> {
    pub reduction: Reduction,
    pub axes: &'a [usize],
}

impl Anchor for Reduce<'_> {
    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let Self { reduction, axes } = *self;
        let input = &context.fused.operands[0];
        let accumulator = input.dtype().accumulator();
        let kept: Vec<usize> = (0..input.shape.len())
            .filter(|axis| !axes.contains(axis))
            .collect();
        let terms: Dim = axes.iter().map(|&axis| &input.shape[axis]).product();
        let max_width = context.max_vector_width();
        let max_results = max_accumulator_width(context, accumulator);
        let along_terms = regroup(input, &[kept.clone(), axes.to_vec()]);
        let mut reduce = ArithmeticReduce {
            reduction,
            accumulator,
            width: 1,
            steps: terms.clone(),
            terms,
            adjacent_steps: is_adjacent_along(&along_terms, 1),
            step: Step::Vector,
        };

        if reduce.adjacent_steps {
            let step_width = width_dividing(&reduce.terms, max_width);
            let flat = regroup(input, &[[&kept, axes].concat()]);
            if step_width < max_width && loads_vectors(&flat, max_width) {
                let (count, length) =
                    (context.fused.shape.count(), context.estimate(&reduce.terms));
                if length >= MIN_ROW_VECTORS * max_width {
                    return reduce.link_unaligned_rows(context, &flat);
                }
                let width = width_dividing(&count, max_results);
                let is_large = context.estimate(&count) >= width * context.saturating_threads();
                if reduce.terms == Dim::from(length) && length <= MAX_SHORT_ROW && is_large {
                    return ArithmeticReduce {
                        width,
                        steps: Dim::ONE,
                        ..reduce
                    }
                    .link_short_rows(context, &flat, length);
                }
            }
            (reduce.steps, reduce.step) =
                (reduce.terms.div_floor(step_width), Step::of(step_width));
            return reduce.link_flat(context, |emitter, result, step| {
                let point = Point::new([result, step * step_width], step_width);
                emitter.read(&along_terms, &point)
            });
        }
        if let Some((flat, sides)) = as_unaligned_matrices(context, axes, max_results) {
            return reduce.link_unaligned_columns(context, &flat, sides);
        }
        let along_results = regroup(input, &[axes.to_vec(), kept]);
        reduce.width = width_dividing(&context.fused.shape.count(), max_results);
        reduce.step = Step::of(reduce.width);
        reduce.link_flat(context, |emitter, first, step| {
            emitter.read(&along_results, &Point::new([step, first], reduce.width))
        })
    }
}
