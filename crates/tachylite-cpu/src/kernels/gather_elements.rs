//! Gathers of single elements: each row of the result is chosen from one row of the data, by
//! indices that all rows share or that each has for itself.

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
use crate::base::view::{Grouping, View};
use crate::elements::{self, ComputeType, Element, fill, with_stored};
use crate::microkernels::clamped;

struct GatherElements {
    data: View,
    /// A matrix of `i64` like the result, or else one row of it.
    indices: Interpreter,
    are_shared: bool,
    index_buffer: Slot<()>,
    grid: Grid,
    epilogue: Epilogue,
    buffer: Slot<()>,
}

/// The axes before `axis` are the rows, and the data has only axes of size 1 after it.
pub fn bind(binder: &mut Binder<'_>, axis: usize, are_shared: bool) -> Result<()> {
    let data = binder.operand(0, |_| true)?;
    let data = data.view(&Grouping::split(axis, data.axes.len()));
    let extent = Extent::new(data.rows.len(), binder.shape[axis..].iter().product());
    let most = Extent::new((4 * BLOCK).div_ceil(extent.columns), 4 * BLOCK);
    let chunks = binder.chunks_for([extent.len(), ELEMENT_COST]);
    let grid = Grid::new(extent, chunks, Extent::new(1, 64), most);
    let indices = binder.operand_expr(1, DType::I64)?;
    let indices = BoundExpr::new(binder, &indices)?;
    let index_rank = binder.fused.operands[1].shape.len();
    let grouping = Grouping::split(if are_shared { 0 } else { axis }, index_rank);
    let launch = GatherElements {
        indices: Interpreter::prologue(binder, &indices, &grouping),
        are_shared,
        index_buffer: binder.values(DType::I64, grid.largest().len()),
        grid,
        epilogue: Epilogue::new(binder, &Grouping::split(axis, binder.shape.len()))?,
        buffer: binder.values(data.dtype, grid.largest().len()),
        data,
    };
    binder.push(launch);
    Ok(())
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

/// Reads the elements that some indices choose along the axis of each table. `are_offsets` says
/// that none of them needs clamping, and that the axis is dense.
///
/// # Safety
/// The indices and the values must hold the extent, and the tables its rows. The axis must not be
/// empty.
#[inline(never)]
unsafe fn read<T: Element>(
    (tables, axis): (AnyMatrixPtr, &Axis),
    (indices, are_offsets): (MatrixPtr<i64>, bool),
    values: AnyMatrixPtr,
    extent: Extent,
) {
    let size = axis.len();
    for row in 0..extent.rows {
        let table = tables.cast::<T>().at(row, 0);
        // SAFETY: the row is within the extent, and each index within the axis or clamped into it.
        unsafe {
            let values = slice::from_raw_parts_mut(values.cast().at(row, 0), extent.columns);
            let indices = slice::from_raw_parts(indices.at(row, 0), extent.columns);
            let pairs = values.iter_mut().zip(indices);
            let read = |offset| table.offset(offset).read_unaligned().widen();
            match are_offsets {
                true => pairs.for_each(|(to, &at)| *to = read(at as isize)),
                false => pairs.for_each(|(to, &at)| *to = read(axis.offset(clamped(at, size)))),
            }
        }
    }
}

impl GatherElements {
    /// # Safety
    /// The block must be one of the grid's, and the output must hold it. So must the indices, which
    /// may repeat one row. The data's rows must not be empty.
    unsafe fn compute(
        &self,
        worker: &Worker<'_>,
        block: &Block,
        indices: MatrixPtr<i64>,
        output: AnyMatrixPtr,
    ) {
        let (data, choices, width) = (&self.data, self.data.columns.len(), block.columns.len());
        let (base, size) = (worker.base(data.place), ComputeType::of(data.dtype).size());
        let distinct = Extent::new(
            if indices.stride == 0 {
                1
            } else {
                block.rows.len()
            },
            width,
        );
        let distinct = distinct.flattened([indices.stride]);
        // SAFETY: the row is among those of the indices.
        let row = |row| unsafe { slice::from_raw_parts(indices.at(row, 0), distinct.columns) };
        let is_stray = move |index: i64| index as u64 >= choices as u64;
        let autovectorizer = worker.microkernels.autovectorizer();
        let are_offsets = data.columns.is_dense()
            && !(0..distinct.rows).any(|at| autovectorizer.any(row(at), is_stray));
        let middle = match indices.stride {
            0 => consecutive(row(0), choices),
            _ => 0..0,
        };
        // SAFETY: the three parts cover the block, and the middle one lies within the data.
        unsafe {
            if !middle.is_empty() {
                let first = row(0)[middle.start] as usize;
                let source = Block::new(block.rows.clone(), first..first + middle.len());
                let output = output.skip(0, middle.start, size);
                elements::load(worker.microkernels, data, base, &source, output);
            }
            for run in data.rows.runs(block.rows.clone()) {
                let tables = MatrixPtr {
                    start: data.address(base, block.rows.start + run.skipped, 0),
                    stride: data.rows.inner_stride(),
                };
                for part in [0..middle.start, middle.end..width]
                    .into_iter()
                    .filter(|part| !part.is_empty())
                {
                    let indices = (indices.from(run.skipped, part.start), are_offsets);
                    let (output, extent) = (
                        output.skip(run.skipped, part.start, size),
                        Extent::new(run.len, part.len()),
                    );
                    with_stored!(
                        data.dtype,
                        read((tables, &data.columns), indices, output, extent)
                    );
                }
            }
        }
    }
}

impl Launch for GatherElements {
    fn chunks(&self) -> usize {
        self.grid.len()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let block = self.grid.block(chunk);
        let output = self.epilogue.output(worker, &block, self.buffer);
        let rows = if self.are_shared {
            0..1
        } else {
            block.rows.clone()
        };
        // SAFETY: the block is this chunk's, and the buffers hold the largest.
        unsafe {
            // Even for an empty axis the indices are evaluated, since they may have a check.
            let positions = Block::new(rows, block.columns.clone());
            let mut indices = self.indices.evaluate(worker, &positions, self.index_buffer);
            if self.are_shared {
                indices.stride = 0;
            }
            match self.data.columns.len() {
                0 => fill(Scalar::from_i64(self.data.dtype, 0), output, block.extent()),
                _ => self.compute(worker, &block, indices.cast(), output),
            }
            self.epilogue.complete(worker, &block, output);
        }
    }
}
