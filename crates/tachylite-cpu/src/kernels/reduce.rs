//! Reductions over any axes, of any element type.
//!
//! The operand is a matrix of kept by reduced elements, or the transpose, whichever has adjacent
//! columns. Rows are reduced a piece at a time. Columns are combined element by element into one
//! block of partial results, which is then reduced as a tree. A very long reduction is cut into
//! segments, whose results a second launch reduces.

use std::ops::Range;

use tachylite_ir::{DType, Expr, Layout, Reduction, Result, Scalar, ScalarOp};

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::{BLOCK, BoundExpr, Epilogue, Interpreter};
use super::launch::Launch;
use super::pairwise;
use super::worker::{Slot, Worker};
use crate::base::matrix::{AnyMatrixPtr, Block, Extent, MatrixPtr};
use crate::base::partition::{Split, aligned_pieces, pieces};
use crate::base::view::{Access, Grouping, Place};
use crate::elements::{self, ComputeType};
use crate::microkernels::Term;
use crate::simd::MAX_LANES;

/// The most values in a block.
const BUFFERED: usize = 2 * BLOCK;

/// The partial results of each column, if it has so many elements.
const PARTIALS: usize = 8;

/// Fewer adjacent elements than this are quicker to transpose than to take as a row.
const NARROW: usize = 5;

/// The same for rows that are reduced, if a prologue must compute them or they are not `f32`.
const SHORT: usize = 32;

/// The most terms in one chain of additions, which bounds its rounding error.
const MAX_TERMS: usize = 64;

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
    /// The results in progress at a time, which never straddle a multiple of `kept_run`.
    group: usize,
    kept_run: usize,
    /// The reduced elements of a row that are taken at a time.
    piece: usize,
    loaded: Slot<()>,
    partial: Slot<()>,
    results: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>, reduction: Reduction, axes: &[usize]) -> Result<()> {
    let (operand, shape) = (&binder.fused.operands[0], binder.operand_shape(0)?);
    let count = axes.iter().map(|&axis| shape[axis]).product();
    let divisor = (reduction == Reduction::Mean).then_some(count);
    let bound = BoundExpr::new(binder, &operand.expr)?;
    if let (Reduction::Sum, &[axis]) = (reduction, axes)
        && let Some(distances) = pairwise::as_distances(binder, &bound, axis)
    {
        return pairwise::bind(binder, distances, Term::SquaredDifference);
    }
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
    let dtype = binder.fused.operands[0].dtype();
    let loads = || (bound.accesses()).filter(|access| access.place != Place::Nowhere);
    let adjacent = |axes: &[usize]| {
        let is_adjacent = |load: &&Access| load.join(axes.iter().copied()).inner_stride() == 1;
        loads().filter(is_adjacent).count()
    };
    let run = |axes: &[usize], whole| {
        let runs = loads().map(|load| load.join(axes.iter().copied()).run_len());
        runs.fold(whole, usize::min)
    };
    let (kept_run, reduced_run) = (run(&kept_axes, kept), run(axes, reduced));
    let is_plain = bound.expr.len() == 1 && dtype == DType::F32;
    let downwards = match kept_run < NARROW || reduced_run < if is_plain { NARROW } else { SHORT } {
        true => kept_run > reduced_run,
        // A broadcast along the reduced axes is adjacent along the others, but costs little.
        false => adjacent(axes) == 0 && adjacent(&kept_axes) > 0,
    };
    // A block within one run of the kept axes can be read in place.
    let kept_run = if downwards && kept_run >= SHORT {
        kept_run
    } else {
        kept
    };
    let grouping = Grouping {
        rows: kept_axes,
        columns: axes.to_vec(),
    };
    let grouping = if downwards {
        grouping.transposed()
    } else {
        grouping
    };
    let prologue = Interpreter::prologue(binder, bound, &grouping);
    // The microkernel has four chains in each lane.
    let chains = 4 * binder.microkernels.lanes();
    let (group, piece) = match reduced.max(1) {
        reduced if downwards => {
            let group = (BUFFERED / reduced.min(PARTIALS)).min(kept_run);
            (group, BUFFERED / group)
        }
        _ if prologue.is_in_place() => (BLOCK, MAX_TERMS * chains),
        reduced => (
            (BUFFERED / reduced).max(1),
            BUFFERED.min(MAX_TERMS * chains),
        ),
    };
    let chunks = binder.chunks_for([kept, reduced, ELEMENT_COST / 2]);
    // If there are fewer results than threads, each thread takes a segment.
    let share = reduced.div_ceil(chunks.min(binder.threads).div_ceil(kept));
    let segment = share.clamp(1, 2 * MAX_TERMS * piece);
    let segments = reduced.div_ceil(segment).max(1);

    let partials =
        (segments > 1).then(|| binder.temporary(ComputeType::of(dtype).dtype(), &[segments, kept]));
    let launch = Reduce {
        reduction,
        dtype,
        prologue,
        epilogue: match &partials {
            Some(partials) => Epilogue::store(partials.view(&Grouping::by_last_axis(2))),
            None => Epilogue::new(binder, &Grouping::split(0, binder.shape.len()))?,
        },
        downwards,
        kept: Split::into_parts(
            kept,
            if downwards { 4 * MAX_LANES } else { 1 },
            chunks.div_ceil(segments),
        ),
        reduced,
        segment,
        divisor: divisor.filter(|_| partials.is_none()),
        group,
        kept_run,
        piece,
        loaded: binder.values(dtype, BUFFERED),
        partial: binder.values(dtype, BUFFERED),
        results: binder.values(dtype, group),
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
    /// Applies an operator to `target` and `other`, in the place of `target`.
    ///
    /// # Safety
    /// Both must hold the extent in the compute type of the operand.
    unsafe fn update(
        worker: &Worker<'_>,
        op: (ScalarOp, DType),
        target: AnyMatrixPtr,
        other: AnyMatrixPtr,
        extent: Extent,
    ) {
        // SAFETY: the contract is the same.
        unsafe {
            elements::apply(
                worker.microkernels,
                op,
                [target, other, other],
                target,
                extent,
            )
        }
    }

    /// Writes the results for some kept elements, which are rows, to adjacent values.
    ///
    /// # Safety
    /// Both ranges must be within the operand and not empty, `kept` at most a group long, and
    /// `results` must hold it.
    unsafe fn reduce_rows(
        &self,
        worker: &Worker<'_>,
        kept: Range<usize>,
        reduced: Range<usize>,
        results: AnyMatrixPtr,
    ) {
        let (reduction, row) = ((self.reduction, self.dtype), Extent::new(1, kept.len()));
        let partial = MatrixPtr::dense(worker.scratch(self.partial), kept.len());
        for piece in pieces(reduced.clone(), self.piece) {
            let is_first = piece.start == reduced.start;
            let (block, output) = (
                Block::new(kept.clone(), piece),
                if is_first { results } else { partial },
            );
            // SAFETY: the block fits its buffer unless it is in place, and a group fits the other.
            unsafe {
                let values = self.prologue.evaluate(worker, &block, self.loaded);
                elements::reduce_rows(
                    worker.microkernels,
                    reduction,
                    values,
                    output,
                    block.extent(),
                );
                if !is_first {
                    Self::update(
                        worker,
                        (self.reduction.combiner(), self.dtype),
                        results,
                        partial,
                        row,
                    );
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::reduce_rows`], where the kept elements are columns.
    unsafe fn reduce_columns(
        &self,
        worker: &Worker<'_>,
        kept: Range<usize>,
        reduced: Range<usize>,
        results: AnyMatrixPtr,
    ) {
        let (compute_type, combiner) = (
            ComputeType::of(self.dtype),
            (self.reduction.combiner(), self.dtype),
        );
        let partial = MatrixPtr::dense(worker.scratch(self.partial), kept.len());
        let mut rows = (BUFFERED / kept.len()).min(reduced.len());
        let extent = |rows| Extent::new(rows, kept.len());
        // SAFETY: no block has more than `rows` rows, which fit both buffers.
        unsafe {
            let copy = |from, to, rows| {
                let cast = (ScalarOp::Cast(compute_type.dtype()), self.dtype);
                elements::apply(worker.microkernels, cast, [from; 3], to, extent(rows));
            };
            let first = Block::new(reduced.start..reduced.start + rows, kept.clone());
            let values = self.prologue.evaluate(worker, &first, self.partial);
            if values.start != partial.start {
                copy(values, partial, rows);
            }
            for piece in pieces(first.rows.end..reduced.end, rows) {
                let block = Block::new(piece, kept.clone());
                let values = self.prologue.evaluate(worker, &block, self.loaded);
                Self::update(worker, combiner, partial, values, block.extent());
            }
            while rows > 1 {
                let lower = partial.skip(rows.div_ceil(2), 0, compute_type.size());
                Self::update(worker, combiner, partial, lower, extent(rows / 2));
                rows = rows.div_ceil(2);
            }
            copy(partial, results, 1);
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
        let runs = aligned_pieces(self.kept.part(part), self.kept_run);
        for kept in runs.flat_map(|run| pieces(run, self.group)) {
            let block = Block::new(segment..segment + 1, kept.clone());
            let (results, row) = (
                self.epilogue.output(worker, &block, self.results),
                block.extent(),
            );
            // SAFETY: the results are this chunk's, and at most a group.
            unsafe {
                match self.downwards {
                    _ if reduced.is_empty() => {
                        elements::fill(self.reduction.identity(self.dtype), results, row)
                    }
                    true => self.reduce_columns(worker, kept, reduced.clone(), results),
                    false => self.reduce_rows(worker, kept, reduced.clone(), results),
                }
                if let Some(divisor) = self.divisor {
                    let dtype = self.dtype.accumulator();
                    let divisors = MatrixPtr::dense(worker.scratch(self.partial), row.columns);
                    elements::fill(Scalar::from_f64(dtype, divisor as f64), divisors, row);
                    Self::update(worker, (ScalarOp::Div, dtype), results, divisors, row);
                }
                self.epilogue.complete(worker, &block, results);
            }
        }
    }
}
