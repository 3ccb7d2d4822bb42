//! The microkernel of flash decoding: attention of a few queries to one segment of keys, which are
//! read where they lie.

use super::args::PostOps;
use super::gemv::{gemv, gemv_transposed};
use super::rowwise::{exponentiate, write_scores};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// Some keys of one head, and all that is needed to attend to them.
pub struct Segment {
    pub scale: f32,
    pub queries: MatrixPtr,
    pub keys: MatrixPtr,
    pub values: MatrixPtr,
    /// The keys and values that will be needed next, to be fetched meanwhile.
    pub prefetch: [MatrixPtr; 2],
    pub mask: Option<MatrixPtr>,
    /// Queries by keys.
    pub scores: Extent,
    /// The length of a key, and of a value.
    pub features: (usize, usize),
    /// Room for one query's weights.
    pub weights: *mut f32,
    /// For each query: its weighted values, then its greatest score, then the sum of its weights,
    /// which are relative to that score.
    pub partials: MatrixPtr,
}

/// # Safety
/// The matrices must be as large as the segment says, but for those that are prefetched.
#[inline(always)]
pub(super) unsafe fn attend<S: Simd>(simd: S, segment: &Segment) {
    let Segment {
        weights,
        partials,
        features: (depth, features),
        ..
    } = *segment;
    let (queries, keys) = (segment.scores.rows, segment.scores.columns);
    for query in 0..queries {
        let fetch = |rows: MatrixPtr, len: usize| {
            for key in keys * query / queries..keys * (query + 1) / queries {
                simd.prefetch_words(rows.at(key, 0), len);
            }
        };
        let mask = segment.mask.map(|mask| mask.at(query, 0).cast_const());
        let (scores, sums) = (
            PostOps::plain(MatrixPtr::dense(weights, 0)),
            PostOps::plain(partials.from(query, 0)),
        );
        // SAFETY: every access is to this query's row, or to the segment's keys and values.
        unsafe {
            fetch(segment.prefetch[0], depth);
            gemv_transposed(
                simd,
                segment.queries.at(query, 0),
                segment.keys,
                Extent::new(depth, keys),
                &scores,
            );
            let peak = write_scores(simd, segment.scale, mask, [weights; 2], keys);
            // Keys that are all masked out must get weights of zero, since others may not be.
            let peak = peak.clamp_min(simd.splat(f32::MIN));
            let total = exponentiate(simd, peak, weights, keys);
            fetch(segment.prefetch[1], features);
            gemv(
                simd,
                weights,
                segment.values,
                Extent::new(keys, features),
                &sums,
            );
            *partials.at(query, features) = simd.to_array(peak)[0];
            *partials.at(query, features + 1) = simd.to_array(total)[0];
        }
    }
}
