//! Copies between layouts: the loops that pack weights and load transposed operands.

use tachylite_ir::DType;

use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{SQUARE, Simd};

/// Transposes `N` rows into rows of `N` that have nothing between them, or with `SPLIT` the other
/// way. With constant strides the compiler shuffles whole vectors.
///
/// # Safety
/// There must be `len` elements in each of the `planes`, and `N` times as many at `interleaved`.
#[inline(always)]
unsafe fn interleave<const N: usize, const SPLIT: bool>(
    planes: MatrixPtr,
    interleaved: *mut f32,
    len: usize,
) {
    for column in 0..len {
        for row in 0..N {
            let place = interleaved.wrapping_add(column.wrapping_mul(N).wrapping_add(row));
            let apart = planes.at(row, 0).wrapping_add(column);
            let (from, to) = if SPLIT {
                (place, apart)
            } else {
                (apart, place)
            };
            // SAFETY: the caller vouches for both elements.
            unsafe { *to = from.read_unaligned() };
        }
    }
}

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
        // Colours, complex numbers and the corners of boxes.
        match ((rows, destination.stride), (columns, source.stride)) {
            // The portable code of the narrowest vectors is not worth its size.
            _ if S::LANES < 4 => {}
            ((2, 2), _) => return interleave::<2, false>(source, destination.start, columns),
            ((3, 3), _) => return interleave::<3, false>(source, destination.start, columns),
            ((4, 4), _) => return interleave::<4, false>(source, destination.start, columns),
            (_, (2, 2)) => return interleave::<2, true>(destination, source.start, rows),
            (_, (3, 3)) => return interleave::<3, true>(destination, source.start, rows),
            (_, (4, 4)) => return interleave::<4, true>(destination, source.start, rows),
            _ => {}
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

/// Copies rows of `f32` as `f16`.
///
/// # Safety
/// Both matrices must hold the extent.
#[inline(always)]
pub(super) unsafe fn narrow<S: Simd>(
    simd: S,
    source: MatrixPtr,
    destination: MatrixPtr<u16>,
    extent: Extent,
) {
    for row in 0..extent.rows {
        let (from, to) = (source.at(row, 0), destination.at(row, 0));
        for_vectors!(S, extent.columns, |column, lanes| {
            // SAFETY: the lanes are within the extent.
            unsafe {
                let halves = simd.to_halves(simd.load_first(from.add(column), lanes));
                to.add(column)
                    .copy_from_nonoverlapping(halves.as_ptr(), lanes);
            }
        });
    }
}
