//! GEMV for 4-bit weights, with the input quantised on the fly for the integer dot product
//! instructions.
//!
//! Turning each weight into a float takes longer than fetching it. So the row is turned into
//! integers instead: each run of it is scaled to 24 bits, as many as an `f32` has, and cut into
//! three signed *limbs* of a byte each. A limb meets 32 or 64 weights in one instruction.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use super::args::PostOps;
use super::compressed::{Compressed, Gemv, advance, gemv_panels};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

const LIMBS: usize = 3;

/// The steps in a word of weights.
const WORD: usize = 8;

/// The most steps whose products are summed in 16 bits: `32 / 2 * 15 * 128 < 2^15`.
const LONGEST_RUN: usize = 32;

/// What the largest magnitude of a run is scaled to. Three signed limbs reach 8,355,711.
const PEAK: f32 = 8e6;

/// A run starts with the value of its unit, and the sum of its integers.
const HEADER: usize = 2;

/// The most words that the limbs of a row take.
pub const fn limbs_len(depth: usize) -> usize {
    depth + depth / WORD * HEADER
}

/// Writes the limbs of a row: for each word of weights and each limb, a word for the even steps
/// and one for the odd. Returns false if the row has values that cannot be scaled.
///
/// # Safety
/// `row` must have `depth` elements, a whole number of blocks, and `limbs` room for them.
#[inline(always)]
pub(super) unsafe fn write_limbs<S: Simd>(
    simd: S,
    form: Compressed,
    row: *const f32,
    depth: usize,
    mut limbs: *mut f32,
) -> bool {
    let (run, zero) = (form.block.min(LONGEST_RUN), simd.splat(0.0));
    let mut is_finite = true;
    for start in (0..depth).step_by(run) {
        let (mut peaks, mut sums, mut integers) = (zero, zero, [0_u32; LONGEST_RUN]);
        // SAFETY: the run is within the row, and there is room for its header and its words.
        unsafe {
            for_vectors!(S, run, |step, lanes| {
                peaks = peaks.clamp_min(simd.load_first(row.add(start + step), lanes).abs());
            });
            let peak = simd.to_array(simd.reduce_max(peaks))[0];
            let factor = simd.splat(if peak == 0.0 { 0.0 } else { PEAK / peak });
            for_vectors!(S, run, |step, lanes| {
                let scaled = (simd.load_first(row.add(start + step), lanes) * factor).round();
                simd.store(
                    integers.as_mut_ptr().add(step).cast(),
                    scaled.float_to_integer(),
                );
                sums = sums + scaled;
            });
            let sum = simd.to_array(simd.reduce_sum(sums))[0];
            is_finite &= sum.is_finite();
            limbs.cast::<[f32; HEADER]>().write([peak / PEAK, sum]);
            limbs = limbs.add(HEADER);
            for word in &integers.as_chunks().0[..run / WORD] {
                limbs.cast::<[u8; 4 * WORD]>().write(by_limb(*word));
                limbs = limbs.add(WORD);
            }
        }
    }
    is_finite
}

#[inline(always)]
fn by_limb(integers: [u32; WORD]) -> [u8; 4 * WORD] {
    const HALVES: u32 = 0x0080_8080;
    let bytes = integers.map(|integer| (integer.wrapping_add(HALVES) ^ HALVES).to_le_bytes());
    std::array::from_fn(|at| bytes[at % 4 * 2 + at / 4 % 2][at / 8])
}

/// Multiplies a row, given as limbs, by consecutive panels of nibbles.
///
/// # Safety
/// As for [`gemv_panels`]. There must be [`Simd::madd_u8i8`], and [`write_limbs`] must have
/// succeeded.
#[inline(always)]
pub(super) unsafe fn gemv_int4<S: Simd>(
    simd: S,
    form: Compressed,
    limbs: *const f32,
    panels: *const f32,
    size: Extent,
    post_ops: &PostOps,
) {
    let depth = size.rows;
    // SAFETY: the contract is the same, and the dot product is used only where there is one.
    unsafe {
        if simd.has_dot_u8i8() {
            let gemv = Limbs::<true> { form, limbs, depth };
            simd.vectorize_dot_u8i8(
                #[inline(always)]
                || gemv_panels(simd, gemv, form, panels, size, post_ops),
            );
        } else if const { S::HAS_MADD_U8I8 } {
            gemv_panels(
                simd,
                Limbs::<false> { form, limbs, depth },
                form,
                panels,
                size,
                post_ops,
            );
        }
    }
}

/// A row whose limbs go through [`Simd::dot_u8i8`], or else [`Simd::madd_u8i8`].
#[derive(Clone, Copy)]
struct Limbs<const HAS_DOT: bool> {
    form: Compressed,
    limbs: *const f32,
    depth: usize,
}

impl<const HAS_DOT: bool> Gemv for Limbs<HAS_DOT> {
    #[inline(always)]
    unsafe fn vectors<S: Simd, const VECTORS: usize>(
        self,
        simd: S,
        mut words: MatrixPtr,
    ) -> [S::Vector; VECTORS] {
        let Self {
            form,
            mut limbs,
            depth,
        } = self;
        let (run, zero) = (form.block.min(LONGEST_RUN), simd.splat(0.0));
        let (mut totals, runs) = ([zero; VECTORS], form.block / run);
        // SAFETY: the limbs and the panel advance together, a run at a time.
        unsafe {
            for _ in 0..depth / form.block {
                let headers = words;
                words = advance::<S, VECTORS>(simd, words, form.headers());
                for _ in 0..runs {
                    let [unit, inputs] = limbs.cast::<[f32; HEADER]>().read();
                    limbs = limbs.add(HEADER);
                    let mut sums = [[zero; LIMBS]; VECTORS];
                    for _ in 0..run / WORD {
                        add_word::<S, HAS_DOT, VECTORS>(simd, &mut sums, limbs, words.start);
                        limbs = limbs.add(WORD);
                        words = advance::<S, VECTORS>(simd, words, 1);
                    }
                    for vector in 0..VECTORS {
                        let mut offset = simd.splat(-8.0);
                        if form.has_offsets {
                            offset = offset + simd.load(headers.at(1, vector * S::LANES));
                        }
                        let sum =
                            combine::<S, HAS_DOT>(simd, sums[vector], offset * simd.splat(inputs));
                        let scale = simd.load(headers.at(0, vector * S::LANES));
                        totals[vector] = (sum * simd.splat(unit)).mul_add(scale, totals[vector]);
                    }
                }
            }
        }
        totals
    }
}

/// Adds the products of eight steps.
///
/// # Safety
/// There must be limbs for a word, and `VECTORS` vectors of words. `HAS_DOT` needs its
/// instructions.
#[inline(always)]
unsafe fn add_word<S: Simd, const HAS_DOT: bool, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::Vector; LIMBS]; VECTORS],
    limbs: *const f32,
    words: *const f32,
) {
    let low_nibbles = simd.splat(f32::from_bits(0x0f0f_0f0f));
    for parity in 0..2 {
        for vector in 0..VECTORS {
            // SAFETY: the caller vouches for the memory and the instructions.
            unsafe {
                let word = simd.load(words.add(vector * S::LANES));
                let codes = word.shift_right(4 * parity as u32).and(low_nibbles);
                for limb in 0..LIMBS {
                    let (sum, input) = (
                        sums[vector][limb],
                        simd.splat(*limbs.add(2 * limb + parity)),
                    );
                    sums[vector][limb] = match HAS_DOT {
                        true => simd.dot_u8i8(sum, codes, input),
                        false => simd.madd_u8i8(sum, codes, input),
                    };
                }
            }
        }
    }
}

/// `start` plus the sums of the limbs, each in its place.
#[inline(always)]
fn combine<S: Simd, const HAS_DOT: bool>(
    simd: S,
    [low, middle, high]: [S::Vector; LIMBS],
    start: S::Vector,
) -> S::Vector {
    let lower = if HAS_DOT {
        (middle.integer_to_float()).mul_add(simd.splat(256.0), low.integer_to_float())
    } else {
        let [ones, places] = [0x0001_0001, 0x0100_0100].map(f32::from_bits);
        let low = simd.splat(0.0).dot_i16(low, simd.splat(ones));
        low.dot_i16(middle, simd.splat(places)).integer_to_float()
    };
    let high = match HAS_DOT {
        true => high,
        false => (simd.splat(0.0)).dot_i16(high, simd.splat(f32::from_bits(0x0001_0001))),
    };
    high.integer_to_float().mul_add(simd.splat(65536.0), start) + lower
}
