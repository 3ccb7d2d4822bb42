//! Flash decoding, or split-KV: attention for a few queries, as in a language model's decode.
//!
//! The time goes on fetching keys and values, so they are read in place and in the order that they
//! lie. Each *segment* of each head has a softmax of its own, which lets any number of threads
//! share a few heads. A second launch weighs the segments against each other.

use std::slice;

use tachylite_ir::{DType, Result};

use super::mask::Mask;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::{Access, Grouping, Place, View};
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::elementwise::ELEMENT_COST;
use crate::kernels::expr::Epilogue;
use crate::kernels::launch::Launch;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Segment, Softmax};

/// With more queries than this, packing the keys and values for a GEMM repays itself.
const MAX_QUERIES: usize = 6;

/// The most keys in a segment. They stay in L1 while the queries go by.
const MAX_KEYS: usize = 64;

/// Fetching an element takes about as long as this many multiply-adds in a GEMM.
const FETCH_COST: usize = 12;

/// For each query, for each segment: its weighted values, its greatest score and the sum of its
/// weights.
#[derive(Clone, Copy)]
struct Partials {
    place: Place,
    segments: usize,
    features: usize,
}

impl Partials {
    fn width(self) -> usize {
        self.features + 2
    }

    /// One segment's, from a query on.
    fn matrix(self, worker: &Worker<'_>, query: usize, segment: usize) -> MatrixPtr {
        let rows = MatrixPtr::dense(worker.element(self.place, 0), self.segments * self.width());
        rows.from(query, segment * self.width())
    }
}

struct SplitKv {
    scale: f32,
    /// Queries, keys and values by their features, each head below the last.
    operands: [View; 3],
    /// The distance from one to the next within a head, for each of those.
    strides: [isize; 3],
    mask: Option<Mask>,
    heads: usize,
    /// Queries by keys, for one head.
    scores: Extent,
    keys: Split,
    /// Whether the heads of a key lie together, rather than the keys of a head.
    is_position_major: bool,
    /// Of the pairs of a head and a segment.
    chunks: Split,
    weights: Slot<f32>,
    partials: Partials,
}

struct Merge {
    zero_nan_rows: bool,
    partials: Partials,
    queries: Split,
    epilogue: Epilogue,
    buffer: Slot<()>,
}

/// Whether the queries are few, and all three operands are rows of `f32`.
pub fn suits(operands: &[Access; 3]) -> bool {
    let is_in_rows = |access: &Access| match &access.axes[..] {
        [.., rows, features] => {
            access.dtype == DType::F32
                && rows.stride().is_some()
                && features.is_dense()
                && rows.len() * features.len() > 0
        }
        _ => false,
    };
    let queries = operands[0].axes.iter().nth_back(1);
    operands.iter().all(is_in_rows) && queries.is_some_and(|axis| axis.len() <= MAX_QUERIES)
}

pub fn bind(binder: &mut Binder<'_>, options: Softmax, operands: &[Access; 3]) -> Result<()> {
    binder.set_algorithm(Algorithm::FlashDecoding);
    let rank = binder.shape.len();
    let (by_rows, heads) = (
        Grouping::by_last_axis(rank),
        binder.shape[..rank - 2].iter().product(),
    );
    let [queries, keys, _] = operands
        .each_ref()
        .map(|access| access.axes[rank - 2].len());
    let [_, depth, features] = operands
        .each_ref()
        .map(|access| access.axes[rank - 1].len());
    let strides = operands
        .each_ref()
        .map(|access| access.axes[rank - 2].inner_stride());
    let (scores, keys) = (
        Extent::new(queries, keys),
        Split::at_most(keys, 16, MAX_KEYS),
    );
    let mut partials = Partials {
        place: Place::Nowhere,
        segments: keys.parts(),
        features,
    };
    partials.place = binder
        .temporary(
            DType::F32,
            &[heads, queries, partials.segments, partials.width()],
        )
        .place;

    let chunks = binder.chunks_for([
        heads,
        scores.columns,
        depth + features,
        FETCH_COST + 2 * queries,
    ]);
    let launch = SplitKv {
        scale: options.scale,
        operands: operands.each_ref().map(|access| access.view(&by_rows)),
        strides,
        mask: Mask::new(binder, queries * keys.longest())?,
        heads,
        scores,
        keys,
        is_position_major: strides[1] > depth as isize,
        chunks: Split::into_parts(heads * keys.parts(), 1, chunks),
        weights: binder.scratch(keys.longest()),
        partials,
    };
    binder.push(launch);

    let chunks = binder.chunks_for([heads, queries, keys.parts(), features, ELEMENT_COST / 2]);
    let queries = Split::at_most(heads * queries, 1, MAX_KEYS).at_least(chunks);
    let launch = Merge {
        zero_nan_rows: options.zero_nan_rows,
        partials,
        queries,
        epilogue: Epilogue::new(binder, &by_rows)?,
        buffer: binder.values(DType::F32, queries.longest() * features),
    };
    binder.push(launch);
    Ok(())
}

impl SplitKv {
    /// The head and the segment of a pair.
    fn pair(&self, index: usize) -> (usize, usize) {
        match self.is_position_major {
            true => (index % self.heads, index / self.heads),
            false => (index / self.keys.parts(), index % self.keys.parts()),
        }
    }

    /// A pair's queries, keys and values.
    fn matrices(&self, worker: &Worker<'_>, (head, segment): (usize, usize)) -> [MatrixPtr; 3] {
        let first_key = head * self.scores.columns + self.keys.part(segment).start;
        let rows = [head * self.scores.rows, first_key, first_key];
        std::array::from_fn(|index| {
            let view = &self.operands[index];
            MatrixPtr {
                start: view.address(worker.base(view.place), rows[index], 0).cast(),
                stride: self.strides[index],
            }
        })
    }
}

impl Launch for SplitKv {
    fn chunks(&self) -> usize {
        self.chunks.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let last = self.heads * self.keys.parts() - 1;
        for index in self.chunks.part(chunk) {
            let (head, segment) = self.pair(index);
            let first_query = head * self.scores.rows;
            let scores =
                Block::new(0..self.scores.rows, self.keys.part(segment)).shifted(first_query, 0);
            let [queries, keys, values] = self.matrices(worker, (head, segment));
            let [_, next_keys, next_values] = self.matrices(worker, self.pair(last.min(index + 1)));
            // SAFETY: the pair is this chunk's, and the scratch memory was sized for the longest.
            unsafe {
                worker.microkernels.attend(&Segment {
                    scale: self.scale,
                    queries,
                    keys,
                    values,
                    prefetch: [next_keys, next_values],
                    mask: self
                        .mask
                        .as_ref()
                        .map(|mask| mask.evaluate(worker, &scores)),
                    scores: scores.extent(),
                    features: (self.operands[1].columns.len(), self.partials.features),
                    weights: worker.scratch(self.weights),
                    partials: self.partials.matrix(worker, first_query, segment),
                });
            }
        }
    }
}

impl Merge {
    fn merge(&self, partials: &[f32], result: &mut [f32]) {
        let (features, segments) = (result.len(), partials.chunks(self.partials.width()));
        let peak = segments
            .clone()
            .map(|partial| partial[features])
            .fold(f32::MIN, f32::max);
        let mut total = 0.0;
        result.fill(0.0);
        for partial in segments {
            let factor = (partial[features] - peak).exp();
            total += factor * partial[features + 1];
            for (sum, value) in result.iter_mut().zip(partial) {
                *sum += factor * value;
            }
        }
        if total > 0.0 || !self.zero_nan_rows {
            result.iter_mut().for_each(|sum| *sum /= total);
        } else {
            result.fill(0.0);
        }
    }
}

impl Launch for Merge {
    fn chunks(&self) -> usize {
        self.queries.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let Partials {
            segments, features, ..
        } = self.partials;
        let block = Block::new(self.queries.part(chunk), 0..features);
        let output = self.epilogue.output(worker, &block, self.buffer);
        // SAFETY: the queries are this chunk's, and the launch before wrote all their partials.
        unsafe {
            for (row, query) in block.rows.clone().enumerate() {
                let partials = self.partials.matrix(worker, query, 0).start;
                self.merge(
                    slice::from_raw_parts(partials, segments * self.partials.width()),
                    slice::from_raw_parts_mut(output.cast().at(row, 0), features),
                );
            }
            self.epilogue.complete(worker, &block, output);
        }
    }
}
