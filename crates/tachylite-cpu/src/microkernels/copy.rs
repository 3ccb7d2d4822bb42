//! Copies between layouts: the loops that pack weights and load transposed operands.

use tachylite_ir::DType;

use crate::base::matrix::{AnyMatrixPtr, Extent, MatrixPtr};
use crate::simd::{MAX_LANES, SQUARE, Simd, Vector};

/// Transposes `N` rows into rows of `N` that have nothing between them, or with `SPLIT` the other
/// way. With constant strides the compiler shuffles whole vectors.
///
/// # Safety
/// There must be `len` elements in each of the `planes`, and `N` times as many at `interleaved`.
#[inline(always)]
unsafe fn interleave<T, const N: usize, const SPLIT: bool>(
    planes: MatrixPtr<T>,
    interleaved: *mut T,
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

/// Transposes a square of side [`MAX_LANES`] by perfect shuffles. Each rotates the bits of every
/// element's position by one, until the row's have changed places with the column's.
///
/// # Safety
/// Both matrices must hold the square.
#[inline(always)]
unsafe fn shuffle_square<T: Copy + Default>(source: MatrixPtr<T>, destination: MatrixPtr<T>) {
    let mut squares = [[[T::default(); MAX_LANES]; MAX_LANES]; 2];
    for (row, elements) in squares[0].iter_mut().enumerate() {
        // SAFETY: the row is within the square.
        *elements = unsafe { source.at(row, 0).cast::<[T; MAX_LANES]>().read_unaligned() };
    }
    let [mut from, mut to] = squares.each_mut().map(|square| square.as_flattened_mut());
    for _ in 0..MAX_LANES.ilog2() {
        let (low, high) = from.split_at(from.len() / 2);
        for ((pair, &low), &high) in to.as_chunks_mut().0.iter_mut().zip(low).zip(high) {
            *pair = [low, high];
        }
        (from, to) = (to, from);
    }
    for (row, elements) in from.as_chunks::<MAX_LANES>().0.iter().enumerate() {
        // SAFETY: the row is within the square.
        unsafe {
            destination
                .at(row, 0)
                .cast::<[T; MAX_LANES]>()
                .write(*elements)
        };
    }
}

/// Copies the transpose of `source`, whose size is `extent`, to `destination`.
///
/// # Safety
/// `source` must hold the extent and `destination` its transpose, and they must be disjoint.
#[inline(always)]
pub(super) unsafe fn transpose<S: Simd, T: Copy + Default>(
    simd: S,
    source: MatrixPtr<T>,
    destination: MatrixPtr<T>,
    extent: Extent,
) {
    let (Extent { rows, columns }, is_word) = (extent, size_of::<T>() == size_of::<f32>());
    // SAFETY: every square and element lies within the extent.
    unsafe {
        // Colours, complex numbers and the corners of boxes.
        match ((rows, destination.stride), (columns, source.stride)) {
            // The portable code of the narrowest vectors is not worth its size.
            _ if S::LANES < 4 => {}
            ((3, 3), _) => return interleave::<T, 3, false>(source, destination.start, columns),
            (_, (3, 3)) => return interleave::<T, 3, true>(destination, source.start, rows),
            _ if !is_word => {}
            ((2, 2), _) => return interleave::<T, 2, false>(source, destination.start, columns),
            ((4, 4), _) => return interleave::<T, 4, false>(source, destination.start, columns),
            (_, (2, 2)) => return interleave::<T, 2, true>(destination, source.start, rows),
            (_, (4, 4)) => return interleave::<T, 4, true>(destination, source.start, rows),
            _ => {}
        }
        // The last square of each axis overlaps the one before, so that no edge is ragged.
        let starts =
            |len: usize, side: usize| (0..len).step_by(side).map(move |at| at.min(len - side));
        // Shuffles pay where a row of their square fits a vector.
        if const { size_of::<[T; MAX_LANES]>() <= size_of::<S::Vector>() }
            && rows.min(columns) >= MAX_LANES
        {
            for top in starts(rows, MAX_LANES) {
                for left in starts(columns, MAX_LANES) {
                    shuffle_square(source.from(top, left), destination.from(left, top));
                }
            }
        } else if is_word && rows.min(columns) >= SQUARE {
            for top in starts(rows, SQUARE) {
                for left in starts(columns, SQUARE) {
                    let (from, to) = (
                        source.at(top, left).cast(),
                        destination.at(left, top).cast(),
                    );
                    simd.transpose_square(from, source.stride, to, destination.stride);
                }
            }
        } else {
            for row in 0..rows {
                for column in 0..columns {
                    *destination.at(column, row) = source.at(row, column).read_unaligned();
                }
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
            for_vectors!(S, extent.columns, |column, lanes| {
                // The last vector overlaps the one before.
                let column = column + lanes - S::LANES;
                let values = match dtype {
                    DType::BF16 => simd.load_bf16(from.add(column), S::LANES),
                    _ => simd.load_halves(from.add(column)),
                };
                simd.store(to.add(column), values);
            });
        }
    }
}

/// Copies rows of `f32` as `f16` or `bf16`.
///
/// # Safety
/// Both matrices must hold the extent. They must be disjoint, or have their rows start alike.
#[inline(always)]
pub(super) unsafe fn narrow<S: Simd>(
    simd: S,
    dtype: DType,
    source: MatrixPtr,
    destination: MatrixPtr<u16>,
    extent: Extent,
) {
    for row in 0..extent.rows {
        let (from, to) = (source.at(row, 0), destination.at(row, 0));
        for_vectors!(S, extent.columns, |column, lanes| {
            // SAFETY: the lanes are within the extent.
            unsafe {
                let (value, to) = (simd.load_first(from.add(column), lanes), to.add(column));
                match dtype {
                    DType::BF16 => simd.store_bf16(to, lanes, value),
                    _ => to.copy_from_nonoverlapping(simd.to_halves(value).as_ptr(), lanes),
                }
            }
        });
    }
}

/// Makes each two rows of `f32` or `bf16` one row of words, which hold two `bf16` with the upper
/// row's lowest. An odd last row is paired with zeros.
///
/// # Safety
/// `source` must hold the extent, and `words` half its rows. They must be disjoint, unless they are
/// the same matrix of `f32`.
#[inline(always)]
pub(super) unsafe fn pair_rows<S: Simd>(
    simd: S,
    dtype: DType,
    source: AnyMatrixPtr,
    words: MatrixPtr,
    extent: Extent,
) {
    let low_half = simd.splat(f32::from_bits(0xffff));
    for top in (0..extent.rows).step_by(2) {
        for_vectors!(S, extent.columns, |column, lanes| {
            let mut pair = [simd.splat(0.0); 2];
            // SAFETY: the lanes are within the extent.
            unsafe {
                for (row, values) in [top, top + 1].into_iter().zip(&mut pair) {
                    *values = match dtype {
                        _ if row == extent.rows => continue,
                        DType::BF16 => simd.load_bf16(source.cast().at(row, column), lanes),
                        _ => {
                            (simd.load_first(source.cast().at(row, column), lanes)).round_to_bf16()
                        }
                    };
                }
                let both = pair[0].shift_right(16).and(low_half).xor(pair[1]);
                simd.store_first(words.at(top / 2, column), lanes, both);
            }
        });
    }
}
