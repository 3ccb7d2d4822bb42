//! Weighted gathers, which interpolate: each row of the result combines a few rows of the data.
//!
//! Vectors run along the axes after the gathered one. If there are none they run along those
//! before it, and each chunk transposes its strip of the data into a panel.

use half::{bf16, f16};
use tachylite_ir::{DType, Reduction, Result, ensure};

use super::binder::Binder;
use super::elementwise::ELEMENT_COST;
use super::expr::{BLOCK, Epilogue};
use super::launch::{Grid, Launch};
use super::worker::{Slot, Worker};
use crate::base::axis::Axis;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::{aligned_pieces, pieces};
use crate::base::view::{Access, Grouping, View};
use crate::elements::{self, Element, Number};
use crate::microkernels::WeightedTaps;
use crate::simd::MAX_LANES;

/// Reading an element by itself costs about as much as copying so many into whole vectors.
const SCATTERED_COST: usize = 4;

/// The elements in a panel if it is to stay in L1 or near it, and the most that it may have.
const SMALL_PANEL: usize = 8 << 10;
const LARGEST_PANEL: usize = 1 << 20;

struct GatherReduce {
    reduction: Reduction,
    /// A row is a table, and the columns are evenly spaced.
    data: View,
    /// Evenly spaced.
    gathered: Axis,
    /// Both have a row for each tap, and a column for each row that a table gives.
    indices: View,
    weights: View,
    /// The data as a matrix with the gathered axis for rows, and room for a strip of that.
    panel: Option<(View, Slot<f32>)>,
    grid: Grid,
    /// The rows of a chunk that are computed at a time, and room for them.
    group: usize,
    buffer: Slot<()>,
    epilogue: Epilogue,
}

pub fn bind(binder: &mut Binder<'_>, reduction: Reduction, axis: usize) -> Result<()> {
    let (shape, tap_shape) = (binder.operand_shape(0)?, binder.operand_shape(1)?);
    ensure!(
        shape[axis] > 0,
        InvalidInput,
        "there is nothing to interpolate"
    );
    let by_tap = Grouping::split(1, tap_shape.len());
    let mut per_tap = |position, dtype| {
        let is_row_major = |access: &Access| access.view(&by_tap).is_row_major();
        let access = binder.operand_as(position, dtype, is_row_major);
        access.map(|access| access.view(&by_tap))
    };
    let (indices, weights) = (per_tap(1, DType::I64)?, per_tap(2, DType::F32)?);

    // How to see a tensor that has the axes up to `end` in place of the gathered one.
    let is_last = shape[axis + 1..].iter().all(|&size| size == 1);
    let arrange = |end: usize, rank: usize| match is_last {
        true => Grouping {
            rows: (axis..rank).collect(),
            columns: (0..axis).collect(),
        },
        false => Grouping::split(end, rank),
    };
    let matrix = arrange(axis + 1, shape.len());
    let order = [&matrix.rows[..], &matrix.columns].concat();
    let mut by_table = matrix.clone();
    by_table.rows.retain(|&other| other != axis);
    let is_sparse = tap_shape.iter().product::<usize>() < shape[axis] / SCATTERED_COST;
    let columns = matrix
        .columns
        .iter()
        .map(|&axis| shape[axis])
        .product::<usize>();
    let has_panel =
        is_last && !is_sparse && columns > 1 && shape[axis] <= LARGEST_PANEL / MAX_LANES;
    let suits = |access: &Access| {
        let columns = access.view(&by_table).columns;
        let is_linear = access.axes[axis].stride().and(columns.stride()).is_some();
        has_panel || is_linear && (is_sparse || columns.is_dense())
    };
    let dtype = binder.fused.operands[0].dtype();
    let read_as = if is_sparse || has_panel {
        dtype
    } else {
        DType::F32
    };
    let access = binder.operand_in_order(0, read_as, &order, suits)?;
    let data = access.view(&by_table);

    let extent = Extent::new(data.rows.len() * indices.columns.len(), columns);
    let chunks = binder.chunks_for([extent.len(), tap_shape[0].max(4), ELEMENT_COST / 4]);
    let widest = match is_last {
        true => (SMALL_PANEL / shape[axis]).min(4 * MAX_LANES),
        false => BLOCK,
    };
    let grain = Extent::new(MAX_LANES, MAX_LANES);
    let grid = Grid::new(extent, chunks, grain, Extent::new(extent.rows, widest));
    let width = grid.largest().columns;
    let group = (4 * BLOCK / width).min(grid.largest().rows);
    let grouping = arrange(axis + tap_shape.len() - 1, binder.shape.len());
    let launch = GatherReduce {
        reduction,
        data,
        gathered: access.axes[axis].clone(),
        indices,
        weights,
        panel: has_panel.then(|| (access.view(&matrix), binder.scratch(shape[axis] * width))),
        grid,
        group,
        epilogue: Epilogue::new(binder, &grouping)?,
        buffer: binder.values(DType::F32, group * width),
    };
    binder.push(launch);
    Ok(())
}

/// As the microkernel, for a table of any float whose columns are `stride` apart.
///
/// # Safety
/// As for the microkernel.
unsafe fn by_element<T: Element<Wide = f32>>(
    (reduction, stride): (Reduction, isize),
    taps: WeightedTaps,
    table: MatrixPtr,
    output: MatrixPtr,
    extent: Extent,
) {
    let identity = reduction.identity(DType::F32).to_f64() as f32;
    for row in 0..extent.rows {
        // SAFETY: the row and its columns are within the extent, and each index is clamped.
        unsafe {
            let totals = std::slice::from_raw_parts_mut(output.at(row, 0), extent.columns);
            totals.fill(identity);
            for (chosen, weight) in (0..taps.count).map(|tap| taps.get(tap, row)) {
                let first = table.cast::<T>().at(chosen, 0);
                for (column, total) in (0..).zip(&mut *totals) {
                    let value = first.offset(column * stride).read_unaligned().widen();
                    let term = if weight == 0.0 { 0.0 } else { value * weight };
                    *total = total.combine(reduction, term);
                }
            }
        }
    }
}

impl GatherReduce {
    /// Computes a block whose rows all come from one table: a panel, if there is one.
    ///
    /// # Safety
    /// The block must lie within the result, and the output and any panel must hold it.
    unsafe fn compute(
        &self,
        worker: &Worker<'_>,
        block: &Block,
        panel: Option<MatrixPtr>,
        output: MatrixPtr,
    ) {
        let (data, points, extent) = (&self.data, self.indices.columns.len(), block.extent());
        let matrix = |view: &View, row: usize, column: usize, along: &Axis| MatrixPtr {
            start: view.address(worker.base(view.place), row, column),
            stride: along.inner_stride(),
        };
        let per_tap = |view: &View| matrix(view, 0, block.rows.start % points, &view.rows);
        let taps = WeightedTaps {
            count: self.indices.rows.len(),
            indices: per_tap(&self.indices).cast(),
            weights: per_tap(&self.weights).cast(),
            choices: self.gathered.len(),
        };
        let (outer, left) = (block.rows.start / points, block.columns.start);
        let table = panel.unwrap_or_else(|| matrix(data, outer, left, &self.gathered).cast());
        let scattered = (self.reduction, data.columns.inner_stride());
        // SAFETY: the table has the block's columns, and is not empty.
        unsafe {
            match data.dtype {
                dtype if panel.is_some() || (dtype == DType::F32 && data.columns.is_dense()) => {
                    (worker.microkernels).gather_reduce(self.reduction, taps, table, output, extent)
                }
                DType::F32 => by_element::<f32>(scattered, taps, table, output, extent),
                DType::F16 => by_element::<f16>(scattered, taps, table, output, extent),
                _ => by_element::<bf16>(scattered, taps, table, output, extent),
            }
        }
    }
}

impl Launch for GatherReduce {
    fn chunks(&self) -> usize {
        self.grid.len()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let Block { rows, columns } = self.grid.block(chunk);
        let panel = self.panel.as_ref().map(|(view, slot)| {
            let panel = MatrixPtr::dense(worker.scratch(*slot), columns.len());
            let strip = Block::new(0..self.gathered.len(), columns.clone());
            let base = worker.base(view.place);
            // SAFETY: the strip lies within the data, and the slot holds the widest.
            unsafe { elements::load(worker.microkernels, view, base, &strip, panel.cast()) };
            panel
        });
        for rows in pieces(rows, self.group) {
            let block = Block::new(rows.clone(), columns.clone());
            let values = self.epilogue.output(worker, &block, self.buffer);
            // SAFETY: the block is this chunk's, and the buffer holds a group of rows.
            unsafe {
                for part in aligned_pieces(rows, self.indices.columns.len()) {
                    let output = values.cast().from(part.start - block.rows.start, 0);
                    self.compute(worker, &Block::new(part, columns.clone()), panel, output);
                }
                self.epilogue.complete(worker, &block, values);
            }
        }
    }
}
