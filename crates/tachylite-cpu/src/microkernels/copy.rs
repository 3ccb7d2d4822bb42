//! Copies between layouts: the loops that pack weights and load transposed operands.

use tachylite_ir::DType;

use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{SQUARE, Simd};

/// The channels of a picture, which every vision model starts by interleaving.
const COLOURS: usize = 3;

/// Copies the transpose of `source`, whose size is `extent`, to `destination`.
///
/// # Safety
/// `source` must hold the extent and `destination` its transpose, and they must be disjoint.
#[inline(always)]
pub(super) unsafe fn transpose<S: Simd>(
    simd: S,
    source: MatrixPtr,
    destination: MatrixPtr,
    extent: Extent,
) {
    let Extent { rows, columns } = extent;
    // SAFETY: every square and element lies within the extent.
    unsafe {
        if rows == COLOURS && destination.stride == COLOURS as isize {
            // With constant strides the compiler interleaves whole vectors.
            for column in 0..columns {
                for row in 0..COLOURS {
                    *destination.start.add(column * COLOURS + row) =
                        source.at(row, column).read_unaligned();
                }
            }
            return;
        }
        if rows < SQUARE || columns < SQUARE {
            for row in 0..rows {
                for column in 0..columns {
                    *destination.at(column, row) = source.at(row, column).read_unaligned();
                }
            }
            return;
        }
        // The last square of each axis overlaps the one before, so that no edge is ragged.
        for top in (0..rows).step_by(SQUARE).map(|top| top.min(rows - SQUARE)) {
            for left in (0..columns)
                .step_by(SQUARE)
                .map(|left| left.min(columns - SQUARE))
            {
                let (from, to) = (source.at(top, left), destination.at(left, top));
                simd.transpose_square(from, source.stride, to, destination.stride);
            }
        }
    }
}

/// Copies rows.
///
/// # Safety
/// Both matrices must hold the extent.
#[inline(always)]
pub(super) unsafe fn copy<S: Simd>(
    simd: S,
    source: MatrixPtr,
    destination: MatrixPtr,
    extent: Extent,
) {
    for row in 0..extent.rows {
        for_vectors!(S, extent.columns, |column, lanes| {
            // SAFETY: the lanes are within the extent.
            unsafe {
                let value = simd.load_first(source.at(row, column), lanes);
                simd.store_first(destination.at(row, column), lanes, value);
            }
        });
    }
}

/// Copies rows of `f16` or `bf16` as `f32`.
///
/// # Safety
/// Both matrices must hold the extent, whose rows must fill a vector. They must be aligned for
/// their elements.
#[inline(always)]
pub(super) unsafe fn widen<S: Simd>(
    simd: S,
    dtype: DType,
    source: MatrixPtr<u16>,
    destination: MatrixPtr,
    extent: Extent,
) {
    for row in 0..extent.rows {
        let (from, to) = (source.at(row, 0), destination.at(row, 0));
        // SAFETY: every element and vector is within the row.
        unsafe {
            if dtype == DType::BF16 {
                for column in 0..extent.columns {
                    *to.add(column) = f32::from_bits(u32::from(*from.add(column)) << 16);
                }
                continue;
            }
            for_vectors!(S, extent.columns, |column, lanes| {
                // The last vector overlaps the one before.
                let column = column + lanes - S::LANES;
                simd.store(to.add(column), simd.load_halves(from.add(column)));
            });
        }
    }
}
