//! GEMV: a single row times a matrix that is read where it lies. Packing the matrix first, as a
//! GEMM does, would cost more than the arithmetic.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use super::args::PostOps;
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{MAX_LANES, Simd, Vector};

/// Independent sums, which hide the latency of a multiply-add.
const CHAINS: usize = 4;

/// Multiplies a row by a matrix of the given extent.
///
/// # Safety
/// `row` must have `extent.rows` elements, the matrix the extent, and `post_ops` a row of its
/// columns.
#[inline(always)]
pub(super) unsafe fn gemv<S: Simd>(
    simd: S,
    row: *const f32,
    matrix: MatrixPtr,
    extent: Extent,
    post_ops: &PostOps,
) {
    let whole = extent.columns - extent.columns % (CHAINS * S::LANES);
    // SAFETY: every vector lies within the extent.
    unsafe {
        for left in (0..whole).step_by(CHAINS * S::LANES) {
            let mut sums = [simd.splat(0.0); CHAINS];
            for step in 0..extent.rows {
                let input = simd.splat(*row.add(step));
                for chain in 0..CHAINS {
                    let weights = simd.load(matrix.at(step, left + chain * S::LANES));
                    sums[chain] = input.mul_add(weights, sums[chain]);
                }
            }
            for chain in 0..CHAINS {
                post_ops.write(simd, sums[chain], (0, left + chain * S::LANES), S::LANES);
            }
        }
        for_vectors!(S, extent.columns - whole, |column, lanes| {
            let mut sum = simd.splat(0.0);
            for step in 0..extent.rows {
                let weights = simd.load_first(matrix.at(step, whole + column), lanes);
                sum = simd.splat(*row.add(step)).mul_add(weights, sum);
            }
            post_ops.write(simd, sum, (0, whole + column), lanes);
        });
    }
}

/// Like [`gemv`], given the row-major panels of a register tile's width that a GEMM would take. It is for
/// weights in a cache, beside which that GEMM's set-up would show.
///
/// # Safety
/// As for [`gemv`], but `panels` must hold the extent.
#[inline(always)]
pub(super) unsafe fn gemv_panels<S: Simd>(
    simd: S,
    row: *const f32,
    panels: *const f32,
    extent: Extent,
    post_ops: &PostOps,
) {
    let width = S::TILE_VECTORS * S::LANES;
    for left in (0..extent.columns).step_by(width) {
        let size = Extent::new(extent.rows, width.min(extent.columns - left));
        // SAFETY: the panel is within the extent, and padded to whole vectors.
        unsafe {
            let (panel, post_ops) = (panels.add(left * extent.rows), &post_ops.from(0, left));
            match size.columns.div_ceil(S::LANES) {
                1 => gemv_panel::<S, 1, 8>(simd, row, panel, size, post_ops),
                3 if const { S::TILE_VECTORS > 2 } => {
                    gemv_panel::<S, 3, 4>(simd, row, panel, size, post_ops)
                }
                4 if const { S::TILE_VECTORS > 2 } => {
                    gemv_panel::<S, 4, 2>(simd, row, panel, size, post_ops)
                }
                _ => gemv_panel::<S, 2, 4>(simd, row, panel, size, post_ops),
            }
        }
    }
}

/// Each of `STEPS` neighbouring rows has sums of its own.
///
/// # Safety
/// As for [`gemv_panels`], with one panel of `VECTORS`.
#[inline(always)]
unsafe fn gemv_panel<S: Simd, const VECTORS: usize, const STEPS: usize>(
    simd: S,
    row: *const f32,
    panel: *const f32,
    extent: Extent,
    post_ops: &PostOps,
) {
    let mut sums = [[simd.splat(0.0); VECTORS]; STEPS];
    let whole = extent.rows - extent.rows % STEPS;
    // SAFETY: every step and vector lies within the panel.
    unsafe {
        macro_rules! add {
            ($sums:expr, $step:expr) => {
                let input = simd.splat(*row.add($step));
                for vector in 0..VECTORS {
                    let weights = simd.load(panel.add(($step * VECTORS + vector) * S::LANES));
                    $sums[vector] = input.mul_add(weights, $sums[vector]);
                }
            };
        }
        for first in (0..whole).step_by(STEPS) {
            for offset in 0..STEPS {
                add!(sums[offset], first + offset);
            }
        }
        for step in whole..extent.rows {
            add!(sums[0], step);
        }
        for vector in 0..VECTORS {
            let (mut sum, left) = (sums[0][vector], vector * S::LANES);
            for offset in 1..STEPS {
                sum = sum + sums[offset][vector];
            }
            post_ops.write(simd, sum, (0, left), S::LANES.min(extent.columns - left));
        }
    }
}

/// Like [`gemv`], given the transpose of the matrix.
///
/// # Safety
/// As for [`gemv`], but `transpose` must hold the extent's transpose.
#[inline(always)]
pub(super) unsafe fn gemv_transposed<S: Simd>(
    simd: S,
    row: *const f32,
    transpose: MatrixPtr,
    extent: Extent,
    post_ops: &PostOps,
) {
    // SAFETY: columns past the end repeat the last one, and `totals` has room for them.
    unsafe {
        for left in (0..extent.columns).step_by(S::LANES) {
            let (count, mut totals) = (S::LANES.min(extent.columns - left), [0.0; MAX_LANES]);
            for first in (0..count).step_by(CHAINS) {
                let mut sums = [simd.splat(0.0); CHAINS];
                for_vectors!(S, extent.rows, |step, lanes| {
                    let input = simd.load_first(row.add(step), lanes);
                    for chain in 0..CHAINS {
                        let column = left + (first + chain).min(count - 1);
                        let weights = simd.load_first(transpose.at(column, step), lanes);
                        sums[chain] = input.mul_add(weights, sums[chain]);
                    }
                });
                for chain in 0..CHAINS {
                    totals[first + chain] = simd.to_array(simd.reduce_sum(sums[chain]))[0];
                }
            }
            post_ops.write(simd, simd.load(totals.as_ptr()), (0, left), count);
        }
    }
}
