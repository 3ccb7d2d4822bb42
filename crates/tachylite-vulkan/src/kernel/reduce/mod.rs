//! Kernels that fold many terms into each element: reductions and pooling.

mod tree;

use itertools::iproduct;
use tachylite_ir::{Constant, DType, Dim, Expr, Reduction, Result, Scalar, Window};

use super::cooperative_group::{ACCUMULATOR_BITS, Arithmetic, Monoid};
use super::{Job, is_adjacent_along, regroup};
use crate::link::{
    Emitter, Epilogue, Id, Index, Linked, Point, lanes_dividing, loads_vectors, share_scratch,
};
pub(super) use tree::{Folding, Step};

/// A shorter row is not worth the parts of its neighbours that are read with it.
const COVERED_VECTORS: usize = 4;
/// The rows of each misalignment that it takes to pay for a second pass over their totals.
const SKEWED_ROWS: usize = 32;
/// A thread can hold several rows of up to this length.
const MAX_SHORT_ROW: usize = 8;

pub(super) struct Fold {
    pub reduction: Reduction,
    pub accumulator: DType,
    /// The results that one item stands for.
    pub lanes: usize,
    pub steps: Dim,
    /// The terms of each result, which a mean divides by.
    pub terms: Dim,
    pub adjacent_steps: bool,
    pub step: Step,
}

impl Fold {
    /// `terms(emitter, first result, step)` gives a term for each lane, any number of times over.
    /// `store(emitter, first result, values)` stores them.
    pub fn link(
        &self,
        job: Job,
        weights: &[Constant],
        terms: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>,
        store: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, &[Id]),
    ) -> Result<Vec<Linked>> {
        let (reduction, dtype, lanes) = (self.reduction, self.accumulator, self.lanes);
        let arithmetic = Arithmetic {
            reduction,
            dtype,
            lanes,
        };
        let folding = Folding {
            monoid: &arithmetic,
            items: job.fused.shape.count().div_floor(lanes),
            steps: self.steps.clone(),
            adjacent_steps: self.adjacent_steps,
            step: self.step,
            weights,
        };
        folding.link(
            job,
            |emitter, item, step| arithmetic.pack(emitter, &terms(emitter, item * lanes, step)),
            |emitter, item, words| {
                let values = self.finished(emitter, arithmetic.unpack(emitter, words));
                store(emitter, item * lanes, &values);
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
        job: Job,
        flat: &Expr,
        [matrices, columns]: [Dim; 2],
    ) -> Result<Vec<Linked>> {
        let width = most_lanes(job, self.accumulator);
        let [wide, single] = [width, 1].map(|lanes| Arithmetic {
            reduction: self.reduction,
            dtype: self.accumulator,
            lanes,
        });
        let vectors = (&columns + (width - 1)).div_ceil(width);
        let covering = Folding {
            monoid: &wide,
            items: &matrices * &vectors,
            steps: self.terms.clone(),
            adjacent_steps: false,
            step: Step::Vector,
            weights: &[],
        };
        let parts = covering.parts(job).next_multiple_of(width);
        let first_pass = covering.total_parts(job, parts, |emitter, item, row| {
            let start = (item / &vectors * &self.terms + row) * &columns;
            let first = (start / width + item % &vectors) * width;
            let mut point = Point::new([first], width);
            point.require_below(first, &job.fused.operands[0].shape.count());
            wide.pack(emitter, &emitter.read(flat, &point))
        })?;
        let second_pass = Folding::of_totals(job, &single, &matrices * &columns, parts).pass(
            job,
            None,
            |emitter, result, part| {
                let (matrix, column) = (result / &columns, result % &columns);
                let skew = (matrix * &self.terms + part) * &columns % width;
                let lane = (part * &covering.items + matrix * &vectors) * width + skew + column;
                emitter.load_scratch(lane * single.words(), single.words())
            },
            |emitter, result, words| {
                let values = self.finished(emitter, single.unpack(emitter, words));
                emitter.write(
                    &Epilogue::flat(job.fused),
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
        job: Job,
        terms: impl for<'e> FnOnce(&'e Emitter<'e>, Index<'e>, Index<'e>) -> Vec<Id>,
    ) -> Result<Vec<Linked>> {
        let epilogue = Epilogue::flat(job.fused);
        self.link(job, &[], terms, |emitter, first, values| {
            emitter.write(&epilogue, &Point::new([first], self.lanes), values);
        })
    }

    /// Links a fold whose item is several short rows of `flat`, which together are whole vectors.
    fn link_short_rows(&self, job: Job, flat: &Expr, length: usize) -> Result<Vec<Linked>> {
        self.link_flat(job, |emitter, first, _| {
            let vector = |vector| Point::new([first * length + vector * self.lanes], self.lanes);
            let rows = (0..length).flat_map(|position| emitter.read(flat, &vector(position)));
            let rows = Vec::from_iter(rows);
            let terms = iproduct!(0..length, 0..self.lanes);
            terms.map(|(term, row)| rows[row * length + term]).collect()
        })
    }

    /// Links a fold of rows that lie one after the other in `flat`, but are not whole vectors. Each
    /// is read as the aligned vectors that cover it. Every buffer is padded to hold the last.
    fn link_covering(mut self, job: Job, flat: &Expr) -> Result<Vec<Linked>> {
        let width = job.widest_lanes();
        self.steps = (&self.terms + (width - 1)).div_ceil(width);
        let (length, end) = (&self.terms, job.fused.operands[0].shape.count());
        self.link_flat(job, |emitter, result, step| {
            let start = result * length;
            let first = (start / width + step) * width;
            let mut point = Point::new([first], width);
            point.require_below(first, &end);
            let identity = emitter.constant(self.reduction.identity(self.accumulator));
            let term = |(lane, term): (usize, Id)| {
                let is_own = (first - start + lane).is_below(length);
                emitter.select(self.accumulator, is_own, term, identity)
            };
            let lanes = emitter.read(flat, &point).into_iter();
            lanes.enumerate().map(term).collect()
        })
    }
}

pub(super) fn most_lanes(job: Job, accumulator: DType) -> usize {
    job.widest_lanes()
        .min(ACCUMULATOR_BITS / accumulator.bits().max(32))
}

pub(super) fn reduce(job: Job, reduction: Reduction, axes: &[usize]) -> Result<Vec<Linked>> {
    let input = &job.fused.operands[0];
    let accumulator = input.dtype().accumulator();
    let kept: Vec<usize> = (0..input.shape.len())
        .filter(|axis| !axes.contains(axis))
        .collect();
    let terms: Dim = axes.iter().map(|&axis| &input.shape[axis]).product();
    let along_terms = regroup(input, &[kept.clone(), axes.to_vec()]);
    let mut fold = Fold {
        reduction,
        accumulator,
        lanes: 1,
        steps: terms.clone(),
        terms,
        adjacent_steps: is_adjacent_along(&along_terms, 1),
        step: Step::Vector,
    };

    if fold.adjacent_steps {
        let width = lanes_dividing(&fold.terms, job.widest_lanes());
        let flat = regroup(input, &[[&kept, axes].concat()]);
        if width < job.widest_lanes() && loads_vectors(&flat, job.widest_lanes()) {
            let (count, length) = (job.fused.shape.count(), job.estimate(&fold.terms));
            if length >= COVERED_VECTORS * job.widest_lanes() {
                return fold.link_covering(job, &flat);
            }
            let lanes = lanes_dividing(&count, most_lanes(job, accumulator));
            let is_large = job.estimate(&count) >= lanes * job.saturating_threads();
            if fold.terms == Dim::from(length) && length <= MAX_SHORT_ROW && is_large {
                return Fold {
                    lanes,
                    steps: Dim::ONE,
                    ..fold
                }
                .link_short_rows(job, &flat, length);
            }
        }
        (fold.steps, fold.step) = (fold.terms.div_floor(width), Step::of(width));
        return fold.link_flat(job, |emitter, result, step| {
            emitter.read(&along_terms, &Point::new([result, step * width], width))
        });
    }
    if let Some((flat, sides)) = as_skewed_matrices(job, axes, most_lanes(job, accumulator)) {
        return fold.link_skewed(job, &flat, sides);
    }
    let along_results = regroup(input, &[axes.to_vec(), kept]);
    fold.lanes = lanes_dividing(&job.fused.shape.count(), most_lanes(job, accumulator));
    fold.step = Step::of(fold.lanes);
    fold.link_flat(job, |emitter, first, step| {
        emitter.read(&along_results, &Point::new([step, first], fold.lanes))
    })
}

/// The operand over one axis, and its count of matrices and of their columns, if a reduction is down
/// large matrices whose rows are not whole vectors of `width`.
fn as_skewed_matrices(job: Job, axes: &[usize], width: usize) -> Option<(Expr, [Dim; 2])> {
    let input = &job.fused.operands[0];
    let (first, end) = (*axes.first()?, axes.last()? + 1);
    let [matrices, rows, columns]: [Dim; 3] = [0..first, first..end, end..input.shape.len()]
        .map(|axes| input.shape[axes].iter().product());
    let flat = regroup(input, &[(0..input.shape.len()).collect()]);
    let is_large = job.estimate(&rows) >= SKEWED_ROWS * width
        && job.estimate(&columns) >= COVERED_VECTORS * width
        && job.estimate(&input.shape.count()) >= SKEWED_ROWS * job.saturating_threads();
    let is_skewed = end - first == axes.len() && !columns.is_multiple_of(width);
    (is_large && is_skewed && loads_vectors(&flat, width)).then_some((flat, [matrices, columns]))
}

pub(super) fn pool(job: Job, reduction: Reduction, windows: &[Window]) -> Result<Vec<Linked>> {
    let input = &job.fused.operands[0];
    let accumulator = input.dtype().accumulator();
    let sizes: Vec<Dim> = windows.iter().map(|window| window.size.into()).collect();
    let terms: Dim = sizes.iter().product();
    let lanes = match (windows.last(), input.shape.last()) {
        (Some(window), Some(channels)) if *window == Window::UNIT => {
            lanes_dividing(channels, most_lanes(job, accumulator))
        }
        _ => 1,
    };
    let fold = Fold {
        reduction,
        accumulator,
        lanes,
        steps: terms.clone(),
        terms,
        adjacent_steps: false,
        step: Step::of(lanes),
    };
    fold.link_flat(job, |emitter, first, step| {
        let mut point = Point::new(first.split(job.fused.shape.iter()), lanes);
        for (axis, tap) in step.split(&sizes).into_iter().enumerate() {
            point.slide(axis, &windows[axis], tap, &input.shape[axis]);
        }
        emitter.read_or(&input.expr, &point, reduction.identity(input.dtype()))
    })
}
