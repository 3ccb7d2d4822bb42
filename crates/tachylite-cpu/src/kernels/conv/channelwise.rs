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

/// The most results in a chunk, which stay in L2 until the epilogue has run.
const MAX_RESULTS: usize = 32 << 10;

/// Each multiply-add here needs a load of its own, and so costs as much as this many in a matmul.
const TAP_COST: usize = 3;

struct ChannelwiseLaunch {
    kind: Channelwise,
    input: Windowed,
    weights: Place,
    /// The rows of weights per tap.
    depth: usize,
    channels: usize,
    has_channels_last: bool,
    grid: Grid,
    indirection: IndirectionBuffer,
    epilogue: Epilogue,
    buffer: Slot<()>,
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
    let max_rows = (MAX_RESULTS / channels).min(IndirectionBuffer::max_rows(&input));
    let grain = Extent::new(CHANNELWISE_ROWS, 4 * binder.microkernels.lanes());
    let grid = Grid::new(
        extent,
        chunks,
        grain,
        Extent::new(max_rows, MAX_RESULTS / CHANNELWISE_ROWS),
    );
    let (padding, epilogue) = match kind {
        // Tiles start from the bias, which is right only for sums.
        Channelwise::Maximum => (
            Scalar::lowest(binder.fused.operands[0].dtype()).to_f64() as f32,
            Epilogue::after_floats(binder, grouping)?,
        ),
        _ => (0.0, Epilogue::with_post_ops(binder, grouping)?),
    };
    let launch = ChannelwiseLaunch {
        indirection: IndirectionBuffer::new(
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
        buffer: binder.values(DType::F32, grid.largest().len()),
    };
    binder.push(launch);
    Ok(())
}

impl Launch for ChannelwiseLaunch {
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

impl Layer for ChannelwiseLaunch {
    fn window(&self) -> &Window {
        &self.input.window
    }

    fn grid(&self) -> Grid {
        self.grid
    }

    unsafe fn run_block(&self, worker: &Worker<'_>, block: Block) {
        let padded = Format::channelwise_stride(self.channels);
        let post_ops = self.epilogue.post_ops(worker, &block, self.buffer);
        // SAFETY: the block is this chunk's, and the scratch memory was sized for the largest.
        unsafe {
            let taps = self
                .indirection
                .fill(worker, &self.input, 0, block.rows.clone());
            let args = TileArgs {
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
                prefetch: Prefetch::NONE,
                post_ops,
            };
            worker.microkernels.channelwise(self.kind, &args);
            self.epilogue
                .complete(worker, &block, post_ops.output.cast());
        }
    }
}
