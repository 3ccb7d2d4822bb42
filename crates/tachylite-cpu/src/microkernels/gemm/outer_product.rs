//! GEMM microkernels for plain SIMD, 6 rows by 2 or 4 vectors. Each step along K is an outer
//! product: a word of every input row is broadcast, and meets a row of the RHS panel. The input is
//! read in place, through the indirection buffer.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use tachylite_ir::DType;

use super::interface::GemmMicrokernel;
use super::spec::GemmSpec;
use crate::base::matrix::{Extent, MatrixPtr};
use crate::microkernels::args::TileArgs;
use crate::microkernels::tile::{Accumulate, Prefetcher, Tap, UNROLL, tile};
use crate::simd::{Simd, Vector};

/// Six row pointers fit the general registers of x86-64, and six rows of accumulators take three
/// quarters of the vector registers.
const MR: usize = 6;

// The instructions that multiply a word of the input by a vector of weights.
const F32_FMA: u8 = 0;
/// Bytes that are widened to `i16` multiply without saturating on any processor.
const I16_DOT: u8 = 1;
const U8I8_DOT: u8 = 2;
const U8I8_SATURATING: u8 = 3;
/// The even bytes and then the odd ones, as `i16`s. It is exact, and slower by a third or more.
const U8I8_WIDENING: u8 = 4;
const BF16_DOT: u8 = 5;

const fn sums_floats(dot: u8) -> bool {
    dot == F32_FMA || dot == BF16_DOT
}

struct OuterProduct<S, const DOT: u8>(S);

pub(super) fn detect<S: Simd>(simd: S) -> Vec<Box<dyn GemmMicrokernel>> {
    let mut found = Vec::<Box<dyn GemmMicrokernel>>::new();
    if const { S::MAY_HAVE_DOT_BF16 } && simd.has_dot_bf16() {
        found.push(Box::new(OuterProduct::<S, BF16_DOT>(simd)));
    }
    if const { S::MAY_HAVE_DOT_U8I8 } && simd.has_dot_u8i8() {
        found.push(Box::new(OuterProduct::<S, U8I8_DOT>(simd)));
    } else if const { S::HAS_SATURATING_DOT } {
        found.push(Box::new(OuterProduct::<S, U8I8_SATURATING>(simd)));
        found.push(Box::new(OuterProduct::<S, U8I8_WIDENING>(simd)));
    }
    found.push(Box::new(OuterProduct::<S, I16_DOT>(simd)));
    found.push(Box::new(OuterProduct::<S, F32_FMA>(simd)));
    found
}

impl<S: Simd, const DOT: u8> GemmMicrokernel for OuterProduct<S, DOT> {
    fn spec(&self) -> &'static GemmSpec {
        &const {
            let (lhs, rhs, accumulator, k_step, rate) = match DOT {
                F32_FMA => (DType::F32, DType::F32, DType::F32, 1, 100),
                BF16_DOT => (DType::BF16, DType::BF16, DType::F32, 2, 200),
                I16_DOT => (DType::I16, DType::I16, DType::I32, 2, 100),
                U8I8_DOT => (DType::U8, DType::I8, DType::I32, 4, 400),
                U8I8_SATURATING => (DType::U8, DType::I8, DType::I32, 4, 140),
                _ => (DType::U8, DType::I8, DType::I32, 4, 80),
            };
            GemmSpec {
                lhs,
                rhs,
                accumulator,
                mr: MR,
                nr: S::TILE_VECTORS * S::LANES,
                n_step: S::LANES,
                k_step,
                lhs_interleave: None,
                rhs_interleave: k_step,
                saturates: DOT == U8I8_SATURATING,
                rate,
            }
        }
    }

    unsafe fn run(&self, args: &TileArgs) {
        let Extent { rows, columns } = args.extent;
        let (tiles, vectors) = (rows.div_ceil(MR), columns.div_ceil(S::LANES));
        let stacks = match DOT {
            // Rows are shared evenly among the tiles, since a tile of one or two rows has too few
            // independent sums to keep the multipliers busy.
            F32_FMA | BF16_DOT => [
                (rows / tiles + 1, rows % tiles),
                (rows / tiles, tiles - rows % tiles),
            ],
            // Integers make do with two heights, which saves compiling the other four.
            _ => [(MR, rows / MR), (1, rows % MR)],
        };
        let mut prefetcher = Prefetcher::new(args, tiles, vectors * S::LANES);
        let mut top = 0;
        for (height, count) in stacks {
            if count > 0 {
                let stack = match vectors {
                    1 => stack_of::<S, DOT, 1>(height),
                    3 if const { S::TILE_VECTORS > 2 } => stack_of::<S, DOT, 3>(height),
                    4 if const { S::TILE_VECTORS > 2 } => stack_of::<S, DOT, 4>(height),
                    _ => stack_of::<S, DOT, 2>(height),
                };
                // SAFETY: the two stacks cover the rows exactly, and `detect` found the
                // instruction.
                unsafe { stack(self.0, args, top, count, &mut prefetcher) };
                top += height * count;
            }
        }
    }
}

/// Computes some tiles of one shape, each below the last.
type Stack<S> = unsafe fn(S, &TileArgs, usize, usize, &mut Prefetcher);

fn stack_of<S: Simd, const DOT: u8, const VECTORS: usize>(height: usize) -> Stack<S> {
    match height {
        1 => stack::<S, DOT, 1, VECTORS>,
        2 if const { sums_floats(DOT) } => stack::<S, DOT, 2, VECTORS>,
        3 if const { sums_floats(DOT) } => stack::<S, DOT, 3, VECTORS>,
        4 if const { sums_floats(DOT) } => stack::<S, DOT, 4, VECTORS>,
        5 if const { sums_floats(DOT) } => stack::<S, DOT, 5, VECTORS>,
        _ => stack::<S, DOT, MR, VECTORS>,
    }
}

/// Computes `count` tiles of one shape, from row `top` down.
///
/// # Safety
/// As for [`GemmMicrokernel::run`], and the tiles must lie within the block and span its width.
unsafe fn stack<S: Simd, const DOT: u8, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    args: &TileArgs,
    top: usize,
    count: usize,
    prefetcher: &mut Prefetcher,
) {
    let body = inlined(
        #[inline(always)]
        || {
            // Restating the stride as a constant turns the weights' addresses into immediates.
            let weights = MatrixPtr::dense(args.weights.start, VECTORS * S::LANES);
            let args = TileArgs { weights, ..*args };
            let last_lanes = args.extent.columns - (VECTORS - 1) * S::LANES;
            let mut ahead = *prefetcher;
            for index in 0..count {
                let corner = (top + index * ROWS, 0);
                // SAFETY: the caller vouches for these tiles.
                unsafe {
                    tile::<S, OuterProducts<DOT>, ROWS, VECTORS>(
                        simd, &args, corner, last_lanes, &mut ahead,
                    )
                };
            }
            *prefetcher = ahead;
        },
    );
    if const { DOT == U8I8_DOT } {
        // SAFETY: the caller vouches for the processor.
        unsafe { simd.vectorize_dot_u8i8(body) }
    } else if const { DOT == BF16_DOT } {
        // SAFETY: the caller vouches for the processor.
        unsafe { simd.vectorize_dot_bf16(body) }
    } else {
        simd.vectorize(body)
    }
}

/// Only a closure that is an argument may have attributes.
#[inline(always)]
fn inlined<F: FnOnce()>(body: F) -> F {
    body
}

/// Each input row has `depth` words, and each word meets a row of weights.
#[derive(Clone, Copy)]
struct OuterProducts<const DOT: u8>;

impl<const DOT: u8> Accumulate for OuterProducts<DOT> {
    const TAKES_BF16: bool = DOT == BF16_DOT;

    #[inline(always)]
    unsafe fn tap<S: Simd, const ROWS: usize, const VECTORS: usize>(
        simd: S,
        sums: &mut [[S::Vector; VECTORS]; ROWS],
        tap: Tap<ROWS>,
        prefetcher: &mut Prefetcher,
    ) {
        let mut step = 0;
        if const { sums_floats(DOT) && ROWS == 1 } {
            // One row has too few sums to hide the latency of a multiply-add, so each step of an
            // iteration gets its own.
            let mut chains = [[[simd.splat(0.0); VECTORS]; ROWS]; UNROLL];
            while step < tap.depth / UNROLL * UNROLL {
                for chain in &mut chains {
                    // SAFETY: `step` is less than the depth.
                    unsafe { outer_product::<S, DOT, ROWS, VECTORS>(&tap, simd, chain, step) };
                    step += 1;
                }
            }
            for chain in chains {
                for vector in 0..VECTORS {
                    sums[0][vector] = sums[0][vector] + chain[0][vector];
                }
            }
        }
        while step < tap.depth / UNROLL * UNROLL {
            for _ in 0..Prefetcher::per_iteration(VECTORS * S::LANES) {
                simd.prefetch(prefetcher.address);
                prefetcher.address = prefetcher.address.wrapping_add(prefetcher.step);
            }
            // SAFETY: all four steps are less than the depth.
            unsafe {
                outer_product::<S, DOT, ROWS, VECTORS>(&tap, simd, sums, step);
                outer_product::<S, DOT, ROWS, VECTORS>(&tap, simd, sums, step + 1);
                outer_product::<S, DOT, ROWS, VECTORS>(&tap, simd, sums, step + 2);
                outer_product::<S, DOT, ROWS, VECTORS>(&tap, simd, sums, step + 3);
            }
            step += UNROLL;
        }
        for step in step..tap.depth {
            // SAFETY: `step` is less than the depth.
            unsafe { outer_product::<S, DOT, ROWS, VECTORS>(&tap, simd, sums, step) };
        }
    }
}

/// # Safety
/// `step` must be less than the depth, and the input rows that long. The processor must have
/// the instruction.
#[inline(always)]
unsafe fn outer_product<S: Simd, const DOT: u8, const ROWS: usize, const VECTORS: usize>(
    tap: &Tap<ROWS>,
    simd: S,
    sums: &mut [[S::Vector; VECTORS]; ROWS],
    step: usize,
) {
    // SAFETY: the caller vouches for `step`.
    unsafe {
        if const { DOT == U8I8_WIDENING } {
            half_product::<S, 0, ROWS, VECTORS>(tap, simd, sums, step);
            return half_product::<S, 1, ROWS, VECTORS>(tap, simd, sums, step);
        }
        let weights = tap.weights::<S, VECTORS>(simd, step);
        for row in 0..ROWS {
            let input = simd.splat(tap.inputs[row].add(step).read_unaligned());
            for vector in 0..VECTORS {
                let (sum, weights) = (sums[row][vector], weights[vector]);
                sums[row][vector] = match DOT {
                    F32_FMA => input.mul_add(weights, sum),
                    BF16_DOT => simd.dot_bf16(sum, input, weights),
                    I16_DOT => sum.dot_i16(input, weights),
                    U8I8_DOT => simd.dot_u8i8(sum, input, weights),
                    _ => simd.saturating_dot_u8i8(sum, input, weights),
                };
            }
        }
    }
}

/// The outer product of the even bytes of a step, or of the odd ones.
///
/// # Safety
/// As for [`outer_product`].
#[inline(always)]
unsafe fn half_product<S: Simd, const HALF: usize, const ROWS: usize, const VECTORS: usize>(
    tap: &Tap<ROWS>,
    simd: S,
    sums: &mut [[S::Vector; VECTORS]; ROWS],
    step: usize,
) {
    // SAFETY: the caller vouches for `step`.
    unsafe {
        let mut weights = tap.weights::<S, VECTORS>(simd, step);
        for vector in &mut weights {
            *vector = simd.split_bytes(*vector, true)[HALF];
        }
        for row in 0..ROWS {
            let input = simd.splat(tap.inputs[row].add(step).read_unaligned());
            let input = simd.split_bytes(input, false)[HALF];
            for vector in 0..VECTORS {
                sums[row][vector] = sums[row][vector].dot_i16(input, weights[vector]);
            }
        }
    }
}
