//! Weighted gathers: each row of the result combines a few rows of a table, in registers.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use tachylite_ir::Reduction;

use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// The vectors of a row that share one reading of its taps.
const VECTORS: usize = 4;

/// The position that a gather's index names, on an axis that is not empty.
#[inline(always)]
pub fn clamped(index: i64, size: usize) -> usize {
    if index as u64 >= size as u64 {
        std::hint::cold_path();
        let position = if index < 0 {
            index + size as i64
        } else {
            index
        };
        return position.clamp(0, size as i64 - 1) as usize;
    }
    index as usize
}

/// The terms of some rows of a result. Both matrices have a row for each tap, and a column for
/// each of those rows.
#[derive(Clone, Copy)]
pub struct WeightedTaps {
    pub count: usize,
    pub indices: MatrixPtr<i64>,
    pub weights: MatrixPtr,
    /// The rows of the table that the indices choose from.
    pub choices: usize,
}

impl WeightedTaps {
    /// The row of the table that a tap reads for a row of the result, and its weight.
    ///
    /// # Safety
    /// The matrices must have that element.
    #[inline(always)]
    pub unsafe fn get(&self, tap: usize, row: usize) -> (usize, f32) {
        // SAFETY: the caller vouches for the element.
        let (index, weight) = unsafe { (*self.indices.at(tap, row), *self.weights.at(tap, row)) };
        (clamped(index, self.choices), weight)
    }
}

/// Writes the sum of each row's terms, or else their maximum. A term with no weight is 0.
///
/// # Safety
/// The output must hold the extent, the taps its rows, and the table its columns.
#[inline(always)]
pub(super) unsafe fn gather_reduce<S: Simd>(
    simd: S,
    reduction: Reduction,
    taps: WeightedTaps,
    table: MatrixPtr,
    output: MatrixPtr,
    extent: Extent,
) {
    let (is_sum, width) = (reduction == Reduction::Sum, VECTORS * S::LANES);
    let whole = extent.columns - extent.columns % width;
    for row in 0..extent.rows {
        let at = |column| (table.from(0, column), output.at(row, column));
        // SAFETY: the vectors are within the extent.
        unsafe {
            for column in (0..whole).step_by(width) {
                reduce::<S, VECTORS>(simd, is_sum, (taps, row), at(column), S::LANES);
            }
            for_vectors!(S, extent.columns - whole, |column, lanes| {
                reduce::<S, 1>(simd, is_sum, (taps, row), at(whole + column), lanes);
            });
        }
    }
}

/// # Safety
/// The taps must have the row, and the table and the output `COUNT` vectors of so many lanes.
#[inline(always)]
unsafe fn reduce<S: Simd, const COUNT: usize>(
    simd: S,
    is_sum: bool,
    (taps, row): (WeightedTaps, usize),
    (table, output): (MatrixPtr, *mut f32),
    lanes: usize,
) {
    let zero = simd.splat(0.0);
    let mut totals = [simd.splat(if is_sum { 0.0 } else { f32::NEG_INFINITY }); COUNT];
    // SAFETY: the caller vouches for the vectors, and each index is clamped into the table.
    unsafe {
        for tap in 0..taps.count {
            let (chosen, weight) = taps.get(tap, row);
            let weight = simd.splat(weight);
            let is_unused = weight.equal(zero);
            for vector in 0..COUNT {
                let values = simd.load_first(table.at(chosen, vector * S::LANES), lanes);
                let term = zero.blend(is_unused, values * weight);
                totals[vector] = match is_sum {
                    true => totals[vector] + term,
                    false => totals[vector].maximum(term),
                };
            }
        }
        for vector in 0..COUNT {
            simd.store_first(output.add(vector * S::LANES), lanes, totals[vector]);
        }
    }
}
