//! Flash decoding, or split-KV: attention for a few queries, as in a language model's decode.
//!
//! The time goes on fetching keys and values, so they are read in place and in the order that they
//! lie. Each *segment* of each head has a softmax of its own, which lets any number of threads
//! share a few heads. A second launch weighs the segments against each other.

use tachylite_ir::{DType, Result};

use super::MASK;
use super::bias::Bias;
use super::merge::Partials;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::{Access, Grouping, View};
use crate::kernels::algorithm::Algorithm;
use crate::kernels::binder::Binder;
use crate::kernels::launch::Launch;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{Segment, Softmax};

/// With more queries than this, packing the keys and values for a GEMM repays itself.
const MAX_QUERIES: usize = 6;

/// The most keys in a segment. They stay in L1 while the queries go by.
const MAX_KEYS: usize = 64;

/// Fetching an element takes about as long as this many multiply-adds in a GEMM.
const FETCH_COST: usize = 12;

struct SplitKv {
    scale: f32,
    /// Queries, keys and values by their features, each head below the last.
    operands: [View; 3],
    /// The distance from one to the next within a head, for each of those.
    strides: [isize; 3],
    mask: Option<Bias>,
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
    let partials = Partials::new(binder, keys.parts());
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
        mask: Bias::new(binder, Some(MASK), queries * keys.longest())?,
        heads,
        scores,
        keys,
        is_position_major: strides[1] > depth as isize,
        chunks: Split::into_parts(heads * keys.parts(), 1, chunks),
        weights: binder.scratch(keys.longest()),
        partials,
    };
    binder.push(launch);
    match options.zero_nan_rows {
        true => partials.merge(binder, |total| total == 0.0 || total.is_nan(), None),
        false => partials.merge(binder, |_| false, None),
    }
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
