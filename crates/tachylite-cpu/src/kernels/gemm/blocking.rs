//! Blocking along M and N: how a GEMM is cut into the threads' chunks.

use crate::base::partition::Split;
use crate::kernels::binder::Binder;
use crate::kernels::contraction::Contraction;
use crate::kernels::indirection::IndirectionBuffer;

/// The most rows in a chunk. With a block of K each, they fill half of a 512 KiB cache.
pub const MAX_ROWS: usize = 144;

/// However wide the result, a chunk may have this many rows.
const MIN_ROWS: usize = 24;

/// The most sums in a chunk, which stay in L2 until the epilogue has run.
pub const MAX_SUMS: usize = 16 << 10;

/// The most weights that stay in L2 while rows stream past them.
const FEW_WEIGHTS: usize = 64 << 10;

/// Fetching a weight takes about as long as using it for this many rows.
const FETCH_ROWS: usize = 12;

/// The fewest rows for which a thread fetches all the weights itself.
const BAND: usize = 4 * FETCH_ROWS;

/// How one GEMM of a batch is cut into chunks.
pub struct Blocking {
    pub rows: Split,
    pub columns: Split,
    /// Whether consecutive chunks share their weights, rather than their rows.
    pub column_major: bool,
}

impl Blocking {
    /// Chunks are whole tiles of `mr` rows where that is even enough, and whole panels of `width`
    /// columns.
    pub fn new(
        binder: &mut Binder<'_>,
        contraction: &Contraction,
        mr: usize,
        width: usize,
    ) -> Self {
        let (window, batch_len) = (&contraction.input.window, contraction.batch.len());
        let (height, columns, threads) = (window.rows(), contraction.columns, binder.threads);
        let weights = columns.saturating_mul(window.taps() * contraction.depth);
        let is_cached = binder.weight.is_some() && binder.all_weights <= 2 * FEW_WEIGHTS;
        let fetch_rows = if is_cached { 1 } else { FETCH_ROWS };
        let mut chunks = binder.chunks_for([batch_len, height.max(fetch_rows), weights]);
        if height < FETCH_ROWS {
            // Few weights may well be in a cache, and then take far less time than was assumed.
            // Many stream best in long runs.
            let shares = weights.saturating_mul(batch_len) / (2 * FEW_WEIGHTS * threads);
            chunks = chunks.min(shares.max(1) * threads);
        }
        let chunks = chunks.div_ceil(batch_len);
        let share = |wanted: usize| wanted.next_multiple_of(threads.min(chunks));

        // With few weights the time goes on the results, and whole rows of them stream best.
        let has_few_weights = weights <= FEW_WEIGHTS;
        let max_rows = if has_few_weights {
            (MAX_SUMS / columns).clamp(MIN_ROWS, MAX_ROWS).max(mr)
        } else {
            MAX_ROWS.next_multiple_of(mr)
        };
        let mut rows = Split::at_most(
            height,
            1,
            max_rows.min(IndirectionBuffer::max_rows(&contraction.input)),
        );

        // Threads take consecutive chunks. If each has a band of rows tall enough to hide the
        // fetching of all the weights, activations stay with one core from layer to layer. If not,
        // each reads its own part of the larger operand and shares the smaller.
        let column_major = height < BAND * threads && columns * window.taps() > height;
        if !column_major {
            rows = rows.at_least(share(rows.parts()).min(height / (2 * mr)));
        }
        let mut across = Split::at_most(
            columns,
            width,
            (MAX_SUMS / rows.longest()).next_multiple_of(width),
        );
        let wanted = across.parts().max(chunks.div_ceil(rows.parts()));
        match (column_major, has_few_weights) {
            (true, _) => across = across.at_least(share(wanted)),
            (false, false) => across = across.at_least(wanted),
            (false, true) => {}
        }
        let wanted = rows.parts().max(chunks.div_ceil(across.parts()));
        let wanted = if column_major { wanted } else { share(wanted) };
        rows = rows.at_least(wanted.min(height / (2 * mr)));
        if height > rows.parts() * 2 * mr {
            rows = Split::into_parts(height, mr, rows.parts());
        }
        Self {
            rows,
            columns: across,
            column_major,
        }
    }
}
