//! Fused attention: two GEMMs and a softmax for a block of queries at a time, whose scores never
//! leave the core's cache.

mod bias;
mod flash;
mod flash_decoding;
mod merge;
pub mod paged;

use tachylite_ir::{self as ir, DType, Result};

use self::bias::Bias;
use super::algorithm::Algorithm;
use super::binder::Binder;
use super::expr::Epilogue;
use super::gemm::{Driver, Rhs, input_words};
use super::indirection::rows_at;
use super::launch::Launch;
use super::worker::{Slot, Worker};
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::Split;
use crate::base::view::{Access, Grouping, View};
use crate::microkernels::{GemmConfig, PostOps, Softmax};

/// The most scores in a chunk: 128 KiB, a quarter of a small L2.
const MAX_SCORES: usize = 32 << 10;

/// Each chunk packs all the keys and values again, which fewer queries than this do not repay.
const MIN_QUERIES: usize = 24;

/// The position of that operand.
const MASK: usize = 3;

struct Attention {
    options: Softmax,
    /// Queries by words, features by keys and keys by features, each head below the last.
    query: View,
    key: View,
    value: View,
    /// The features of a query or a key.
    depth: usize,
    mask: Option<Bias>,
    heads: usize,
    /// Queries by keys, for one head.
    scores: Extent,
    queries: Split,
    /// For the scores, and for the result.
    drivers: [Driver; 2],
    epilogue: Epilogue,
    rows: Slot<*const f32>,
    weights: Slot<f32>,
    buffer: Slot<()>,
}

/// The microkernel for both GEMMs, and the queries as its words.
fn query_words(binder: &mut Binder<'_>) -> Result<(GemmConfig, Access)> {
    let (shape, dtype) = (binder.operand_shape(0)?, binder.fused.operands[0].dtype());
    let last = shape.len() - 1;
    let config = binder.microkernels.gemms().for_rows_of(dtype, shape[last]);
    let (words, pending) = input_words(binder, config, |access| access.axes[last].is_dense())?;
    pending.map_or(Ok(()), |pending| pending.write(binder))?;
    Ok((config, words))
}

pub fn bind(binder: &mut Binder<'_>, attention: &ir::Attention) -> Result<()> {
    let rank = binder.shape.len();
    let by_rows = Grouping::by_last_axis(rank);
    let options = Softmax {
        scale: attention.scale.to_f64() as f32,
        zero_nan_rows: attention.zero_nan_rows,
    };
    let (config, query) = query_words(binder)?;
    let operands = [
        query,
        binder.operand(1, |_| true)?,
        binder.operand(2, |_| true)?,
    ];
    // Words of narrower queries have the type `f32` too.
    let has_f32_queries = config.spec.lhs == DType::F32;
    if has_f32_queries && flash_decoding::suits(&operands) {
        return flash_decoding::bind(binder, options, &operands);
    }
    if has_f32_queries && flash::suits(&operands) {
        return flash::bind(binder, options, &operands);
    }
    let [query, key, value] = &operands;
    let depth = key.axes[rank - 1].len();
    let (query, key, value) = (
        query.view(&by_rows),
        key.view(&Grouping::transposed_matrices(rank)),
        value.view(&by_rows),
    );

    let heads: usize = binder.shape[..rank - 2].iter().product();
    let scores = Extent::new(binder.shape[rank - 2], key.columns.len());
    let features = depth + value.columns.len();
    let cost = [
        heads,
        scores.rows.max(MIN_QUERIES),
        scores.columns,
        features,
    ];
    let chunks = binder.chunks_for(cost);
    let most = (MAX_SCORES / scores.columns.max(1)).max(3 * MIN_QUERIES);
    let wanted = chunks
        .min(3 * binder.threads)
        .div_ceil(heads)
        .min(scores.rows / MIN_QUERIES);
    let queries = Split::at_most(scores.rows, config.spec.mr, most).at_least(wanted);
    let capacity = queries.longest() * scores.columns;
    let mask = Bias::new(binder, Some(MASK), capacity)?;
    let depths = [depth, scores.columns];
    binder.set_algorithm(Algorithm::Gemm(config.spec, None));
    let launch = Attention {
        options,
        buffer: binder.values(DType::F32, queries.longest() * value.columns.len()),
        query,
        key,
        value,
        depth,
        mask,
        heads,
        scores,
        queries,
        epilogue: Epilogue::with_post_ops(binder, &by_rows)?,
        rows: binder.scratch(queries.longest()),
        drivers: depths.map(|k| Driver::flat(binder, config, queries.longest(), k)),
        weights: binder.scratch(capacity),
    };
    binder.push(launch);
    Ok(())
}

impl Launch for Attention {
    fn chunks(&self) -> usize {
        self.heads * self.queries.parts()
    }

    unsafe fn run(&self, worker: &Worker<'_>, chunk: usize) {
        let (head, queries) = (
            chunk / self.queries.parts(),
            self.queries.part(chunk % self.queries.parts()),
        );
        let keys = self.scores.columns;
        let scores = Block::new(queries, 0..keys).shifted(head * self.scores.rows, 0);
        let result = Block::new(scores.rows.clone(), 0..self.value.columns.len());
        let (table, weights) = (
            worker.scratch(self.rows),
            MatrixPtr::dense(worker.scratch(self.weights), keys),
        );
        // SAFETY: the queries are this chunk's, and the scratch memory was sized for the most.
        unsafe {
            if keys > 0 {
                let base = worker.base(self.query.place);
                let taps = rows_at(
                    table,
                    scores
                        .rows
                        .clone()
                        .map(|row| self.query.address(base, row, 0).cast()),
                );
                let corner = (head * self.depth, 0);
                let rhs = Rhs::Unpacked {
                    view: &self.key,
                    corner,
                };
                self.drivers[0].activate(worker).multiply(
                    taps,
                    &rhs,
                    scores.extent(),
                    &PostOps::plain(weights),
                );
                let mask = self
                    .mask
                    .as_ref()
                    .map(|mask| mask.evaluate(worker, &scores));
                worker
                    .microkernels
                    .softmax(self.options, mask, weights, weights, scores.extent());
            }
            let taps = rows_at(table, (0..scores.rows.len()).map(|row| weights.at(row, 0)));
            let rhs = Rhs::Unpacked {
                view: &self.value,
                corner: (head * keys, 0),
            };
            let post_ops = self.epilogue.post_ops(worker, &result, self.buffer);
            let driver = self.drivers[1].activate(worker);
            driver.narrow_in_place(weights, scores.rows.len());
            driver.multiply(taps, &rhs, result.extent(), &post_ops);
            self.epilogue
                .complete(worker, &result, post_ops.output.cast());
        }
    }
}
