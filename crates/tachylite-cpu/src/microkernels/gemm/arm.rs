//! GEMM microkernels for Arm's dot-product and matrix instructions, 6 rows by 16 columns.
//!
//! Both operands are packed, and a step takes two words along K. A vector of the LHS is those words
//! of two rows. With two vectors of the RHS it updates two vectors of sums: 2 rows by 4 columns.
//! The instructions are in assembly, since Rust's intrinsics for them are not stable.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use std::any::Any;
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use tachylite_ir::DType;

use super::interface::GemmMicrokernel;
use super::spec::GemmSpec;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::{aligned_pieces, pieces};
use crate::microkernels::args::{Indirection, TileArgs};
use crate::microkernels::tile::Prefetcher;
use crate::simd::neon::{F32x4, Neon};
use crate::simd::{Simd, Vector};

const MR: usize = 6;
const LANES: usize = Neon::LANES;

/// The words along K in a step.
const STEP: usize = 2;

/// Its operands are both signed. So packing takes 128 from the input, and the sums start from 128
/// times those of their columns. Each vector of sums is one row, and the RHS is rows of words.
const SDOT: u8 = 0;
// For these two, a vector of the RHS is two columns, and one of sums is 2 rows by 2 columns.
const USMMLA: u8 = 1;
const BFMMLA: u8 = 2;

/// In each byte: −128, or what turns a `u8` into an `i8` that is 128 less.
const SIGN_BITS: f32 = f32::from_bits(0x8080_8080);

struct Arm<const OP: u8>(Neon);

pub(super) fn detect(simd: impl Simd) -> Vec<Box<dyn GemmMicrokernel>> {
    let mut found = Vec::<Box<dyn GemmMicrokernel>>::new();
    let Some(&neon) = (&simd as &dyn Any).downcast_ref::<Neon>() else {
        return found;
    };
    // Apple's cores have the matrix instructions, but issue them too seldom to gain.
    let gains = cfg!(not(target_vendor = "apple"));
    if gains && is_aarch64_feature_detected!("bf16") {
        found.push(Box::new(Arm::<BFMMLA>(neon)));
    }
    if gains && is_aarch64_feature_detected!("i8mm") {
        found.push(Box::new(Arm::<USMMLA>(neon)));
    } else if is_aarch64_feature_detected!("dotprod") {
        found.push(Box::new(Arm::<SDOT>(neon)));
    }
    found
}

impl<const OP: u8> GemmMicrokernel for Arm<OP> {
    fn spec(&self) -> &'static GemmSpec {
        &const {
            let (lhs, rhs, accumulator, k_step, rate) = match OP {
                SDOT => (DType::U8, DType::I8, DType::I32, 8, 400),
                USMMLA => (DType::U8, DType::I8, DType::I32, 8, 700),
                _ => (DType::BF16, DType::BF16, DType::F32, 4, 300),
            };
            GemmSpec {
                lhs,
                rhs,
                accumulator,
                mr: MR,
                nr: 4 * LANES,
                n_step: LANES,
                k_step,
                lhs_interleave: Some(k_step),
                rhs_interleave: if OP == SDOT { k_step / STEP } else { k_step },
                saturates: false,
                rate,
            }
        }
    }

    unsafe fn run(&self, args: &TileArgs) {
        // SAFETY: the contract is the same, and each width gets its own number of vectors.
        unsafe {
            match args.extent.columns.div_ceil(LANES) {
                1 => self.tiles::<1>(args),
                2 => self.tiles::<2>(args),
                3 => self.tiles::<3>(args),
                _ => self.tiles::<4>(args),
            }
        }
    }

    unsafe fn pack_lhs(&self, input: Indirection, per_tap: usize, block: &Block, panels: *mut f32) {
        let (simd, depth) = (self.0, block.columns.len());
        let flip = simd.splat(if OP == SDOT { SIGN_BITS } else { 0.0 });
        for rows in pieces(0..block.rows.len(), STEP) {
            let (panel, within) = (rows.start / MR, rows.start % MR);
            let start = panel * MR * depth.next_multiple_of(STEP) + within * STEP;
            // Where the first of the two rows has a word. The second has its own a step later.
            let place = |k: usize| panels.wrapping_add(start + k / STEP * MR * STEP + k % STEP);
            // SAFETY: each word is read within a tap of the block, and written within its panel.
            unsafe {
                if depth % STEP == 1 {
                    simd.store(place(depth - 1), simd.splat(0.0));
                }
                for words in aligned_pieces(block.columns.clone(), per_tap.max(1)) {
                    let [mut upper, mut lower] = [rows.start, rows.end - 1].map(|row| {
                        let tap = *input
                            .table
                            .at(words.start / per_tap, block.rows.start + row);
                        tap.add(input.offset + words.start % per_tap)
                    });
                    let mut k = words.start - block.columns.start;
                    let end = k + words.len();
                    while k < end {
                        let len = if k.is_multiple_of(STEP) && k + LANES <= end {
                            let [first, second] =
                                zip_halves(simd.load(upper).xor(flip), simd.load(lower).xor(flip));
                            simd.store(place(k), first);
                            simd.store(place(k + STEP), second);
                            LANES
                        } else {
                            simd.store_first(place(k), 1, simd.load_first(upper, 1).xor(flip));
                            let second = place(k).add(STEP);
                            simd.store_first(second, 1, simd.load_first(lower, 1).xor(flip));
                            1
                        };
                        (k, upper, lower) = (k + len, upper.add(len), lower.add(len));
                    }
                }
            }
        }
    }

    unsafe fn pack_rhs(&self, matrix: MatrixPtr, extent: Extent, panel: *mut f32) {
        let simd = self.0;
        let panel = MatrixPtr::dense(panel, extent.columns.next_multiple_of(LANES));
        for k in (0..extent.rows).step_by(STEP) {
            for_vectors!(Neon, extent.columns, |column, lanes| {
                // SAFETY: the lanes are read within the extent, and written within their step.
                unsafe {
                    let first = simd.load_first(matrix.at(k, column), lanes);
                    let second = match k + 1 < extent.rows {
                        true => simd.load_first(matrix.at(k + 1, column), lanes),
                        false => simd.splat(0.0),
                    };
                    if OP == SDOT {
                        simd.store(panel.at(k, column), first);
                        simd.store(panel.at(k + 1, column), second);
                    } else {
                        let columns = vzipq_f32(first.0, second.0);
                        simd.store(panel.at(k, STEP * column), F32x4(columns.0));
                        simd.store(panel.at(k, STEP * column + LANES), F32x4(columns.1));
                    }
                }
            });
        }
    }
}

impl<const OP: u8> Arm<OP> {
    /// # Safety
    /// As for [`GemmMicrokernel::run`], and the extent must be `VECTORS` wide.
    unsafe fn tiles<const VECTORS: usize>(&self, args: &TileArgs) {
        macro_rules! with_feature {
            ($feature:literal) => {{
                #[target_feature(enable = $feature)]
                unsafe fn enabled<const OP: u8, const VECTORS: usize>(simd: Neon, args: &TileArgs) {
                    // SAFETY: the contract is the same.
                    unsafe { all_tiles::<OP, VECTORS>(simd, args) }
                }
                // SAFETY: `detect` found the feature.
                unsafe { enabled::<OP, VECTORS>(self.0, args) }
            }};
        }
        if const { OP == SDOT } {
            with_feature!("dotprod")
        } else if const { OP == USMMLA } {
            with_feature!("i8mm")
        } else {
            with_feature!("bf16")
        }
    }
}

/// # Safety
/// As for [`Arm::tiles`].
#[inline(always)]
unsafe fn all_tiles<const OP: u8, const VECTORS: usize>(simd: Neon, args: &TileArgs) {
    let (rows, zero) = (args.extent.rows, simd.splat(0.0));
    let mut prefetcher = Prefetcher::new(args, rows.div_ceil(MR), VECTORS * LANES);
    let mut start = [zero; VECTORS];
    // SAFETY: the steps are within the depth, and the tiles cover the rows.
    unsafe {
        if const { OP == SDOT } {
            let mut sums = [[zero; 2]; VECTORS];
            for k in (0..args.depth).step_by(STEP) {
                for vector in 0..VECTORS {
                    let weights = weights::<OP, VECTORS>(simd, args, k, vector);
                    multiply::<OP>(&mut sums[vector], simd.splat(SIGN_BITS), weights);
                }
            }
            start = sums.map(|[sum, _]| zero.integer_sub(sum));
        }
        for top in (0..rows).step_by(MR) {
            match rows - top {
                1 | 2 => tile::<OP, 1, VECTORS>(simd, args, top, start, &mut prefetcher),
                _ => tile::<OP, { MR / 2 }, VECTORS>(simd, args, top, start, &mut prefetcher),
            }
        }
    }
}

/// Computes up to `PAIRS` pairs of rows from `top` down, with each column's sums from `start`.
///
/// # Safety
/// As for [`Arm::tiles`], and `top` must be the first row of a panel.
#[inline(always)]
unsafe fn tile<const OP: u8, const PAIRS: usize, const VECTORS: usize>(
    simd: Neon,
    args: &TileArgs,
    top: usize,
    start: [F32x4; VECTORS],
    prefetcher: &mut Prefetcher,
) {
    let mut sums = [start.map(|start| [start; 2]); PAIRS];
    // SAFETY: a panel has room for all its rows, and only lanes within the extent are written.
    unsafe {
        let panel = *args.taps.table.at(0, top);
        for k in (0..args.depth).step_by(STEP) {
            simd.prefetch(prefetcher.address);
            prefetcher.address = prefetcher.address.wrapping_add(prefetcher.step);
            let mut inputs = [simd.splat(0.0); PAIRS];
            for pair in 0..PAIRS {
                inputs[pair] = simd.load(panel.add(k * MR + pair * LANES));
            }
            for vector in 0..VECTORS {
                let weights = weights::<OP, VECTORS>(simd, args, k, vector);
                for pair in 0..PAIRS {
                    multiply::<OP>(&mut sums[pair][vector], inputs[pair], weights);
                }
            }
        }
        // Indexing the sums by a variable would keep them out of registers all along.
        let by_row = sums.map(|sums| match OP {
            SDOT => sums,
            _ => sums.map(|[left, right]| zip_halves(left, right)),
        });
        for row in top..args.extent.rows.min(top + 2 * PAIRS) {
            for (vector, sums) in by_row[(row - top) / 2].iter().enumerate() {
                let (mut sum, column) = (sums[row % 2], vector * LANES);
                let (lanes, post_ops) = (LANES.min(args.extent.columns - column), &args.post_ops);
                if OP == BFMMLA {
                    if let Some(residual) = post_ops.bf16_residual {
                        sum = sum + simd.load_bf16(residual.at(row, column), lanes);
                    }
                    sum = post_ops.apply(simd, sum, (row, column), lanes);
                    if let Some(output) = post_ops.bf16_output {
                        simd.store_bf16(output.at(row, column), lanes, sum);
                        continue;
                    }
                } else if let Some(initial) = post_ops.initial {
                    sum = sum.integer_add(simd.load_first(initial.at(row, column), lanes));
                }
                simd.store_first(post_ops.output.at(row, column), lanes, sum);
            }
        }
    }
}

/// The step from word `k` on, of four columns of the RHS.
///
/// # Safety
/// The step must be within the depth, and the panel `VECTORS` wide.
#[inline(always)]
unsafe fn weights<const OP: u8, const VECTORS: usize>(
    simd: Neon,
    args: &TileArgs,
    k: usize,
    vector: usize,
) -> [F32x4; 2] {
    let (first, second) = match OP {
        SDOT => (vector, VECTORS + vector),
        _ => (2 * vector, 2 * vector + 1),
    };
    let at = |vector: usize| {
        args.weights
            .start
            .wrapping_add((k * VECTORS + vector) * LANES)
    };
    // SAFETY: a step has twice `VECTORS` vectors.
    unsafe { [simd.load(at(first)), simd.load(at(second))] }
}

/// The low halves of two vectors, and their high halves.
#[inline(always)]
fn zip_halves(first: F32x4, second: F32x4) -> [F32x4; 2] {
    // SAFETY: a vector exists only where NEON does.
    unsafe {
        let low = vcombine_f32(vget_low_f32(first.0), vget_low_f32(second.0));
        let high = vcombine_f32(vget_high_f32(first.0), vget_high_f32(second.0));
        [F32x4(low), F32x4(high)]
    }
}

/// Adds one step of two rows by four columns.
///
/// # Safety
/// The processor must have the instruction.
#[inline(always)]
unsafe fn multiply<const OP: u8>(sums: &mut [F32x4; 2], input: F32x4, weights: [F32x4; 2]) {
    macro_rules! run {
        ($feature:literal: $($instruction:literal),*) => {{
            #[inline]
            #[target_feature(enable = $feature)]
            fn enabled(sums: &mut [F32x4; 2], input: F32x4, weights: [F32x4; 2]) {
                // SAFETY: the instructions are enabled, and touch only these registers.
                unsafe {
                    asm!(
                        $($instruction,)*
                        sums0 = inout(vreg) sums[0].0,
                        sums1 = inout(vreg) sums[1].0,
                        input = in(vreg) input.0,
                        weights0 = in(vreg) weights[0].0,
                        weights1 = in(vreg) weights[1].0,
                        options(pure, nomem, nostack, preserves_flags),
                    );
                }
            }
            // SAFETY: the caller vouches for the feature.
            unsafe { enabled(sums, input, weights) }
        }};
    }
    match OP {
        SDOT => run!("dotprod":
            "sdot {sums0:v}.4s, {weights0:v}.16b, {input:v}.4b[0]",
            "sdot {sums1:v}.4s, {weights0:v}.16b, {input:v}.4b[2]",
            "sdot {sums0:v}.4s, {weights1:v}.16b, {input:v}.4b[1]",
            "sdot {sums1:v}.4s, {weights1:v}.16b, {input:v}.4b[3]"
        ),
        USMMLA => run!("i8mm":
            "usmmla {sums0:v}.4s, {input:v}.16b, {weights0:v}.16b",
            "usmmla {sums1:v}.4s, {input:v}.16b, {weights1:v}.16b"
        ),
        _ => run!("bf16":
            "bfmmla {sums0:v}.4s, {input:v}.8h, {weights0:v}.8h",
            "bfmmla {sums1:v}.4s, {input:v}.8h, {weights1:v}.8h"
        ),
    }
}
