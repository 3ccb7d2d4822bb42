//! Argmax and argmin along the last axis, a block at a time.
//!
//! A row is reduced to its extreme, and searched for that only if it beats what came before. Lines
//! that are short or lie side by side in memory are columns instead, each with a lane of its own.

use std::hint::select_unpredictable;
use std::slice;

use tachylite_ir::{ArgReduce, DType, Result};

use super::binder::Binder;
use super::elementwise::{ELEMENT_COST, NARROW};
use super::expr::{BLOCK, BoundExpr, Epilogue, Interpreter};
use super::launch::Launch;
use super::rowwise::{SHORT, adjacent_lines};
use super::worker::{Slot, Worker};
use crate::base::matrix::{AnyMatrixPtr, Block};
use crate::base::partition::{Split, pieces};
use crate::base::view::Grouping;
use crate::elements::{self, Number, with_numbers};
use crate::simd::MAX_LANES;

/// The most elements in a block.
const BUFFERED: usize = 4 * BLOCK;

struct Search {
    wanted: ArgReduce,
    dtype: DType,
    prologue: Interpreter,
    epilogue: Epilogue,
    /// Whether the lines are the columns.
    downwards: bool,
    lines: Split,
    len: usize,
    /// The lines in progress at a time.
    group: usize,
    loaded: Slot<()>,
    /// For each of those lines: its extreme so far, that of a block, and the position.
    best: Slot<()>,
    extremes: Slot<()>,
    positions: Slot<()>,
}

pub fn bind(binder: &mut Binder<'_>, wanted: ArgReduce) -> Result<()> {
    let (operand, rank) = (&binder.fused.operands[0], binder.shape.len());
    let (lines, len) = (
        binder.shape.iter().product(),
        binder.operand_shape(0)?[rank - 1],
    );
    let bound = BoundExpr::new(binder, &operand.expr)?;
    let mut grouping = Grouping::by_last_axis(rank);
    let downwards = (len < SHORT && lines >= NARROW) || adjacent_lines(&bound, &grouping) >= NARROW;
    let (mut group, mut grain) = ((BUFFERED / len.max(1)).max(1), 1);
    if downwards {
        group = BUFFERED / len.clamp(1, SHORT).next_power_of_two();
        (grouping, grain) = (grouping.transposed(), MAX_LANES);
    }
    let dtype = operand.dtype();
    let launch = Search {
        wanted,
        dtype,
        prologue: Interpreter::prologue(binder, &bound, &grouping),
        epilogue: Epilogue::new(binder, &Grouping::split(0, rank))?,
        downwards,
        lines: Split::into_parts(lines, grain, binder.chunks_for([lines, len, ELEMENT_COST])),
        len,
        group,
        loaded: binder.values(dtype, BUFFERED),
        best: binder.values(dtype, group),
        extremes: binder.values(dtype, group),
        positions: binder.values(DType::I64, group),
    };
    binder.push(launch);
    Ok(())
}

/// Whether a value takes the place of the best of those before it.
#[inline(always)]
fn beats<N: Number>(wanted: ArgReduce, value: N, best: N) -> bool {
    let is_beyond = (wanted.largest & (value > best)) | (!wanted.largest & (value < best));
    is_beyond | (wanted.last & (value == best)) | (value.is_nan() & (wanted.last | !best.is_nan()))
}

/// Updates the positions of some lines with a block of their values.
///
/// # Safety
/// `values` must hold the block as `N`, and its lines must be those of `positions`.
unsafe fn search<N: Number>(
    launch: &Search,
    worker: &Worker<'_>,
    block: &Block,
    values: AnyMatrixPtr,
    positions: &mut [i64],
) {
    let (wanted, autovectorizer) = (launch.wanted, worker.microkernels.autovectorizer());
    // SAFETY: there is room for a group.
    let best =
        unsafe { slice::from_raw_parts_mut(worker.scratch(launch.best).cast(), positions.len()) };
    // SAFETY: it is called only with the block's rows.
    let row =
        |row| unsafe { slice::from_raw_parts(values.cast::<N>().at(row, 0), block.columns.len()) };
    if launch.downwards {
        for (index, position) in block.rows.clone().enumerate() {
            let (row, best) = (row(index), &mut *best);
            if position == 0 {
                best.copy_from_slice(row);
                continue;
            }
            autovectorizer.run(
                positions,
                #[inline(always)]
                move |positions| {
                    for ((kept, best), &value) in positions.iter_mut().zip(best).zip(row) {
                        let old = (*kept, *best);
                        let beats = beats(wanted, value, old.1);
                        *kept = select_unpredictable(beats, position as i64, old.0);
                        *best = select_unpredictable(beats, value, old.1);
                    }
                },
            );
        }
        return;
    }
    let extremes = AnyMatrixPtr::dense(worker.scratch(launch.extremes), positions.len());
    // SAFETY: there is room for a group, which the reduction writes.
    let extremes = unsafe {
        let reduction = (wanted.reduction(), launch.dtype);
        elements::reduce_rows(
            worker.microkernels,
            reduction,
            values,
            extremes,
            block.extent(),
        );
        slice::from_raw_parts(extremes.start.cast::<N>(), positions.len())
    };
    for (index, &extreme) in extremes.iter().enumerate() {
        if block.columns.start > 0 && !beats(wanted, extreme, best[index]) {
            continue;
        }
        // With their bits flipped, the last position is the least.
        let (row, flip) = (row(index), if wanted.last { u32::MAX } else { 0 });
        let found = autovectorizer.run::<(), _>(
            &mut [],
            #[inline(always)]
            move |_| {
                let (mut found, mut column) = (u32::MAX, 0_u32);
                for &value in row {
                    let is_extreme = (value == extreme) | value.is_nan();
                    found = found.min((column ^ flip) | u32::from(is_extreme).wrapping_sub(1));
                    column = column.wrapping_add(1);
                }
                found ^ flip
            },
        );
        (best[index], positions[index]) = (extreme, block.columns.start as i64 + i64::from(found));
    }
}

impl Launch for Search {
    fn chunks(&self) -> usize {
        self.lines.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        for lines in pieces(self.lines.part(chunk), self.group) {
            let result = Block::new(0..1, lines.clone());
            let output = self.epilogue.output(worker, &result, self.positions);
            // SAFETY: the lines are this chunk's, and the buffers hold a group and a block.
            unsafe {
                let positions = slice::from_raw_parts_mut(output.start.cast(), lines.len());
                positions.fill(0);
                for steps in pieces(0..self.len, BUFFERED / lines.len()) {
                    let block = match self.downwards {
                        true => Block::new(steps, lines.clone()),
                        false => Block::new(lines.clone(), steps),
                    };
                    let values = self.prologue.evaluate(worker, &block, self.loaded);
                    with_numbers!(self.dtype, search(self, worker, &block, values, positions));
                }
                self.epilogue.complete(worker, &result, output);
            }
        }
    }
}
