//! Depthwise and small-group convolution with the commonest windows, in runs of pixels along the
//! last axis.

use tachylite_ir::{self as ir, DType, Result};

use super::sliding::can_slide;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::view::{Access, Grouping, Place};
use crate::base::window::{Window, Windowed};
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::expr::Epilogue;
use crate::kernels::gemm::in_words;
use crate::kernels::indirection::IndirectionBuffer;
use crate::kernels::launch::{Grid, Launch, Layer};
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Indirection, Prefetch, RUN, RUN_WINDOWS, TileArgs, run_span};
use crate::weights::Format;

/// The most channels in a chunk, so that their weights stay in L1.
const MAX_CHANNELS: usize = 256;

/// What loading and storing a result adds to its taps, in multiply-adds.
const RESULT_COST: usize = 16;

struct DepthwiseLaunch {
    /// A window whose rows are runs, and whose taps are their inputs.
    input: Windowed,
    /// The filter's taps and stride along the last axis.
    filter: (usize, usize),
    reads_bytes: bool,
    weights: Place,
    /// The channels in a group.
    group: usize,
    /// The pixels in a line of the result, by its channels.
    line: Extent,
    /// Runs by channels.
    grid: Grid,
    indirection: IndirectionBuffer,
    epilogue: Epilogue,
    buffer: Slot<()>,
}

/// Whether there are runs for the last of these windows, and lines long enough for them.
pub fn suits(binder: &Binder<'_>, windows: &[ir::Window]) -> bool {
    windows.last().is_some_and(|last| {
        last.dilation == 1
            && RUN_WINDOWS.contains(&(last.size, last.stride))
            && binder.shape[windows.len()] > RUN / 2
    })
}

/// The input in words, if it is `u8` that the microkernel can read in place.
pub fn bytes_in_place(binder: &Binder<'_>) -> Result<Option<Access>> {
    let Some((input, layout)) = binder.fused.operands[0].expr.as_load() else {
        return Ok(None);
    };
    let bytes = binder.load(input, layout)?;
    let suits =
        bytes.dtype == DType::U8 && can_slide(&bytes, &Grouping::by_last_axis(bytes.axes.len()));
    Ok(in_words(&bytes, size_of::<u32>()).filter(|_| suits))
}

pub fn bind(
    binder: &mut Binder<'_>,
    mut input: Windowed,
    reads_bytes: bool,
    weights: Place,
    group: usize,
) -> Result<()> {
    binder.set_algorithm(Algorithm::Depthwise);
    let (last, rank) = (input.window.inner, binder.shape.len());
    let (filter, line) = (
        (last.taps, last.stride),
        Extent::new(last.outputs, binder.shape[rank - 1]),
    );
    let chunks = binder.chunks_for([
        input.window.rows(),
        line.columns,
        input.window.taps() * group + RESULT_COST,
    ]);
    input.window = input.window.tiled(1, RUN);
    assert_eq!(input.window.inner.taps, run_span(filter));

    let grid = Grid::new(
        Extent::new(input.window.rows(), line.columns),
        chunks,
        Extent::new(1, 2 * binder.microkernels.lanes()),
        Extent::new(IndirectionBuffer::max_rows(&input) / 4, MAX_CHANNELS),
    );
    let (most, by_pixel) = (grid.largest(), Grouping::by_last_axis(rank));
    let launch = DepthwiseLaunch {
        indirection: IndirectionBuffer::new(
            binder,
            &input,
            Extent::new(most.rows, line.columns),
            0.0,
        ),
        input,
        filter,
        reads_bytes,
        weights,
        group,
        line,
        grid,
        epilogue: match reads_bytes {
            true => Epilogue::new(binder, &by_pixel)?,
            false => Epilogue::with_post_ops(binder, &by_pixel)?,
        },
        buffer: binder.values(DType::F32, line.rows.min(most.rows * RUN) * most.columns),
    };
    binder.push(launch);
    Ok(())
}

impl Launch for DepthwiseLaunch {
    fn chunks(&self) -> usize {
        self.grid.len()
    }

    fn layer(&self) -> Option<&dyn Layer> {
        Some(self)
    }

    fn reads(&self, chunk: usize) -> Option<Block> {
        let Block { rows, columns } = self.grid.block(chunk);
        Some(Block::new(self.input.window.reads(rows), columns))
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        // SAFETY: the block is this chunk's.
        unsafe { self.run_block(worker, self.grid.block(chunk)) }
    }
}

impl Layer for DepthwiseLaunch {
    fn window(&self) -> &Window {
        &self.input.window
    }

    fn grid(&self) -> Grid {
        self.grid
    }

    unsafe fn run_block(&self, worker: &Worker<'_>, block: Block) {
        let (runs, columns) = (block.rows, block.columns);
        let weights = MatrixPtr::dense(
            worker.element(self.weights, columns.start as isize),
            Format::channelwise_stride(self.line.columns),
        );
        // SAFETY: the indirection buffer was sized for the most runs.
        let taps = unsafe { self.indirection.fill(worker, &self.input, 0, runs.clone()) };
        for (skipped, line, across) in self.input.window.runs(runs) {
            let pixels = across.start * RUN..self.line.rows.min(across.end * RUN);
            let block = Block::new(pixels, columns.clone()).shifted(line * self.line.rows, 0);
            let args = TileArgs {
                extent: block.extent(),
                taps: Indirection {
                    table: taps.table.from(0, skipped),
                    count: self.input.window.outer_taps(),
                    offset: columns.start,
                },
                depth: self.group,
                weights,
                prefetch: Prefetch::NONE,
                post_ops: self.epilogue.post_ops(worker, &block, self.buffer),
            };
            // SAFETY: the block is this chunk's, and the buffer holds its part of a line.
            unsafe {
                worker
                    .microkernels
                    .depthwise(self.filter, self.reads_bytes, &args);
                self.epilogue
                    .complete(worker, &block, args.post_ops.output.cast());
            }
        }
    }
}
