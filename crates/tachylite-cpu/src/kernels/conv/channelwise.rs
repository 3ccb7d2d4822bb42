//! Depthwise and small-group convolution, and pooling: vectors run along the channels.

use tachylite_ir::{DType, Result, Scalar};

use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::view::{Grouping, Place};
use crate::base::window::{Window, Windowed};
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::expr::Epilogue;
use crate::kernels::indirection::IndirectionBuffer;
use crate::kernels::launch::{Grid, Launch, Layer};
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{CHANNELWISE_ROWS, Channelwise, Indirection, Prefetch, TileArgs};
use crate::weights::Format;

/// The most results in a chunk, which stay in the second cache until the epilogue has run.
const MAX_RESULTS: usize = 32 << 10;

/// Each multiply-add here needs a load of its own, and so costs as much as this many in a matmul.
const TAP_COST: usize = 3;

struct Sliding {
    kind: Channelwise,
    input: Windowed,
    weights: Place,
    /// The rows of weights per tap.
    depth: usize,
    channels: usize,
    has_channels_last: bool,
    grid: Grid,
    table: IndirectionBuffer,
    epilogue: Epilogue,
    spare: Slot<()>,
}

/// The columns of the grouping are the channels.
pub fn bind(
    binder: &mut Binder<'_>,
    input: Windowed,
    grouping: &Grouping,
    kind: Channelwise,
    (weights, depth): (Place, usize),
) -> Result<()> {
    binder.set_algorithm(Algorithm::Channelwise);
    let channels: usize = grouping
        .columns
        .iter()
        .map(|&axis| binder.shape[axis])
        .product();
    let extent = Extent::new(input.window.rows(), channels);
    let chunks = binder.chunks_for([extent.len(), input.window.taps(), depth.max(1), TAP_COST]);
    let most_rows = (MAX_RESULTS / channels).min(IndirectionBuffer::most_rows(&input));
    let grain = Extent::new(CHANNELWISE_ROWS, 4 * binder.microkernels.lanes());
    let grid = Grid::new(
        extent,
        chunks,
        grain,
        Extent::new(most_rows, MAX_RESULTS / CHANNELWISE_ROWS),
    );
    let (padding, epilogue) = match kind {
        // Tiles start from the bias, which is right only for sums.
        Channelwise::Maximum => (
            Scalar::lowest(binder.fused.operands[0].dtype()).to_f64() as f32,
            Epilogue::after_floats(binder, grouping)?,
        ),
        _ => (0.0, Epilogue::with_head(binder, grouping)?),
    };
    let phase = Sliding {
        table: IndirectionBuffer::new(
            binder,
            &input,
            Extent::new(grid.largest().rows, channels),
            padding,
        ),
        kind,
        input,
        weights,
        depth,
        channels,
        has_channels_last: grouping.columns == [grouping.rows.len()],
        grid,
        epilogue,
        spare: binder.values(DType::F32, grid.largest().len()),
    };
    binder.push(phase);
    Ok(())
}

impl Launch for Sliding {
    fn chunks(&self) -> usize {
        self.grid.len()
    }

    fn layer(&self) -> Option<&dyn Layer> {
        self.has_channels_last.then_some(self)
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

impl Layer for Sliding {
    fn window(&self) -> &Window {
        &self.input.window
    }

    fn grid(&self) -> Grid {
        self.grid
    }

    unsafe fn run_block(&self, worker: &Worker<'_>, block: Block) {
        let padded = Format::channelwise_stride(self.channels);
        let finish = self.epilogue.finish(worker, &block, self.spare);
        // SAFETY: the block is this chunk's, and the scratch memory was sized for the largest.
        unsafe {
            let taps = self.table.fill(worker, &self.input, 0, block.rows.clone());
            let panel = TileArgs {
                extent: block.extent(),
                taps: Indirection {
                    offset: block.columns.start,
                    ..taps
                },
                depth: self.depth,
                weights: MatrixPtr::dense(
                    worker.element(self.weights, block.columns.start as isize),
                    padded,
                ),
                upcoming: Prefetch::NONE,
                finish,
            };
            worker.microkernels.channelwise(self.kind, &panel);
            self.epilogue.complete(worker, &block, finish.output.cast());
        }
    }
}
