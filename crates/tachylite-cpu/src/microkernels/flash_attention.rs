//! The microkernel of flash attention, with a query in each lane.
//!
//! Scores and results are held transposed. The softmax then needs no reduction across lanes, and
//! both GEMMs broadcast their other operand from where it lies, so keys and values are never packed.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use std::f32::consts::LOG2_E;

use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector, math};

/// A matrix with any strides.
#[derive(Clone, Copy)]
pub struct Strided {
    pub start: *const f32,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl Strided {
    #[must_use]
    pub fn transposed(self) -> Self {
        Self {
            start: self.start,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }
}

/// What is added to the scores.
#[derive(Clone, Copy)]
pub enum KeyBias {
    None,
    /// One number for each key.
    Shared(*const f32),
    /// A row of lanes for each key.
    PerQuery(*const f32),
}

/// A few vectors of queries, and the next tile of their keys. Each buffer is rows of those vectors.
pub struct KeyTile {
    pub vectors: usize,
    pub scale: f32,
    /// A row for each feature.
    pub queries: *const f32,
    /// Keys by features, and its size.
    pub keys: (Strided, Extent),
    /// Features by keys, and the number of features.
    pub values: (Strided, usize),
    pub bias: KeyBias,
    /// Room for a row for each key.
    pub scores: *mut f32,
    /// The weighted values so far, a row for each feature. Then a row of the greatest scores, and one
    /// of the sums of the weights.
    pub partials: *mut f32,
    /// Whether the partials are yet to be written.
    pub is_first: bool,
    /// Whether the weighted values are then divided by the sum.
    pub is_last: bool,
    /// Whether a query whose weights would be NaN gets zeros.
    pub zero_nan_rows: bool,
}

/// # Safety
/// The buffers must be as large as the tile says, and it must have at least one key.
pub(super) unsafe fn attend_to_tile<S: Simd>(simd: S, tile: &KeyTile) {
    let attend = match tile.vectors {
        1 => attend::<S, 1>,
        3 if const { S::TILE_VECTORS > 2 } => attend::<S, 3>,
        4 if const { S::TILE_VECTORS > 2 } => attend::<S, 4>,
        _ => attend::<S, 2>,
    };
    // SAFETY: the contract is the same.
    unsafe { attend(simd, tile) }
}

/// # Safety
/// As for [`attend_to_tile`].
unsafe fn attend<S: Simd, const VECTORS: usize>(simd: S, tile: &KeyTile) {
    let ((keys, size), (values, features)) = (tile.keys, tile.values);
    let rows = |start: *const f32| MatrixPtr::dense(start.cast_mut(), VECTORS * S::LANES);
    let (scores, partials) = (rows(tile.scores), rows(tile.partials));
    // SAFETY: each buffer has the rows that are named.
    unsafe {
        multiply::<S, VECTORS>(simd, keys, size, tile.queries, None, tile.scores);
        let factors = simd.vectorize(
            #[inline(always)]
            || weigh::<S, VECTORS>(simd, tile, scores, partials.from(features, 0)),
        );
        let (size, kept) = (
            Extent::new(features, size.rows),
            (!tile.is_first).then_some(&factors),
        );
        multiply::<S, VECTORS>(simd, values, size, tile.scores, kept, tile.partials);
        if tile.is_last {
            simd.vectorize(
                #[inline(always)]
                || divide::<S, VECTORS>(simd, partials, features, tile.zero_nan_rows),
            );
        }
    }
}

/// Online softmax: turns products into weights, and updates the two rows of statistics. Returns the
/// factors that earlier weights need.
///
/// # Safety
/// As for [`attend_to_tile`].
#[inline(always)]
unsafe fn weigh<S: Simd, const VECTORS: usize>(
    simd: S,
    tile: &KeyTile,
    scores: MatrixPtr,
    statistics: MatrixPtr,
) -> [S::Vector; VECTORS] {
    let (keys, scale, bias) = (tile.keys.1.rows, simd.splat(tile.scale), tile.bias);
    // Keys that are all masked out must get weights of zero, since others may not be.
    let (mut peaks, mut totals) = ([simd.splat(f32::MIN); VECTORS], [simd.splat(0.0); VECTORS]);
    // SAFETY: every access is to a whole vector of one of the rows.
    unsafe {
        if !tile.is_first {
            for vector in 0..VECTORS {
                peaks[vector] = simd.load(statistics.at(0, vector * S::LANES));
                totals[vector] = simd.load(statistics.at(1, vector * S::LANES));
            }
        }
        let mut factors = peaks;
        for key in 0..keys {
            for vector in 0..VECTORS {
                let at = (key * VECTORS + vector) * S::LANES;
                let scaled = simd.load(scores.start.add(at)) * scale;
                let score = match bias {
                    KeyBias::None => scaled,
                    KeyBias::Shared(bias) => scaled + simd.splat(*bias.add(key)),
                    KeyBias::PerQuery(bias) => scaled + simd.load(bias.add(at)),
                };
                simd.store(scores.start.add(at), score);
                // A NaN may be lost from the peak, but reaches the sum.
                peaks[vector] = peaks[vector].clamp_min(score);
            }
        }
        let mut sums = [simd.splat(0.0); VECTORS];
        for key in 0..keys {
            for vector in 0..VECTORS {
                let at = scores.at(key, vector * S::LANES);
                let weight = math::exp2((simd.load(at) - peaks[vector]) * simd.splat(LOG2_E));
                simd.store(at, weight);
                sums[vector] = sums[vector] + weight;
            }
        }
        for vector in 0..VECTORS {
            factors[vector] = math::exp2((factors[vector] - peaks[vector]) * simd.splat(LOG2_E));
            let total = totals[vector].mul_add(factors[vector], sums[vector]);
            simd.store(statistics.at(0, vector * S::LANES), peaks[vector]);
            simd.store(statistics.at(1, vector * S::LANES), total);
        }
        factors
    }
}

/// # Safety
/// The partials must have their statistics after so many features.
#[inline(always)]
unsafe fn divide<S: Simd, const VECTORS: usize>(
    simd: S,
    partials: MatrixPtr,
    features: usize,
    zero_nan_rows: bool,
) {
    let zero = simd.splat(0.0);
    let otherwise = simd.splat(if zero_nan_rows { 0.0 } else { f32::NAN });
    for column in (0..VECTORS).map(|vector| vector * S::LANES) {
        // SAFETY: every access is to a whole vector of one of the rows.
        unsafe {
            let total = simd.load(partials.at(features + 1, column));
            let (factor, is_sound) = (simd.splat(1.0) / total, zero.less(total));
            for at in (0..features).map(|feature| partials.at(feature, column)) {
                simd.store(at, (simd.load(at) * factor).blend(is_sound, otherwise));
            }
        }
    }
}

/// `result = left · right`, plus what it held times any factors. The last two are rows of vectors.
///
/// # Safety
/// `left` must hold `size`, and the others their rows.
#[inline(never)]
unsafe fn multiply<S: Simd, const VECTORS: usize>(
    simd: S,
    left: Strided,
    size: Extent,
    right: *const f32,
    factors: Option<&[S::Vector; VECTORS]>,
    result: *mut f32,
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            let mut top = 0;
            // SAFETY: each tile starts within the rows.
            unsafe {
                // Tiles of four rows at the end leave at most one row idle.
                while matches!(size.rows - top, 6 | 9..) {
                    tile::<S, 6, VECTORS>(simd, left, size, top, right, factors, result);
                    top += 6;
                }
                for top in (top..size.rows).step_by(4) {
                    tile::<S, 4, VECTORS>(simd, left, size, top, right, factors, result);
                }
            }
        },
    );
}

/// # Safety
/// As for [`multiply`], and `top` must be one of the rows.
#[inline(always)]
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: Strided,
    size: Extent,
    top: usize,
    right: *const f32,
    factors: Option<&[S::Vector; VECTORS]>,
    result: *mut f32,
) {
    // A short tile repeats its last row, which gets the same results twice.
    let rows: [usize; ROWS] = std::array::from_fn(|row| (top + row).min(size.rows - 1));
    let at = |row: usize, vector: usize| (row * VECTORS + vector) * S::LANES;
    let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
    // SAFETY: the rows and the steps are within the size.
    unsafe {
        let inputs = rows.map(|row| left.start.offset(row as isize * left.row_stride));
        for step in 0..size.columns {
            let mut lanes = [simd.splat(0.0); VECTORS];
            for vector in 0..VECTORS {
                lanes[vector] = simd.load(right.add(at(step, vector)));
            }
            for row in 0..ROWS {
                let input = inputs[row].offset(step as isize * left.column_stride);
                let input = simd.splat(input.read_unaligned());
                for vector in 0..VECTORS {
                    sums[row][vector] = input.mul_add(lanes[vector], sums[row][vector]);
                }
            }
        }
        if let Some(factors) = factors {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let held = simd.load(result.add(at(rows[row], vector)));
                    sums[row][vector] = held.mul_add(factors[vector], sums[row][vector]);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                simd.store(result.add(at(rows[row], vector)), sums[row][vector]);
            }
        }
    }
}
