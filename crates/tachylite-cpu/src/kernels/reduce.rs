//! Reductions over any axes, of any element type.
//!
//! The operand is a matrix of kept by reduced elements, or the transpose, whichever has adjacent
//! columns. Blocks of it are combined element by element into one block of partial results, which
//! is then reduced as a tree. Every step is an ordinary elementwise loop, and sums come out nearly
//! pairwise. A very long reduction is cut into segments, whose results a second launch reduces.

use std::ops::Range;

use tachylite_ir::{DType, Expr, Layout, Reduction, Result, Scalar, ScalarOp};

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::{BLOCK, BoundExpr, Epilogue, Interpreter};
use super::launch::Launch;
use super::worker::{Slot, Worker};
use crate::base::matrix::{AnyMatrixPtr, Block, Extent, MatrixPtr};
use crate::base::partition::{Split, pieces};
use crate::base::view::{Access, Grouping};
use crate::elements::{self, ComputeType};

/// The most results in progress at a time. That leaves room for eight partial results each.
const MAX_RESULTS: usize = BLOCK / 8;

/// An axis shorter than this wastes too much of each vector to serve as the columns.
const NARROW: usize = 16;

/// The most terms in one partial result, which bounds its rounding error.
const MAX_TERMS: usize = 128;

struct Reduce {
    reduction: Reduction,
    dtype: DType,
    prologue: Interpreter,
    /// Its matrix has a row for each segment.
    epilogue: Epilogue,
    /// Whether the kept axes are the columns.
    downwards: bool,
    kept: Split,
    reduced: usize,
    segment: usize,
    /// What the results are divided by, if they are the sums of a mean.
    divisor: Option<usize>,
    /// The results in progress at a time.
    group: usize,
    loaded: Slot<()>,
    partial: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>, reduction: Reduction, axes: &[usize]) -> Result<()> {
    let (operand, shape) = (&binder.fused.operands[0], binder.operand_shape(0)?);
    let count = axes.iter().map(|&axis| shape[axis]).product();
    let divisor = (reduction == Reduction::Mean).then_some(count);
    let bound = BoundExpr::new(binder, &operand.expr)?;
    bind_level(binder, (reduction, divisor), &bound, &shape, axes)
}

/// Reduces an expression's last node, in as many launches as that takes.
fn bind_level(
    binder: &mut Binder<'_>,
    (reduction, divisor): (Reduction, Option<usize>),
    bound: &BoundExpr<'_>,
    shape: &[usize],
    axes: &[usize],
) -> Result<()> {
    let kept_axes: Vec<_> = (0..shape.len())
        .filter(|axis| !axes.contains(axis))
        .collect();
    let kept: usize = binder.shape.iter().product();
    let reduced: usize = axes.iter().map(|&axis| shape[axis]).product();
    let has_adjacent = |axes: &[usize]| {
        let is_adjacent = |access: &&Access| access.join(axes.iter().copied()).inner_stride() == 1;
        bound.accesses().filter(is_adjacent).count()
    };
    let downwards = match kept.min(reduced) < NARROW {
        true => kept > reduced,
        false => has_adjacent(&kept_axes) > has_adjacent(axes),
    };
    let (rows, columns, group) = match downwards {
        true => (axes.to_vec(), kept_axes, MAX_RESULTS.min(kept)),
        false => (
            kept_axes,
            axes.to_vec(),
            (BLOCK / reduced.max(1)).clamp(1, MAX_RESULTS),
        ),
    };
    let chunks = binder.chunks_for([kept, reduced, ELEMENT_COST / 2]);
    // If there are fewer results than threads, each thread takes a segment.
    let share = reduced.div_ceil(chunks.min(binder.threads).div_ceil(kept));
    let segment = share.clamp(1, MAX_TERMS * (BLOCK / group));
    let segments = reduced.div_ceil(segment).max(1);

    let dtype = binder.fused.operands[0].dtype();
    let partials =
        (segments > 1).then(|| binder.temporary(ComputeType::of(dtype).dtype(), &[segments, kept]));
    let launch = Reduce {
        reduction,
        dtype,
        prologue: Interpreter::prologue(binder, bound, &Grouping { rows, columns }),
        epilogue: match &partials {
            Some(partials) => Epilogue::store(partials.view(&Grouping::by_last_axis(2))),
            None => Epilogue::new(binder, &Grouping::split(0, binder.shape.len()))?,
        },
        downwards,
        kept: Split::into_parts(
            kept,
            if downwards { 4 * NARROW } else { 1 },
            chunks.div_ceil(segments),
        ),
        reduced,
        segment,
        divisor: divisor.filter(|_| partials.is_none()),
        group,
        loaded: binder.values(dtype, BLOCK),
        partial: binder.values(dtype, BLOCK),
    };
    binder.push(launch);
    let Some(partials) = partials else {
        return Ok(());
    };
    let mut expr = Expr::default();
    expr.load(0, Layout::contiguous(&[]), partials.dtype);
    let bound = BoundExpr {
        expr: &expr,
        reads: vec![Some(partials)],
        checkers: vec![None],
        stores: Vec::new(),
        given: None,
    };
    bind_level(
        binder,
        (reduction, divisor),
        &bound,
        &[segments, kept],
        &[0],
    )
}

impl Reduce {
    fn oriented<T>(&self, kept: T, reduced: T) -> (T, T) {
        if self.downwards {
            (reduced, kept)
        } else {
            (kept, reduced)
        }
    }

    fn extent(&self, kept: usize, reduced: usize) -> Extent {
        let (rows, columns) = self.oriented(kept, reduced);
        Extent::new(rows, columns)
    }

    /// Copies the first partial result of each kept element to adjacent values.
    ///
    /// # Safety
    /// Both matrices must have `kept` such values.
    unsafe fn collect(&self, partial: AnyMatrixPtr, results: AnyMatrixPtr, kept: usize) {
        for index in 0..kept {
            let (row, column) = self.oriented(index, 0);
            // SAFETY: the values are the caller's, and are copied at their own width.
            unsafe {
                match ComputeType::of(self.dtype).size() {
                    4 => *results.cast::<u32>().at(0, index) = *partial.cast().at(row, column),
                    _ => *results.cast::<u64>().at(0, index) = *partial.cast().at(row, column),
                }
            }
        }
    }

    /// Writes the results for some kept elements to adjacent values.
    ///
    /// # Safety
    /// Both ranges must be within the operand, `kept` at most a group long, and `results` must hold
    /// it.
    unsafe fn reduce(
        &self,
        worker: &Worker<'_>,
        kept: Range<usize>,
        reduced: Range<usize>,
        results: AnyMatrixPtr,
    ) {
        let size = ComputeType::of(self.dtype).size();
        let reduces_rows = !self.downwards && self.dtype.is_float() && size == size_of::<f32>();
        let is_extreme = matches!(self.reduction, Reduction::Min | Reduction::Max);
        // Nothing is rounded on the way to an extreme, so one long chain does as well as pairs.
        if reduces_rows && is_extreme && !reduced.is_empty() {
            let block = Block::new(kept.clone(), reduced.clone());
            if let Some(values) = self.prologue.in_place(worker, &block) {
                let (values, results) = (values.cast(), results.start.cast());
                // SAFETY: the matrix is the block's, and there is a result for each of its rows.
                return unsafe {
                    worker
                        .microkernels
                        .reduce_rows(self.reduction, values, results, block.extent())
                };
            }
        }
        let mut span = (BLOCK / kept.len()).min(reduced.len()).max(1);
        let whole = self.extent(kept.len(), span);
        let partial = MatrixPtr::dense(worker.scratch(self.partial), whole.columns);
        // SAFETY: no extent is larger than `whole`, which fits a register.
        unsafe {
            let combine = |values, span| {
                let op = (self.reduction.combiner(), self.dtype);
                elements::apply(
                    worker.microkernels,
                    op,
                    [partial, values, values],
                    partial,
                    self.extent(kept.len(), span),
                );
            };
            let evaluate = |piece| {
                let (rows, columns) = self.oriented(kept.clone(), piece);
                self.prologue
                    .evaluate(worker, &Block::new(rows, columns), self.loaded)
            };
            let values = if reduces_rows && span == reduced.len() {
                evaluate(reduced)
            } else {
                elements::fill(self.reduction.identity(self.dtype), partial, whole);
                pieces(reduced, span)
                    .for_each(|piece| combine(evaluate(piece.clone()), piece.len()));
                partial
            };
            if reduces_rows {
                worker.microkernels.reduce_rows(
                    self.reduction,
                    values.cast(),
                    results.start.cast(),
                    whole,
                );
            } else {
                while span > 1 {
                    let (row, column) = self.oriented(0, span.div_ceil(2));
                    combine(partial.skip(row, column, size), span / 2);
                    span = span.div_ceil(2);
                }
                self.collect(partial, results, kept.len());
            }
            if let Some(divisor) = self.divisor {
                let (dtype, row) = (self.dtype.accumulator(), Extent::new(1, kept.len()));
                elements::fill(Scalar::from_f64(dtype, divisor as f64), partial, row);
                elements::apply(
                    worker.microkernels,
                    (ScalarOp::Div, dtype),
                    [results, partial, partial],
                    results,
                    row,
                );
            }
        }
    }
}

impl Launch for Reduce {
    fn chunks(&self) -> usize {
        self.reduced.div_ceil(self.segment).max(1) * self.kept.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (segment, part) = (chunk / self.kept.parts(), chunk % self.kept.parts());
        let reduced = segment * self.segment..self.reduced.min((segment + 1) * self.segment);
        for kept in pieces(self.kept.part(part), self.group) {
            let block = Block::new(segment..segment + 1, kept.clone());
            // The loaded values are dead by the time the results are written.
            let results = self.epilogue.output(worker, &block, self.loaded);
            // SAFETY: the results are this chunk's, and at most a group.
            unsafe {
                self.reduce(worker, kept, reduced.clone(), results);
                self.epilogue.complete(worker, &block, results);
            }
        }
    }
}
