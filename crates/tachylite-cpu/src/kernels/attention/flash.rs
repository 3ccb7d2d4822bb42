//! Flash attention in `f32`: a chunk is a few vectors of queries, which take the keys a tile at a
//! time with an online softmax. All that it writes stays in L1.

use tachylite_ir::{DType, Result};

use super::MASK;
use super::bias::Bias;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::{Access, Grouping, View};
use crate::elements;
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::expr::Epilogue;
use crate::kernels::launch::Launch;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{KeyBias, KeyTile, Softmax, Strided};

/// The most keys in a tile, whose scores then take 24 KiB.
const MAX_KEYS: usize = 96;

/// The microkernel's rows, of which a tile has a whole number.
const KEY_GRAIN: usize = 6;

struct FlashAttention {
    options: Softmax,
    /// Features by queries, each head below the last.
    query: View,
    /// Keys by features, likewise.
    key: View,
    value: View,
    /// With room for a tile of it, transposed.
    mask: Option<(Bias, Slot<f32>)>,
    heads: usize,
    /// Queries by keys, for one head.
    size: Extent,
    query_blocks: Split,
    key_tiles: Split,
    epilogue: Epilogue,
    queries: Slot<f32>,
    scores: Slot<f32>,
    partials: Slot<f32>,
    buffer: Slot<()>,
}

/// Whether keys and values can be read in place, and there is anything to read.
pub fn suits([_, key, value]: &[Access; 3]) -> bool {
    [key, value].iter().all(|operand| {
        let mut matrix = operand.axes.iter().rev().take(2);
        operand.dtype == DType::F32 && matrix.all(|axis| axis.len() > 0 && axis.stride().is_some())
    })
}

pub fn bind(binder: &mut Binder<'_>, options: Softmax, operands: &[Access; 3]) -> Result<()> {
    binder.set_algorithm(Algorithm::FlashAttention);
    let (rank, lanes) = (binder.shape.len(), binder.microkernels.lanes());
    let by_rows = Grouping::by_last_axis(rank);
    let [query, key, value] = operands;
    let heads: usize = binder.shape[..rank - 2].iter().product();
    let size = Extent::new(binder.shape[rank - 2], key.axes[rank - 2].len());
    let (depth, features) = (key.axes[rank - 1].len(), binder.shape[rank - 1]);

    let chunks = binder.chunks_for([heads, size.rows.max(lanes), size.columns, depth + features]);
    let query_blocks = Split::at_most(size.rows, lanes, binder.microkernels.tile_width())
        .at_least(chunks.min(binder.threads).div_ceil(heads));
    let key_tiles = Split::at_most(size.columns, KEY_GRAIN, MAX_KEYS);
    let width = query_blocks.longest().next_multiple_of(lanes);
    let tile = key_tiles.longest() * width;
    let launch = FlashAttention {
        options,
        query: query.view(&Grouping::transposed_matrices(rank)),
        key: key.view(&by_rows),
        value: value.view(&by_rows),
        mask: Bias::new(binder, Some(MASK), tile)?.map(|mask| (mask, binder.scratch(tile))),
        heads,
        size,
        query_blocks,
        key_tiles,
        epilogue: Epilogue::new(binder, &by_rows)?,
        queries: binder.scratch(depth * width),
        scores: binder.scratch(tile),
        partials: binder.scratch((features + 2) * width),
        buffer: binder.values(DType::F32, query_blocks.longest() * features),
    };
    binder.push(launch);
    Ok(())
}

impl FlashAttention {
    /// The mask of some queries and keys, in rows of `width` lanes if the queries differ.
    ///
    /// # Safety
    /// The block must be a chunk's queries by a tile of keys.
    unsafe fn bias(&self, worker: &Worker<'_>, block: &Block, width: usize) -> KeyBias {
        let Some((mask, slot)) = &self.mask else {
            return KeyBias::None;
        };
        // SAFETY: both buffers hold a tile.
        unsafe {
            let rows = mask.evaluate(worker, block);
            if rows.stride == 0 {
                return KeyBias::Shared(rows.start);
            }
            let lanes = zeroed(
                worker.scratch(*slot),
                block.columns.len(),
                block.rows.len(),
                width,
            );
            worker.microkernels.transpose(rows, lanes, block.extent());
            KeyBias::PerQuery(lanes.start)
        }
    }
}

/// Rows of `width` lanes, with zeros in those beyond `used`: a stray subnormal number would be slow.
///
/// # Safety
/// There must be room for the rows.
unsafe fn zeroed(start: *mut f32, rows: usize, used: usize, width: usize) -> MatrixPtr {
    if used < width {
        // SAFETY: the caller has made room.
        unsafe { start.write_bytes(0, rows * width) };
    }
    MatrixPtr::dense(start, width)
}

impl Launch for FlashAttention {
    fn chunks(&self) -> usize {
        self.heads * self.query_blocks.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (microkernels, blocks) = (worker.microkernels, self.query_blocks);
        let (head, queries) = (chunk / blocks.parts(), blocks.part(chunk % blocks.parts()));
        let (depth, features) = (self.key.columns.len(), self.value.columns.len());
        let vectors = queries.len().div_ceil(microkernels.lanes());
        let width = vectors * microkernels.lanes();
        let result = Block::new(queries.clone(), 0..features).shifted(head * self.size.rows, 0);
        let partials = MatrixPtr::dense(worker.scratch(self.partials), width);
        // SAFETY: the queries are this chunk's, and the scratch memory was sized for the most.
        unsafe {
            let lanes = zeroed(worker.scratch(self.queries), depth, queries.len(), width);
            let block = Block::new(0..depth, queries).shifted(head * depth, 0);
            elements::load(
                microkernels,
                &self.query,
                worker.base(self.query.place),
                &block,
                lanes.cast(),
            );
            for keys in (0..self.key_tiles.parts()).map(|index| self.key_tiles.part(index)) {
                let first = head * self.size.columns + keys.start;
                let by_key = |view: &View| Strided {
                    start: view.address(worker.base(view.place), first, 0).cast(),
                    row_stride: view.rows.inner_stride(),
                    column_stride: view.columns.inner_stride(),
                };
                microkernels.attend_to_tile(&KeyTile {
                    vectors,
                    scale: self.options.scale,
                    queries: lanes.start,
                    keys: (by_key(&self.key), Extent::new(keys.len(), depth)),
                    values: (by_key(&self.value).transposed(), features),
                    bias: self.bias(
                        worker,
                        &Block::new(result.rows.clone(), keys.clone()),
                        width,
                    ),
                    scores: worker.scratch(self.scores),
                    partials: partials.start,
                    is_first: keys.start == 0,
                    is_last: keys.end == self.size.columns,
                    zero_nan_rows: self.options.zero_nan_rows,
                });
            }
            let output = self.epilogue.output(worker, &result, self.buffer);
            microkernels.transpose(
                partials,
                output.cast(),
                Extent::new(features, result.rows.len()),
            );
            self.epilogue.complete(worker, &result, output);
        }
    }
}
