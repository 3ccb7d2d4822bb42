//! A row times 4-bit weights, with instructions that multiply bytes.
//!
//! Turning each weight into a float takes longer than fetching it. So the row is turned into
//! integers instead: each run of it is scaled to 24 bits, as many as an `f32` has, and cut into
//! three signed *digits* of a byte each. A digit meets 32 or 64 weights in one instruction.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use super::args::PostOps;
use super::compressed::{Compressed, Gemv, advance, gemv_panels};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

const DIGITS: usize = 3;

/// The steps in a word of weights.
const WORD: usize = 8;

/// The most steps whose products are summed in 16 bits: `32 / 2 * 15 * 128 < 2^15`.
const LONGEST_RUN: usize = 32;

/// What the largest magnitude of a run is scaled to. Three signed digits reach 8,355,711.
const PEAK: f32 = 8e6;

/// A run starts with the value of its unit, and the sum of its integers.
const HEADER: usize = 2;

/// The most words that the digits of a row take.
pub const fn limbs_len(depth: usize) -> usize {
    depth + depth / WORD * HEADER
}

/// Writes the digits of a row: for each word of weights and each digit, a word for the even steps
/// and one for the odd. Returns false if the row has values that cannot be scaled.
///
/// # Safety
/// `row` must have `depth` elements, a whole number of blocks, and `digits` room for them.
#[inline(always)]
pub(super) unsafe fn write_limbs<S: Simd>(
    simd: S,
    form: Compressed,
    row: *const f32,
    depth: usize,
    mut digits: *mut f32,
) -> bool {
    let (run, zero) = (form.block.min(LONGEST_RUN), simd.splat(0.0));
    let mut is_finite = true;
    for start in (0..depth).step_by(run) {
        let (mut peaks, mut sums, mut integers) = (zero, zero, [0_u32; LONGEST_RUN]);
        // SAFETY: the run is within the row, and there is room for its header and its words.
        unsafe {
            for_vectors!(S, run, |step, lanes| {
                peaks = peaks.at_least(simd.load_first(row.add(start + step), lanes).abs());
            });
            let peak = simd.to_array(simd.peak(peaks))[0];
            let factor = simd.splat(if peak == 0.0 { 0.0 } else { PEAK / peak });
            for_vectors!(S, run, |step, lanes| {
                let scaled = (simd.load_first(row.add(start + step), lanes) * factor).round();
                simd.store(
                    integers.as_mut_ptr().add(step).cast(),
                    scaled.float_to_integer(),
                );
                sums = sums + scaled;
            });
            let sum = simd.to_array(simd.total(sums))[0];
            is_finite &= sum.is_finite();
            digits.cast::<[f32; HEADER]>().write([peak / PEAK, sum]);
            digits = digits.add(HEADER);
            for word in &integers.as_chunks().0[..run / WORD] {
                digits.cast::<[u8; 4 * WORD]>().write(by_digit(*word));
                digits = digits.add(WORD);
            }
        }
    }
    is_finite
}

#[inline(always)]
fn by_digit(integers: [u32; WORD]) -> [u8; 4 * WORD] {
    const HALVES: u32 = 0x0080_8080;
    let bytes = integers.map(|integer| (integer.wrapping_add(HALVES) ^ HALVES).to_le_bytes());
    std::array::from_fn(|at| bytes[at % 4 * 2 + at / 4 % 2][at / 8])
}

/// Multiplies a row, given as digits, by consecutive panels of nibbles.
///
/// # Safety
/// As for [`gemv_panels`]. There must be pairs of bytes, and [`write_limbs`] must have succeeded.
#[inline(always)]
pub(super) unsafe fn gemv_int4<S: Simd>(
    simd: S,
    form: Compressed,
    digits: *const f32,
    panels: *const f32,
    size: Extent,
    finish: &PostOps,
) {
    let depth = size.rows;
    // SAFETY: the contract is the same, and quads are used only where there are some.
    unsafe {
        if simd.has_quads() {
            let product = Digits::<true> {
                form,
                digits,
                depth,
            };
            simd.vectorize_quads(
                #[inline(always)]
                || gemv_panels(simd, product, form, panels, size, finish),
            );
        } else if const { S::HAS_BYTE_PAIRS } {
            gemv_panels(
                simd,
                Digits::<false> {
                    form,
                    digits,
                    depth,
                },
                form,
                panels,
                size,
                finish,
            );
        }
    }
}

/// A row whose digits are multiplied in fours, or else in pairs.
#[derive(Clone, Copy)]
struct Digits<const QUADS: bool> {
    form: Compressed,
    digits: *const f32,
    depth: usize,
}

impl<const QUADS: bool> Gemv for Digits<QUADS> {
    #[inline(always)]
    unsafe fn vectors<S: Simd, const VECTORS: usize>(
        self,
        simd: S,
        mut words: MatrixPtr,
    ) -> [S::Vector; VECTORS] {
        let Self {
            form,
            mut digits,
            depth,
        } = self;
        let (run, zero) = (form.block.min(LONGEST_RUN), simd.splat(0.0));
        let (mut totals, runs) = ([zero; VECTORS], form.block / run);
        // SAFETY: the digits and the panel advance together, a run at a time.
        unsafe {
            for _ in 0..depth / form.block {
                let headers = words;
                words = advance::<S, VECTORS>(simd, words, form.headers());
                for _ in 0..runs {
                    let [unit, inputs] = digits.cast::<[f32; HEADER]>().read();
                    digits = digits.add(HEADER);
                    let mut sums = [[zero; DIGITS]; VECTORS];
                    for _ in 0..run / WORD {
                        add_word::<S, QUADS, VECTORS>(simd, &mut sums, digits, words.start);
                        digits = digits.add(WORD);
                        words = advance::<S, VECTORS>(simd, words, 1);
                    }
                    for vector in 0..VECTORS {
                        let mut offset = simd.splat(-8.0);
                        if form.has_offsets {
                            offset = offset + simd.load(headers.at(1, vector * S::LANES));
                        }
                        let sum =
                            combine::<S, QUADS>(simd, sums[vector], offset * simd.splat(inputs));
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
/// There must be digits for a word, and `VECTORS` vectors of words. `QUADS` needs its instructions.
#[inline(always)]
unsafe fn add_word<S: Simd, const QUADS: bool, const VECTORS: usize>(
    simd: S,
    sums: &mut [[S::Vector; DIGITS]; VECTORS],
    digits: *const f32,
    words: *const f32,
) {
    let low_nibbles = simd.splat(f32::from_bits(0x0f0f_0f0f));
    for parity in 0..2 {
        for vector in 0..VECTORS {
            // SAFETY: the caller vouches for the memory and the instructions.
            unsafe {
                let word = simd.load(words.add(vector * S::LANES));
                let codes = word.shift_right(4 * parity as u32).and(low_nibbles);
                for digit in 0..DIGITS {
                    let (sum, input) = (
                        sums[vector][digit],
                        simd.splat(*digits.add(2 * digit + parity)),
                    );
                    sums[vector][digit] = match QUADS {
                        true => simd.add_quads(sum, codes, input),
                        false => simd.add_byte_pairs(sum, codes, input),
                    };
                }
            }
        }
    }
}

/// `start` plus the sums of the digits, each in its place.
#[inline(always)]
fn combine<S: Simd, const QUADS: bool>(
    simd: S,
    [low, middle, high]: [S::Vector; DIGITS],
    start: S::Vector,
) -> S::Vector {
    let lower = if QUADS {
        (middle.integer_to_float()).mul_add(simd.splat(256.0), low.integer_to_float())
    } else {
        let [ones, places] = [0x0001_0001, 0x0100_0100].map(f32::from_bits);
        let low = simd.splat(0.0).add_pairs(low, simd.splat(ones));
        low.add_pairs(middle, simd.splat(places)).integer_to_float()
    };
    let high = match QUADS {
        true => high,
        false => (simd.splat(0.0)).add_pairs(high, simd.splat(f32::from_bits(0x0001_0001))),
    };
    high.integer_to_float().mul_add(simd.splat(65536.0), start) + lower
}
