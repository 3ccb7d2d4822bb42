//! Gather: each row of the result is a row of the data, chosen by an index.

use std::ops::Range;
use std::slice;

use tachylite_ir::{DType, Result, Scalar};

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::{BLOCK, BoundExpr, Epilogue, Interpreter};
use super::launch::{Grid, Launch};
use super::worker::{Slot, Worker};
use crate::base::axis::Axis;
use crate::base::matrix::{AnyMatrixPtr, Block, Extent, MatrixPtr};
use crate::base::partition::aligned_pieces;
use crate::base::view::{Grouping, View};
use crate::elements::{self, ComputeType, Element, fill, load_run, with_stored};
use crate::microkernels::clamped;

struct Gather {
    /// Rows are the axes before the gathered one, and columns the last few after it.
    data: View,
    gathered: Axis,
    /// The axes between those two.
    middle: Axis,
    /// One row of so many `i64`, and room for a block's.
    indices: Interpreter,
    count: usize,
    index_buffer: Slot<()>,
    /// If each index takes a single element, the data as a matrix with the gathered axis for columns.
    /// The result then has a column for each index.
    by_element: Option<View>,
    loops: Loops,
    grid: Grid,
    epilogue: Epilogue,
    buffer: Slot<()>,
}

/// The inner loops for the data's type. Both read elements, and write them in their compute type.
struct Loops {
    /// Reads those that some indices choose, from each of so many rows.
    chosen: unsafe fn((AnyMatrixPtr, usize), &Axis, &[i64], AnyMatrixPtr),
    /// Reads so many evenly spaced ones.
    run: unsafe fn(*const u8, isize, usize, *mut ()),
}

pub fn bind(binder: &mut Binder<'_>, axis: usize) -> Result<()> {
    let (data, index_shape) = (binder.operand(0, |_| true)?, binder.operand_shape(1)?);
    let (rank, elements) = (binder.shape.len(), binder.shape.iter().product::<usize>());
    let after = axis + index_shape.len();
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
    let (count, columns) = (index_shape.iter().product(), data_view.columns.len());
    let (first_column, columns) = if is_flat {
        (axis, count)
    } else {
        (split, columns)
    };
    let extent = Extent::new(elements / columns, columns);
    let most = Extent::new((4 * BLOCK).div_ceil(extent.columns), 4 * BLOCK);
    let chunks = binder.chunks_for([elements, ELEMENT_COST]);
    let grid = Grid::new(extent, chunks, Extent::new(1, 64), most);
    let indices = binder.operand_expr(1, DType::I64)?;
    let indices = BoundExpr::new(binder, &indices)?;
    let launch = Gather {
        gathered: data.axes[axis].clone(),
        middle: data.join(axis + 1..first_data_column),
        data: data_view,
        indices: Interpreter::prologue(binder, &indices, &Grouping::split(0, index_shape.len())),
        count,
        index_buffer: binder.values(DType::I64, grid.largest().len().min(count)),
        by_element: is_flat.then(|| data.view(&Grouping::split(axis, data.axes.len()))),
        loops: with_stored!(data.dtype, loops()),
        grid,
        epilogue: Epilogue::new(binder, &Grouping::split(first_column, rank))?,
        buffer: binder.values(data.dtype, grid.largest().len()),
    };
    binder.push(launch);
    Ok(())
}

fn loops<T: Element>() -> Loops {
    /// # Safety
    /// The axis must start at each row and not be empty, and each index must have room for a value.
    unsafe fn chosen<T: Element>(
        (tables, rows): (AnyMatrixPtr, usize),
        axis: &Axis,
        indices: &[i64],
        values: AnyMatrixPtr,
    ) {
        let (size, is_dense) = (axis.len(), axis.is_dense());
        for row in 0..rows {
            let (table, values) = (tables.cast::<T>().at(row, 0), values.cast().at(row, 0));
            // SAFETY: each index is clamped into the axis.
            unsafe {
                let pairs = slice::from_raw_parts_mut(values, indices.len())
                    .iter_mut()
                    .zip(indices);
                let read = |offset| table.offset(offset).read_unaligned().widen();
                match is_dense {
                    true => pairs.for_each(|(to, &at)| *to = read(clamped(at, size) as isize)),
                    false => pairs.for_each(|(to, &at)| *to = read(axis.offset(clamped(at, size)))),
                }
            }
        }
    }

    /// Elements as wide as their compute type are already in it, unless they are truth values.
    ///
    /// # Safety
    /// There must be so many elements, and room for as many values.
    unsafe fn run<T: Element>(first: *const u8, stride: isize, len: usize, values: *mut ()) {
        // SAFETY: the contract is the same.
        unsafe {
            if stride == 1 && size_of::<T>() == size_of::<T::Wide>() && size_of::<T>() > 1 {
                return first.copy_to_nonoverlapping(values.cast(), len * size_of::<T>());
            }
            let values = slice::from_raw_parts_mut(values.cast(), len);
            load_run(first.cast::<T>(), stride, values);
        }
    }

    Loops {
        chosen: chosen::<T>,
        run: run::<T>,
    }
}

/// The positions around the middle whose indices count up by ones within an axis, as those of a
/// padding do, if they are enough to be worth copying as one run.
fn consecutive(indices: &[i64], size: usize) -> Range<usize> {
    const SHORTEST: usize = 16;
    let middle = indices.len() / 2;
    let continues = |&at: &usize| {
        let shift = |at: usize| indices[at].wrapping_sub(at as i64);
        (0..size as i64).contains(&indices[at]) && shift(at) == shift(middle)
    };
    let before = (0..middle).rev().take_while(continues).count();
    let after = (middle..indices.len()).take_while(continues).count();
    match before + after >= SHORTEST {
        true => middle - before..middle + after,
        false => 0..0,
    }
}

impl Gather {
    /// # Safety
    /// The positions must be no more than a block has, and the last indices no longer in use.
    unsafe fn indices<'a>(&self, worker: &Worker<'a>, positions: Range<usize>) -> &'a [i64] {
        let block = Block::new(0..1, positions);
        // SAFETY: the buffer holds a block's indices.
        unsafe {
            let row = self.indices.evaluate(worker, &block, self.index_buffer);
            slice::from_raw_parts(row.start.cast(), block.columns.len())
        }
    }

    /// # Safety
    /// The block must be one of the grid's, `output` must hold it, and the axis not be empty.
    unsafe fn read_elements(
        &self,
        worker: &Worker<'_>,
        data: &View,
        block: &Block,
        output: AnyMatrixPtr,
    ) {
        let (base, size) = (worker.base(data.place), ComputeType::of(data.dtype).size());
        // SAFETY: the three parts cover the block's indices, and the middle one lies within the axis.
        unsafe {
            let indices = self.indices(worker, block.columns.clone());
            let middle = consecutive(indices, self.gathered.len());
            if !middle.is_empty() {
                let first = indices[middle.start] as usize;
                let source = Block::new(block.rows.clone(), first..first + middle.len());
                let output = output.skip(0, middle.start, size);
                elements::load(worker.microkernels, data, base, &source, output);
            }
            for run in data.rows.runs(block.rows.clone()) {
                let tables = MatrixPtr {
                    start: data.address(base, block.rows.start + run.skipped, 0),
                    stride: data.rows.inner_stride(),
                };
                for part in [0..middle.start, middle.end..indices.len()] {
                    let output = output.skip(run.skipped, part.start, size);
                    (self.loops.chosen)((tables, run.len), &self.gathered, &indices[part], output);
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::read_elements`].
    unsafe fn read_rows(&self, worker: &Worker<'_>, block: &Block, output: AnyMatrixPtr) {
        let Self {
            data,
            gathered,
            middle,
            ..
        } = self;
        let base = worker.base(data.place);
        let (stored, size) = (
            data.dtype.bytes_for(1) as isize,
            ComputeType::of(data.dtype).size(),
        );
        let (choices, lines, width) = (gathered.len(), middle.len(), block.columns.len());
        // Lines that are adjacent on both sides are copied as one.
        let is_solid = data.columns.is_dense()
            && middle.stride() == Some(width as isize)
            && output.stride == width as isize;
        let taken = block.rows.start / lines..block.rows.end.div_ceil(lines);
        for run in data.columns.runs(block.columns.clone()) {
            let (mut line, mut row) = (block.rows.start % lines, 0);
            for taken in aligned_pieces(taken.clone(), self.count) {
                let (outer, first) = (taken.start / self.count, taken.start % self.count);
                let table = data.offset + data.rows.offset(outer) + run.offset;
                // SAFETY: each index takes one or more of the block's rows.
                for &index in unsafe { self.indices(worker, first..first + taken.len()) } {
                    let start = table + gathered.offset(clamped(index, choices));
                    let len = (lines - line).min(block.rows.len() - row);
                    let (copies, lines_each) = if is_solid { (1, len) } else { (len, 1) };
                    for step in 0..copies {
                        // SAFETY: the lines are within the block, and the index is clamped.
                        unsafe {
                            (self.loops.run)(
                                base.offset((start + middle.offset(line + step)) * stored),
                                data.columns.inner_stride(),
                                lines_each * run.len,
                                output.skip(row + step, run.skipped, size).start,
                            );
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
        let block = self.grid.block(chunk);
        let output = self.epilogue.output(worker, &block, self.buffer);
        // SAFETY: the block is this chunk's, and the buffers hold the largest.
        unsafe {
            match &self.by_element {
                _ if self.gathered.len() == 0 => {
                    // The indices may have a check, which none of them passes.
                    self.indices(worker, 0..1);
                    fill(Scalar::from_i64(self.data.dtype, 0), output, block.extent());
                }
                Some(data) => self.read_elements(worker, data, &block, output),
                None => self.read_rows(worker, &block, output),
            }
            self.epilogue.complete(worker, &block, output);
        }
    }
}
