//! Paged attention, with an online softmax as in FlashAttention, and split-KV.
//!
//! A chunk is some queries of all the heads that share a KV head, as the rows of one GEMM, so those
//! heads read their keys once. It takes the keys that its queries can see a tile at a time. Which
//! keys those are is known only in a run, so where the chunks are too few for the threads, each is
//! cut into a fixed number of segments that share out whatever there is.

use std::ops::Range;

use tachylite_ir::{PagedAttention, Result};

use super::bias::Bias;
use super::merge::Partials;
use super::query_words;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::{Split, aligned_pieces};
use crate::base::view::{Grouping, View};
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::gemm::{Driver, Rhs};
use crate::kernels::indirection::rows_at;
use crate::kernels::launch::Launch;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Indirection, OnlineSoftmax, PostOps};
use crate::simd::MAX_LANES;

/// The keys in a tile. Longer tiles rescale the sums less often.
const TILE: usize = 256;

/// The most rows in a chunk, but for one query of many heads. A tile of their scores stays in L2.
const MAX_ROWS: usize = 192;

/// Fewer keys than this are not worth a segment.
const MIN_SEGMENT: usize = 64;

/// Packing a key or a value takes about as long as using it for this many rows.
const PACKING_ROWS: usize = 12;

/// Farther than any two positions are apart.
const UNBOUNDED: isize = isize::MAX / 4;

struct Paged {
    scale: f32,
    softcap: Option<f32>,
    /// The positions that a query sees, relative to its own.
    visible: Range<isize>,
    block_size: usize,
    /// Queries by their words, or slots by their features, each head below the last.
    query: View,
    keys: View,
    values: View,
    /// Features by slots, likewise.
    transposed_keys: View,
    slots: usize,
    /// A row for each sequence.
    block_table: View,
    lengths: View,
    bias: Option<Bias>,
    kv_heads: usize,
    /// The heads that share each of those.
    group: usize,
    /// The queries of one head, and their blocks.
    height: usize,
    queries: Split,
    partials: Partials,
    /// For the scores, and for the weighted values.
    drivers: [Driver; 2],
    /// The indirection buffers of those two.
    taps: [Slot<*const f32>; 2],
    scores: Slot<f32>,
    /// A chunk's partials so far, in rows of whole vectors.
    sums: Slot<f32>,
}

/// The part of the work that a chunk's number stands for.
struct Chunk {
    sequence: usize,
    kv_head: usize,
    queries: Range<usize>,
    segment: usize,
}

pub fn bind(binder: &mut Binder<'_>, attention: &PagedAttention) -> Result<()> {
    let positions = attention.inputs(0..binder.fused.operands.len())?;
    let (config, query) = query_words(binder)?;
    let mut anywhere = |position| binder.operand(position, |_| true);
    let (keys, values) = (anywhere(positions.keys)?, anywhere(positions.values)?);
    let block_table = anywhere(positions.block_table)?.view(&Grouping::split(1, 2));
    let lengths = anywhere(positions.lengths)?.view(&Grouping::split(1, 1));
    let [batch, heads, height, features] = [0, 1, 2, 3].map(|axis| binder.shape[axis]);
    let [kv_heads, depth] = [1, 2].map(|axis| keys.axes[axis].len());
    let group = heads / kv_heads;

    binder.set_algorithm(Algorithm::Gemm(config.spec, None));
    let queries = Split::at_most(height, 1, MAX_ROWS / group);
    let (blocks, rows) = (
        batch * kv_heads * queries.parts(),
        group * queries.longest(),
    );
    let capacity = (block_table.columns.len()).saturating_mul(attention.block_size);
    let most_keys = (attention.window.filter(|_| attention.causal)).map_or(capacity, |window| {
        capacity.min(window.saturating_add(height))
    });
    let chunks = binder.chunks_for([blocks, rows + PACKING_ROWS, most_keys, depth + features]);
    // Two chunks for each thread even out sequences of different lengths. More take longer to merge.
    let wanted = chunks.min(2 * binder.threads - 1).div_ceil(blocks);
    let partials = Partials::new(binder, wanted.min(most_keys / MIN_SEGMENT).max(1));

    let window =
        (attention.window).map_or(UNBOUNDED, |window| window.min(UNBOUNDED as usize) as isize);
    let by_head = |rows, columns| Grouping {
        rows: vec![1, rows],
        columns: vec![columns],
    };
    let launch = Paged {
        scale: attention.scale.to_f64() as f32,
        softcap: attention.softcap.map(|cap| cap.to_f64() as f32),
        visible: 1 - window..if attention.causal { 1 } else { UNBOUNDED },
        block_size: attention.block_size,
        query: query.view(&Grouping::by_last_axis(4)),
        keys: keys.view(&by_head(0, 2)),
        values: values.view(&by_head(0, 2)),
        transposed_keys: keys.view(&by_head(2, 0)),
        slots: keys.axes[0].len(),
        block_table,
        lengths,
        bias: Bias::new(binder, positions.bias, queries.longest() * TILE)?,
        kv_heads,
        group,
        height,
        queries,
        partials,
        drivers: [depth, TILE].map(|k| Driver::flat(binder, config, rows, k)),
        taps: [rows; 2].map(|rows| binder.scratch(rows)),
        scores: binder.scratch(rows * TILE),
        sums: binder.scratch(rows * partials.width().next_multiple_of(MAX_LANES)),
    };
    binder.push(launch);
    partials.merge(binder, |total| total == 0.0, positions.sinks)
}

/// Reads an `i32`, and clamps it to `0..=most`.
///
/// # Safety
/// The view must have that element.
unsafe fn clamped(worker: &Worker<'_>, view: &View, at: (usize, usize), most: usize) -> usize {
    let address = view.address(worker.base(view.place), at.0, at.1);
    // SAFETY: the caller vouches for the element.
    (unsafe { *address.cast::<i32>() }.max(0) as usize).min(most)
}

impl Paged {
    fn chunk(&self, number: usize) -> Chunk {
        let (block, segments) = (number / self.partials.segments, self.partials.segments);
        let head = block / self.queries.parts();
        Chunk {
            sequence: head / self.kv_heads,
            kv_head: head % self.kv_heads,
            queries: self.queries.part(block % self.queries.parts()),
            segment: number % segments,
        }
    }

    /// For each head of a chunk, its rows of the result.
    fn heads(&self, chunk: &Chunk) -> impl Iterator<Item = Range<usize>> {
        let first = (chunk.sequence * self.kv_heads + chunk.kv_head) * self.group;
        let Range { start, end } = chunk.queries;
        (first..first + self.group)
            .map(move |head| head * self.height + start..head * self.height + end)
    }

    /// The positions that a chunk attends to, given that of its first query.
    fn positions(&self, chunk: &Chunk, first: isize, length: usize) -> Range<usize> {
        let last = first + chunk.queries.len() as isize - 1;
        let [start, end] = [first + self.visible.start, last + self.visible.end]
            .map(|position| position.clamp(0, length as isize) as usize);
        let count = end.saturating_sub(start);
        let wanted = self.partials.segments.min(count / MIN_SEGMENT);
        let segments = Split::into_parts(count, MAX_LANES, wanted);
        if chunk.segment >= segments.parts() {
            return 0..0;
        }
        let part = segments.part(chunk.segment);
        start + part.start..start + part.end
    }

    /// Cuts a tile at the ends of blocks. Each piece is its columns of the tile, and its first slot.
    ///
    /// # Safety
    /// The sequence's row of the table must cover the tile.
    unsafe fn slots(
        &self,
        worker: &Worker<'_>,
        sequence: usize,
        tile: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, usize)> {
        let (size, left) = (self.block_size, tile.start);
        let last_block = self.slots / size - 1;
        aligned_pieces(tile, size).map(move |Range { start, end }| {
            let entry = (sequence, start / size);
            // SAFETY: the caller vouches for the entry.
            let block = unsafe { clamped(worker, &self.block_table, entry, last_block) };
            (start - left..end - left, block * size + start % size)
        })
    }

    /// Prefetches a chunk's keys or values at some positions. One head's rows lie too far apart for
    /// the processor to do that by itself.
    ///
    /// # Safety
    /// The positions must lie within the sequence.
    unsafe fn prefetch(
        &self,
        worker: &Worker<'_>,
        chunk: &Chunk,
        pool: &View,
        positions: Range<usize>,
    ) {
        let size = pool.dtype.bytes_for(1);
        // SAFETY: the contract is the same.
        for (rows, slot) in unsafe { self.slots(worker, chunk.sequence, positions) } {
            let first = chunk.kv_head * self.slots + slot;
            let bytes = MatrixPtr {
                start: pool.address(worker.base(pool.place), first, 0).cast(),
                stride: pool.rows.inner_stride() * size as isize,
            };
            let extent = Extent::new(rows.len(), pool.columns.len() * size);
            worker.microkernels.prefetch(bytes, extent);
        }
    }

    /// Writes the products of a chunk's queries with a tile of keys, and prefetches its values.
    ///
    /// # Safety
    /// The tile must lie within the sequence, and `queries` must have the chunk's rows.
    unsafe fn score(
        &self,
        worker: &Worker<'_>,
        chunk: &Chunk,
        tile: Range<usize>,
        queries: Indirection,
    ) {
        let scores = MatrixPtr::dense(worker.scratch(self.scores), TILE);
        let (driver, rows) = (self.drivers[0].activate(worker), self.rows(chunk));
        // SAFETY: a block that was clamped lies within the pool, and the scores hold a tile.
        unsafe {
            for (columns, slot) in self.slots(worker, chunk.sequence, tile.clone()) {
                let positions = tile.start + columns.start..tile.start + columns.end;
                self.prefetch(worker, chunk, &self.values, positions);
                let keys = Rhs::Unpacked {
                    view: &self.transposed_keys,
                    corner: (chunk.kv_head * self.keys.columns.len(), slot),
                };
                let post_ops = PostOps::plain(scores.from(0, columns.start));
                driver.multiply(queries, &keys, Extent::new(rows, columns.len()), &post_ops);
            }
        }
    }

    /// Adds a tile of values to a chunk's sums, in proportion to their weights, and prefetches the
    /// keys that are a tile further on and before `end`.
    ///
    /// # Safety
    /// The tile and `end` must lie within the sequence, and `weights` must have the tile for the
    /// chunk's rows.
    unsafe fn accumulate(
        &self,
        worker: &Worker<'_>,
        chunk: &Chunk,
        tile: Range<usize>,
        end: usize,
        weights: Indirection,
    ) {
        let extent = Extent::new(self.rows(chunk), self.partials.features);
        let post_ops = PostOps {
            initial: Some(self.sums(worker)),
            ..PostOps::plain(self.sums(worker))
        };
        // SAFETY: a block that was clamped lies within the pool, and the sums have the extent.
        unsafe {
            for (columns, slot) in self.slots(worker, chunk.sequence, tile.clone()) {
                let ahead = |column: usize| end.min(tile.start + TILE + column);
                self.prefetch(
                    worker,
                    chunk,
                    &self.keys,
                    ahead(columns.start)..ahead(columns.end),
                );
                let values = Rhs::Unpacked {
                    view: &self.values,
                    corner: (chunk.kv_head * self.slots + slot, 0),
                };
                let weights = Indirection {
                    offset: columns.start,
                    ..weights
                };
                let driver = self.drivers[1].shortened(columns.len());
                let driver = driver.activate(worker);
                let scores = MatrixPtr::dense(worker.scratch(self.scores), TILE);
                driver.narrow_in_place(scores.from(0, columns.start), extent.rows);
                driver.multiply(weights, &values, extent, &post_ops);
            }
        }
    }

    fn rows(&self, chunk: &Chunk) -> usize {
        self.group * chunk.queries.len()
    }

    fn sums(&self, worker: &Worker<'_>) -> MatrixPtr {
        let width = self.partials.width().next_multiple_of(MAX_LANES);
        MatrixPtr::dense(worker.scratch(self.sums), width)
    }
}

impl Launch for Paged {
    fn chunks(&self) -> usize {
        self.lengths.rows.len() * self.kv_heads * self.queries.parts() * self.partials.segments
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let chunk = &self.chunk(chunk);
        let (rows, width) = (self.rows(chunk), self.partials.width());
        let scores = MatrixPtr::dense(worker.scratch(self.scores), TILE);
        let (sums, base) = (self.sums(worker), worker.base(self.query.place));
        let capacity = (self.block_table.columns.len()).saturating_mul(self.block_size);
        // SAFETY: the rows are this chunk's, the scratch memory was sized for the most, and no
        // position lies beyond the length, which is within the table and the bias.
        unsafe {
            let length = clamped(worker, &self.lengths, (chunk.sequence, 0), capacity);
            let first = (length + chunk.queries.start) as isize - self.height as isize;
            let query = |row| self.query.address(base, row, 0).cast();
            let [queries, weights] = self.taps.map(|table| worker.scratch(table));
            let queries = rows_at(queries, self.heads(chunk).flatten().map(query));
            let weights = rows_at(weights, (0..rows).map(|row| scores.at(row, 0)));
            for row in 0..rows {
                sums.at(row, 0).write_bytes(0, width);
                *sums.at(row, self.partials.features) = f32::MIN;
            }

            let Range { start, end } = self.positions(chunk, first, length);
            self.prefetch(worker, chunk, &self.keys, start..end.min(start + TILE));
            for tile in aligned_pieces(start..end, TILE) {
                if worker.frame.is_cancelled() {
                    return;
                }
                self.score(worker, chunk, tile.clone(), queries);
                let own = first - tile.start as isize;
                for (head, rows) in self.heads(chunk).enumerate() {
                    let (top, block) = (head * rows.len(), Block::new(rows, tile.clone()));
                    worker.microkernels.online_softmax(&OnlineSoftmax {
                        scale: self.scale,
                        softcap: self.softcap,
                        bias: (self.bias.as_ref()).map(|bias| bias.evaluate(worker, &block)),
                        visible: own + self.visible.start..own + self.visible.end,
                        scores: scores.from(top, 0),
                        extent: block.extent(),
                        partials: sums.from(top, 0),
                        features: self.partials.features,
                    });
                }
                self.accumulate(worker, chunk, tile, end, weights);
            }

            for (row, query) in self.heads(chunk).flatten().enumerate() {
                let partials = self.partials.matrix(worker, query, chunk.segment).start;
                partials.copy_from_nonoverlapping(sums.at(row, 0), width);
            }
        }
    }
}
