//! Microkernels for the sums over pairs of rows and columns that no GEMM microkernel has: products
//! of `f64` or of wide integers, and squared differences. Floats keep a tile of 6 rows in
//! registers. Integers, which are bound by their multiplications, go a row at a time.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use std::num::Wrapping;
use std::ops::{AddAssign, Mul};

use tachylite_ir::DType;

use crate::base::matrix::{AnyMatrixPtr, Extent, MatrixPtr};
use crate::simd::portable::Portable;
use crate::simd::{MAX_LANES, Simd, Vector};

/// The bytes of a panel's row that the widest tile takes. Any tile's width divides them.
pub const PANEL_BYTES: usize = 4 * MAX_LANES * size_of::<f32>();

const MR: usize = 6;

/// What is summed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Term {
    Product,
    SquaredDifference,
}

/// One step of a blocked loop, in elements of one compute type.
pub struct PairwiseArgs<'a> {
    pub term: Term,
    pub dtype: DType,
    /// The address of each row.
    pub rows: &'a [*const ()],
    /// A row for each element of those. Its rows and those of the sums have room for whole vectors.
    pub panel: AnyMatrixPtr,
    pub panel_extent: Extent,
    pub sums: AnyMatrixPtr,
}

/// Adds to the sums the terms of each row with each column of the panel.
///
/// # Safety
/// The arguments must be as they state. Only floats have squared differences, and `f32` only those.
#[inline(always)]
pub(super) unsafe fn pairwise<S: Simd>(simd: S, args: &PairwiseArgs<'_>) {
    // SAFETY: the contract is the same.
    unsafe {
        match (args.dtype, args.term) {
            // A narrower vector would not hold an `f64`.
            _ if const { S::LANES < 4 } => in_four_lanes(args),
            (DType::I32, _) => integers::<Wrapping<i32>>(args),
            (DType::I64, _) => integers::<Wrapping<i64>>(args),
            (DType::F32, _) => floats::<S, f32, true>(simd, args),
            (_, Term::SquaredDifference) => floats::<S, f64, true>(simd, args),
            (_, Term::Product) => floats::<S, f64, false>(simd, args),
        }
    }
}

/// # Safety
/// As for [`pairwise`].
#[inline(never)]
unsafe fn in_four_lanes(args: &PairwiseArgs<'_>) {
    // SAFETY: the contract is the same.
    unsafe { pairwise(Portable::<4>, args) }
}

/// A float that fills a vector's bits.
trait Float: Copy + From<i8> {
    fn splat<S: Simd>(self, simd: S) -> S::Vector;

    fn mul_add<S: Simd>(simd: S, operands: [S::Vector; 3]) -> S::Vector;
}

impl Float for f32 {
    #[inline(always)]
    fn splat<S: Simd>(self, simd: S) -> S::Vector {
        simd.splat(self)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(_: S, [left, right, addend]: [S::Vector; 3]) -> S::Vector {
        left.mul_add(right, addend)
    }
}

impl Float for f64 {
    #[inline(always)]
    fn splat<S: Simd>(self, simd: S) -> S::Vector {
        simd.splat_f64(self)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, [left, right, addend]: [S::Vector; 3]) -> S::Vector {
        simd.mul_add_f64(left, right, addend)
    }
}

/// # Safety
/// As for [`pairwise`], with elements of type `T`.
#[inline(always)]
unsafe fn floats<S: Simd, T: Float, const SQUARES: bool>(simd: S, args: &PairwiseArgs<'_>) {
    let lanes = size_of::<S::Vector>() / size_of::<T>();
    let mut left = 0;
    while left < args.panel_extent.columns {
        let vectors = (args.panel_extent.columns - left).div_ceil(lanes);
        // SAFETY: the vectors cover no more than the columns, filled up.
        left += lanes
            * unsafe {
                match vectors {
                    4.. if const { S::TILE_VECTORS > 2 } => {
                        strip::<S, T, SQUARES, 4>(simd, args, left)
                    }
                    2.. => strip::<S, T, SQUARES, 2>(simd, args, left),
                    _ => strip::<S, T, SQUARES, 1>(simd, args, left),
                }
            };
    }
}

/// Computes the tiles that start at a column, and gives their width in vectors.
///
/// # Safety
/// As for [`floats`], and the panel must have those vectors.
#[inline(always)]
unsafe fn strip<S: Simd, T: Float, const SQUARES: bool, const VECTORS: usize>(
    simd: S,
    args: &PairwiseArgs<'_>,
    left: usize,
) -> usize {
    let whole = args.rows.len() - args.rows.len() % MR;
    // SAFETY: the tiles cover the rows exactly.
    unsafe {
        for top in (0..whole).step_by(MR) {
            tile::<S, T, SQUARES, MR, VECTORS>(simd, args, top, left);
        }
        for top in whole..args.rows.len() {
            tile::<S, T, SQUARES, 1, VECTORS>(simd, args, top, left);
        }
    }
    VECTORS
}

/// # Safety
/// As for [`floats`], and the tile must lie within the sums.
#[inline(always)]
unsafe fn tile<S: Simd, T: Float, const SQUARES: bool, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    args: &PairwiseArgs<'_>,
    top: usize,
    left: usize,
) {
    let (panel, sums) = (args.panel.cast::<T>(), args.sums.cast::<T>());
    let vector_at = |matrix: MatrixPtr<T>, row: usize, vector: usize| {
        (matrix.at(row, left).cast::<f32>()).wrapping_add(vector * S::LANES)
    };
    let (one, minus_one) = (T::from(1).splat(simd), T::from(-1).splat(simd));
    let mut totals = [[simd.splat(0.0); VECTORS]; ROWS];
    // SAFETY: the caller vouches for the tile's rows and vectors.
    unsafe {
        let rows = args.rows[top..].as_ptr().cast::<[*const T; ROWS]>().read();
        for step in 0..args.panel_extent.rows {
            for row in 0..ROWS {
                let input = (*rows[row].add(step)).splat(simd);
                for vector in 0..VECTORS {
                    let mut factors = [input, simd.load(vector_at(panel, step, vector))];
                    if SQUARES {
                        factors = [T::mul_add(simd, [factors[1], minus_one, input]); 2];
                    }
                    let total = &mut totals[row][vector];
                    *total = T::mul_add(simd, [factors[0], factors[1], *total]);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let sum = vector_at(sums, top + row, vector);
                simd.store(
                    sum,
                    T::mul_add(simd, [totals[row][vector], one, simd.load(sum)]),
                );
            }
        }
    }
}

/// The compiler vectorises this as it can.
///
/// # Safety
/// As for [`pairwise`], with elements of type `T`.
#[inline(always)]
unsafe fn integers<T: Copy + AddAssign + Mul<Output = T>>(args: &PairwiseArgs<'_>) {
    const STEPS: usize = 4;
    let (panel, Extent { rows, columns }) = (args.panel.cast::<T>(), args.panel_extent);
    let whole = rows - rows % STEPS;
    for (row, &input) in args.rows.iter().enumerate() {
        let (input, sums) = (input.cast::<T>(), args.sums.cast::<T>().at(row, 0));
        // SAFETY: every element lies within the panel, the row or its sums.
        unsafe {
            let sums = std::slice::from_raw_parts_mut(sums, columns);
            for step in (0..whole).step_by(STEPS) {
                add_rows::<T, STEPS>(input.add(step), panel.from(step, 0), sums);
            }
            for step in whole..rows {
                add_rows::<T, 1>(input.add(step), panel.from(step, 0), sums);
            }
        }
    }
}

/// # Safety
/// There must be `ROWS` factors, and as many rows as long as the sums.
#[inline(always)]
unsafe fn add_rows<T: Copy + AddAssign + Mul<Output = T>, const ROWS: usize>(
    factors: *const T,
    rows: MatrixPtr<T>,
    sums: &mut [T],
) {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        let factors = factors.cast::<[T; ROWS]>().read();
        for (column, sum) in sums.iter_mut().enumerate() {
            for row in 0..ROWS {
                *sum += factors[row] * *rows.at(row, column);
            }
        }
    }
}
