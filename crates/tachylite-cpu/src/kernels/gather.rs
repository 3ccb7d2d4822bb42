//! Gather: each row of the result is a row of the data, chosen by an index.

use std::ops::Range;
use std::slice;

use tachylite_ir::{DType, Result, Scalar};

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::{BLOCK, BoundExpr, Epilogue};
use super::launch::{Grid, Launch};
use super::scatter::index_at;
use super::worker::{Slot, Worker};
use crate::base::axis::Axis;
use crate::base::matrix::{AnyMatrixPtr, Block, Extent};
use crate::base::view::{Grouping, View};
use crate::elements::{Element, fill, load_run, with_stored};

struct Gather {
    /// Rows are the axes before the gathered one, and columns the last few after it.
    data: View,
    gathered: Axis,
    /// The axes between those two.
    middle: Axis,
    /// One row.
    indices: View,
    /// Whether rows are single elements, so that the result is better seen as one long row.
    is_flat: bool,
    grid: Grid,
    epilogue: Epilogue,
    buffer: Slot<()>,
    /// Room for a flat block's decoded indices.
    offsets: Slot<isize>,
}

pub fn bind(binder: &mut Binder<'_>, axis: usize) -> Result<()> {
    let (data, indices) = (binder.operand(0, |_| true)?, binder.operand(1, |_| true)?);
    let (rank, count) = (binder.shape.len(), binder.shape.iter().product::<usize>());
    let after = axis + indices.axes.len();
    let is_flat = binder.shape[after..].iter().all(|&size| size == 1);
    // Columns take as many axes as the epilogue can treat as one.
    let bound = BoundExpr::epilogue(binder)?;
    let merges = |&first: &usize| {
        bound
            .accesses()
            .all(|access| access.join(first..rank).stride().is_some())
    };
    let longest = (after..rank)
        .rfind(|&axis| binder.shape[axis] > 1)
        .unwrap_or(rank);
    let split = (after..longest).find(merges).unwrap_or(longest);
    let first_data_column = axis + 1 + split - after;
    let data_view = data.view(&Grouping {
        rows: (0..axis).collect(),
        columns: (first_data_column..data.axes.len()).collect(),
    });
    let columns = data_view.columns.len();
    let (first_column, extent) = match is_flat {
        true => (0, Extent::new(1, count)),
        false => (split, Extent::new(count / columns, columns)),
    };
    let most = Extent::new((4 * BLOCK).div_ceil(extent.columns), 4 * BLOCK);
    let chunks = binder.chunks_for([count, ELEMENT_COST]);
    let grid = Grid::new(extent, chunks, Extent::new(1, 64), most);
    let launch = Gather {
        data: data_view,
        gathered: data.axes[axis].clone(),
        middle: data.join(axis + 1..first_data_column),
        indices: indices.view(&Grouping::split(0, indices.axes.len())),
        is_flat,
        grid,
        epilogue: Epilogue::new(binder, &Grouping::split(first_column, binder.shape.len()))?,
        buffer: binder.values(data.dtype, grid.largest().len()),
        offsets: binder.scratch(grid.largest().columns),
    };
    binder.push(launch);
    Ok(())
}

/// Writes the offsets that some indices of type `I` choose.
///
/// # Safety
/// There must be an index at each position, and room for its offset.
unsafe fn decode<I: Copy + Into<i64>>(
    gather: &Gather,
    worker: &Worker<'_>,
    positions: Range<usize>,
    offsets: *mut isize,
) {
    let Gather {
        indices, gathered, ..
    } = gather;
    let (choices, step) = (gathered.len() as i64, indices.columns.inner_stride());
    for run in indices.columns.runs(positions) {
        let first = worker.element::<I>(indices.place, indices.offset + run.offset);
        // SAFETY: the run is among the caller's positions.
        let offsets = unsafe { slice::from_raw_parts_mut(offsets.add(run.skipped), run.len) };
        for (position, offset) in (0..).zip(&mut *offsets) {
            // SAFETY: as above.
            let index: i64 = unsafe { *first.offset(position * step) }.into();
            let index = if index < 0 { index + choices } else { index };
            *offset = index.min(choices - 1).max(0) as isize;
        }
        if !gathered.is_dense() {
            for offset in offsets {
                *offset = gathered.offset(*offset as usize);
            }
        }
    }
}

/// Reads part of a result whose rows are single elements.
///
/// # Safety
/// As for [`read`].
unsafe fn read_flat<T: Element>(
    gather: &Gather,
    worker: &Worker<'_>,
    block: &Block,
    output: AnyMatrixPtr,
) {
    let (data, elements) = (&gather.data, block.columns.clone());
    let count = gather.indices.columns.len();
    let (offsets, mut output) = (
        worker.scratch(gather.offsets),
        output.start.cast::<T::Wide>(),
    );
    let decode = match gather.indices.dtype {
        DType::I32 => decode::<i32>,
        _ => decode::<i64>,
    };
    let mut decoded = 0..0;
    for outer in elements.start / count..elements.end.div_ceil(count) {
        let first = outer * count;
        let positions = elements.start.saturating_sub(first)..count.min(elements.end - first);
        let row = worker.element::<T>(data.place, data.offset + data.rows.offset(outer));
        // SAFETY: each position has an index, the offsets have room for a block, and the output
        // too.
        unsafe {
            if positions != decoded {
                decode(gather, worker, positions.clone(), offsets);
                decoded = positions;
            }
            for &offset in slice::from_raw_parts(offsets, decoded.len()) {
                *output = row.offset(offset).read_unaligned().widen();
                output = output.add(1);
            }
        }
    }
}

/// # Safety
/// The gathered axis must not be empty. `T` must be the data's type, the block must lie within the
/// result, and `output` must hold it.
unsafe fn read<T: Element>(
    gather: &Gather,
    worker: &Worker<'_>,
    block: &Block,
    output: AnyMatrixPtr,
) {
    let Gather {
        data,
        gathered,
        middle,
        indices,
        ..
    } = gather;
    let (count, choices, lines) = (indices.columns.len(), gathered.len(), middle.len());
    let (taken, mut line) = (block.rows.start / lines, block.rows.start % lines);
    let (mut outer, mut position, mut row) = (taken / count, taken % count, 0);
    // Lines that are adjacent on both sides are copied as one.
    let width = block.columns.len();
    let is_solid = data.columns.is_dense()
        && middle.stride() == Some(width as isize)
        && output.stride == width as isize;
    while row < block.rows.len() {
        let len = (lines - line).min(block.rows.len() - row);
        let (copies, lines_each) = if is_solid { (1, len) } else { (len, 1) };
        // SAFETY: the rows are within the block, and the index is clamped into the gathered axis.
        unsafe {
            let index = index_at(worker.base(indices.place), indices, position, choices);
            let chosen = gathered.offset(index.clamp(0, choices as i64 - 1) as usize);
            let start = data.offset + data.rows.offset(outer) + chosen;
            for run in data.columns.runs(block.columns.clone()) {
                for step in 0..copies {
                    let first = worker
                        .element::<T>(data.place, start + middle.offset(line + step) + run.offset);
                    let values = output.cast::<T::Wide>().at(row + step, run.skipped);
                    load_run(
                        first,
                        data.columns.inner_stride(),
                        slice::from_raw_parts_mut(values, lines_each * run.len),
                    );
                }
            }
        }
        (row, line, position) = (row + len, 0, position + 1);
        if position == count {
            (outer, position) = (outer + 1, 0);
        }
    }
}

impl Launch for Gather {
    fn chunks(&self) -> usize {
        self.grid.len()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let block = self.grid.block(chunk);
        let output = self.epilogue.output(worker, &block, self.buffer);
        // SAFETY: the block is this chunk's, and the buffer holds the largest.
        unsafe {
            match (self.gathered.len(), self.is_flat) {
                (0, _) => fill(Scalar::from_i64(self.data.dtype, 0), output, block.extent()),
                (_, true) => with_stored!(self.data.dtype, read_flat(self, worker, &block, output)),
                (_, false) => with_stored!(self.data.dtype, read(self, worker, &block, output)),
            }
            self.epilogue.complete(worker, &block, output);
        }
    }
}
