//! Online softmax: the weights of one more tile of keys, relative to the greatest score so far.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::rowwise::{exponentiate, write_scores};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector, math};

/// The products of some consecutive queries with a tile of keys, and what has been summed so far.
pub struct OnlineSoftmax {
    pub scale: f32,
    pub softcap: Option<f32>,
    /// What is added after those.
    pub bias: Option<MatrixPtr>,
    /// The columns that the first row sees, which may pass the tile's. Each row sees one further on.
    pub visible: Range<isize>,
    /// The products, which become weights.
    pub scores: MatrixPtr,
    pub extent: Extent,
    /// For each row: `features` weighted values, its greatest score, and the sum of its weights.
    /// They are rescaled, and only this tile's values are then left to add.
    pub partials: MatrixPtr,
    pub features: usize,
}

/// # Safety
/// The matrices must be as large as the tile says.
#[inline(always)]
pub(super) unsafe fn online_softmax<S: Simd>(simd: S, tile: &OnlineSoftmax) {
    let (columns, features) = (tile.extent.columns, tile.features);
    for row in 0..tile.extent.rows {
        let within = |column: isize| (column + row as isize).clamp(0, columns as isize) as usize;
        let start = within(tile.visible.start);
        let len = within(tile.visible.end).saturating_sub(start);
        let (scores, sums) = (tile.scores.at(row, start), tile.partials.at(row, 0));
        let bias = tile.bias.map(|bias| bias.at(row, start).cast_const());
        // SAFETY: every access is to lanes of this row.
        unsafe {
            if len < columns {
                tile.scores.at(row, 0).write_bytes(0, start);
                scores.add(len).write_bytes(0, columns - start - len);
            }
            if let Some(cap) = tile.softcap {
                for_vectors!(S, len, |column, lanes| {
                    let product = simd.load_first(scores.add(column), lanes);
                    let capped = math::tanh(product * simd.splat(tile.scale / cap));
                    simd.store_first(scores.add(column), lanes, capped);
                });
            }
            let scale = tile.softcap.unwrap_or(tile.scale);
            let before = simd.splat(*sums.add(features));
            let peak = write_scores(simd, scale, bias, [scores; 2], len).clamp_min(before);
            let factor = math::exp2((before - peak) * simd.splat(LOG2_E));
            let total = exponentiate(simd, peak, scores, len);
            let total = simd.splat(*sums.add(features + 1)).mul_add(factor, total);
            for_vectors!(S, features, |column, lanes| {
                let sum = simd.load_first(sums.add(column), lanes);
                simd.store_first(sums.add(column), lanes, sum * factor);
            });
            *sums.add(features) = simd.to_array(peak)[0];
            *sums.add(features + 1) = simd.to_array(total)[0];
        }
    }
}
