//! Reductions over any axes, of any element type.
//!
//! The operand is a matrix of kept by reduced elements, or the transpose, whichever has adjacent
//! columns. Blocks of it are combined element by element into one block of partial results, which
//! is then folded in halves. Every step is an ordinary elementwise loop, and sums come out nearly
//! pairwise.

use std::ops::Range;

use tachylite_ir::{DType, Reduction, Result, Scalar, ScalarOp};

use super::Phase;
use super::elementwise::ELEMENT_COST;
use crate::axis::{Split, pieces};
use crate::bind::{Binder, Slot};
use crate::eval::{self, BLOCK, Epilogue, Formula, Lane, Program};
use crate::frame::Worker;
use crate::strip::{AnyStrip, Block, Extent, Strip};
use crate::view::Grouping;

/// The most results in progress at a time. That leaves room for eight partial results each.
const MOST_RESULTS: usize = BLOCK / 8;

/// An axis shorter than this wastes too much of each vector to serve as the columns.
const NARROW: usize = 16;

struct Reduce {
    reduction: Reduction,
    dtype: DType,
    prologue: Program,
    epilogue: Epilogue,
    /// Whether the kept axes are the columns.
    downwards: bool,
    kept: Split,
    reduced: usize,
    /// The results in progress at a time.
    group: usize,
    loaded: Slot<()>,
    partial: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>, reduction: Reduction, axes: &[usize]) -> Result<()> {
    let (operand, shape) = (&binder.fused.operands[0], binder.operand_shape(0)?);
    let kept_axes: Vec<_> = (0..shape.len())
        .filter(|axis| !axes.contains(axis))
        .collect();
    let kept: usize = binder.shape.iter().product();
    let reduced: usize = axes.iter().map(|&axis| shape[axis]).product();
    let formula = Formula::new(binder, &operand.expr)?;
    let has_adjacent = |axes: &[usize]| {
        formula
            .accesses()
            .filter(|access| access.join(axes.iter().copied()).inner_stride() == 1)
            .count()
    };
    let downwards = match kept.min(reduced) < NARROW {
        true => kept > reduced,
        false => has_adjacent(&kept_axes) > has_adjacent(axes),
    };
    let (grouping, group) = match downwards {
        true => (
            Grouping {
                rows: axes.to_vec(),
                columns: kept_axes,
            },
            MOST_RESULTS,
        ),
        false => (
            Grouping {
                rows: kept_axes,
                columns: axes.to_vec(),
            },
            (BLOCK / reduced.max(1)).clamp(1, MOST_RESULTS),
        ),
    };
    let chunks = binder.chunks_for(kept.saturating_mul(reduced).saturating_mul(ELEMENT_COST));
    let phase = Reduce {
        reduction,
        dtype: operand.dtype(),
        prologue: Program::prologue(binder, &formula, &grouping),
        epilogue: Epilogue::new(binder, &Grouping::split(0, binder.shape.len()))?,
        downwards,
        kept: Split::into_parts(kept, if downwards { NARROW } else { 1 }, chunks),
        reduced,
        group,
        loaded: binder.lanes(BLOCK),
        partial: binder.lanes(BLOCK),
    };
    binder.push(phase);
    Ok(())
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

    /// Writes the results for some kept elements to adjacent lanes.
    ///
    /// # Safety
    /// `kept` must be in range and at most a group long, and `results` must hold it.
    unsafe fn reduce(&self, worker: &Worker<'_>, kept: Range<usize>, results: AnyStrip) {
        let size = Lane::of(self.dtype).size();
        let mut span = (BLOCK / kept.len()).min(self.reduced).max(1);
        let whole = self.extent(kept.len(), span);
        let partial = Strip::dense(worker.scratch(self.partial), whole.columns);
        // SAFETY: no extent is larger than `whole`, which fits a register.
        unsafe {
            let combine = |values, span| {
                let op = (self.reduction.combiner(), self.dtype);
                eval::apply(
                    worker.routines,
                    op,
                    [partial, values, values],
                    partial,
                    self.extent(kept.len(), span),
                );
            };
            eval::fill(self.reduction.identity(self.dtype), partial, whole);
            for piece in pieces(0..self.reduced, span) {
                let (rows, columns) = self.oriented(kept.clone(), piece.clone());
                combine(
                    self.prologue
                        .evaluate(worker, &Block::new(rows, columns), self.loaded),
                    piece.len(),
                );
            }
            while span > 1 {
                let (row, column) = self.oriented(0, span.div_ceil(2));
                combine(partial.skip(row, column, size), span / 2);
                span = span.div_ceil(2);
            }
            for index in 0..kept.len() {
                let (row, column) = self.oriented(index, 0);
                let (from, to) = (
                    partial.skip(row, column, size).start,
                    results.skip(0, index, size).start,
                );
                match Lane::of(self.dtype) {
                    Lane::Single => *to.cast::<f32>() = *from.cast(),
                    Lane::Double | Lane::Integer => *to.cast::<u64>() = *from.cast(),
                }
            }
            if self.reduction == Reduction::Mean {
                let (dtype, row) = (self.dtype.accumulator(), Extent::new(1, kept.len()));
                eval::fill(Scalar::from_f64(dtype, self.reduced as f64), partial, row);
                eval::apply(
                    worker.routines,
                    (ScalarOp::Div, dtype),
                    [results, partial, partial],
                    results,
                    row,
                );
            }
        }
    }
}

impl Phase for Reduce {
    fn chunks(&self) -> usize {
        self.kept.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        for kept in pieces(self.kept.part(chunk), self.group) {
            let block = Block::new(0..1, kept.clone());
            // The loaded values are spent by the time the results are written.
            let results = self.epilogue.output(worker, &block, self.loaded);
            // SAFETY: the results are this chunk's, and at most a group.
            unsafe {
                self.reduce(worker, kept, results);
                self.epilogue.complete(worker, &block, results);
            }
        }
    }
}
