//! Gather: each row of the result is a row of the data, chosen by an index.

use std::slice;

use tachylite_ir::{DType, Result, Scalar};

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::{BLOCK, BoundExpr, Epilogue, Interpreter};
use super::gather_elements;
use super::launch::{Grid, Launch};
use super::worker::{Slot, Worker};
use crate::base::axis::Axis;
use crate::base::matrix::{AnyMatrixPtr, Block, Extent};
use crate::base::partition::{aligned_pieces, pieces};
use crate::base::view::{Grouping, View};
use crate::elements::{self, ComputeType, Element, fill, with_stored};
use crate::microkernels::clamped;

struct Gather {
    /// Rows are the axes before the gathered one, and columns the last few after it.
    data: View,
    gathered: Axis,
    /// The axes between those two.
    middle: Axis,
    /// One row of so many `i64`, and room for a chunk's.
    indices: Interpreter,
    count: usize,
    index_buffer: Slot<()>,
    grid: Grid,
    /// The rows of a chunk that go through the epilogue at a time, and room for them.
    group: usize,
    buffer: Slot<()>,
    epilogue: Epilogue,
}

pub fn bind(binder: &mut Binder<'_>, axis: usize) -> Result<()> {
    let (rank, index_shape) = (binder.shape.len(), binder.operand_shape(1)?);
    let after = axis + index_shape.len();
    let Some(longest) = (after..rank).rfind(|&axis| binder.shape[axis] > 1) else {
        return gather_elements::bind(binder, axis, true);
    };
    let data = binder.operand(0, |_| true)?;
    // Columns take as many axes as the epilogue can treat as one.
    let bound = BoundExpr::epilogue(binder)?;
    let merges = |&first: &usize| {
        bound
            .accesses()
            .all(|access| access.join(first..rank).stride().is_some())
    };
    let split = (after..longest).find(merges).unwrap_or(longest);
    let first_data_column = axis + 1 + split - after;
    let data_view = data.view(&Grouping {
        rows: (0..axis).collect(),
        columns: (first_data_column..data.axes.len()).collect(),
    });
    let extent = Extent::new(
        binder.shape[..split].iter().product(),
        data_view.columns.len(),
    );
    let chunks = binder.chunks_for([extent.len(), ELEMENT_COST]);
    let grid = Grid::new(
        extent,
        chunks,
        Extent::new(1, 64),
        Extent::new(BLOCK, 4 * BLOCK),
    );
    let (largest, count) = (grid.largest(), index_shape.iter().product());
    let group = (4 * BLOCK).div_ceil(largest.columns).min(largest.rows);
    let indices = binder.operand_expr(1, DType::I64)?;
    let indices = BoundExpr::new(binder, &indices)?;
    let most_indices = if data_view.rows.len() == 1 {
        largest.rows
    } else {
        count
    };
    let launch = Gather {
        gathered: data.axes[axis].clone(),
        middle: data.join(axis + 1..first_data_column),
        data: data_view,
        indices: Interpreter::prologue(binder, &indices, &Grouping::split(0, index_shape.len())),
        count,
        index_buffer: binder.values(DType::I64, most_indices.min(count)),
        grid,
        group,
        buffer: binder.values(data.dtype, group * largest.columns),
        epilogue: Epilogue::new(binder, &Grouping::split(split, rank))?,
    };
    binder.push(launch);
    Ok(())
}

/// # Safety
/// There must be so many evenly spaced elements, and room for as many values.
#[inline(never)]
unsafe fn load_run<T: Element>(first: *const u8, stride: isize, values: *mut (), len: usize) {
    // SAFETY: the contract is the same.
    unsafe {
        elements::load_run(
            first.cast::<T>(),
            stride,
            slice::from_raw_parts_mut(values.cast(), len),
        )
    }
}

impl Gather {
    /// Reads a block, given the indices from position `first` on.
    ///
    /// # Safety
    /// The block must lie within the result, `output` must hold it, and the indices must include
    /// its own. The gathered axis must not be empty.
    unsafe fn read(
        &self,
        worker: &Worker<'_>,
        block: &Block,
        (first, indices): (usize, &[i64]),
        output: AnyMatrixPtr,
    ) {
        let Self {
            data,
            gathered,
            middle,
            ..
        } = self;
        let (base, step) = (worker.base(data.place), data.columns.inner_stride());
        let (stored, size) = (
            data.dtype.bytes_for(1) as isize,
            ComputeType::of(data.dtype).size(),
        );
        let (choices, lines, width) = (gathered.len(), middle.len(), block.columns.len());
        let is_plain = step == 1 && ComputeType::is_native(data.dtype);
        // Lines that are adjacent on both sides are copied as one, and so are adjacent rows.
        let is_packed = data.columns.is_dense() && output.stride == width as isize;
        let is_solid = is_packed && (lines == 1 || middle.stride() == Some(width as isize));
        let joins = is_solid && gathered.stride() == Some((lines * width) as isize);
        let are_adjacent = |&one: &i64, &next: &i64| {
            joins && next == one.wrapping_add(1) && (1..choices as i64).contains(&next)
        };
        let taken = block.rows.start / lines..block.rows.end.div_ceil(lines);
        for run in data.columns.runs(block.columns.clone()) {
            let (mut line, mut row) = (block.rows.start % lines, 0);
            for taken in aligned_pieces(taken.clone(), self.count) {
                let table = data.offset + data.rows.offset(taken.start / self.count) + run.offset;
                let indices = &indices[taken.start % self.count - first..][..taken.len()];
                for adjacent in indices.chunk_by(are_adjacent) {
                    let start = table + gathered.offset(clamped(adjacent[0], choices));
                    let len = (adjacent.len() * lines - line).min(block.rows.len() - row);
                    let (copies, each) = if is_solid {
                        (1, len * run.len)
                    } else {
                        (len, run.len)
                    };
                    for copy in 0..copies {
                        let from =
                            base.wrapping_offset((start + middle.offset(line + copy)) * stored);
                        let to = output.skip(row + copy, run.skipped, size).start;
                        // SAFETY: the lines are within the block, and the indices within the axis.
                        unsafe {
                            match is_plain {
                                true => from.copy_to_nonoverlapping(to.cast(), each * size),
                                false => with_stored!(data.dtype, load_run(from, step, to, each)),
                            }
                        }
                    }
                    (row, line) = (row + len, 0);
                }
            }
        }
    }
}

impl Launch for Gather {
    fn chunks(&self) -> usize {
        self.grid.len()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (Block { rows, columns }, lines) = (self.grid.block(chunk), self.middle.len());
        let taken = rows.start / lines..rows.end.div_ceil(lines);
        let positions = match taken.start % self.count {
            first if first + taken.len() <= self.count => first..first + taken.len(),
            _ => 0..self.count,
        };
        // SAFETY: the rows are this chunk's, and the buffers hold its indices and a group of them.
        unsafe {
            // Even for an empty axis the indices are evaluated, since they may have a check.
            let row = Block::new(0..1, positions.clone());
            let row = self.indices.evaluate(worker, &row, self.index_buffer);
            let indices = slice::from_raw_parts(row.start.cast(), positions.len());
            for rows in pieces(rows, self.group) {
                let block = Block::new(rows, columns.clone());
                let output = self.epilogue.output(worker, &block, self.buffer);
                match self.gathered.len() {
                    0 => fill(Scalar::from_i64(self.data.dtype, 0), output, block.extent()),
                    _ => self.read(worker, &block, (positions.start, indices), output),
                }
                self.epilogue.complete(worker, &block, output);
            }
        }
    }
}
