//! GEMV of a few rows by 4-bit weights, with the input quantised on the fly for the integer dot
//! product instructions.
//!
//! Turning each weight into a float takes longer than fetching it. So the rows are turned into
//! integers instead: each run of a row is scaled to 24 bits, as many as an `f32` has, and cut into
//! three signed *limbs* of a byte each. A limb meets 32 or 64 weights in one instruction. A run of
//! weights is unpacked into registers once, for all the rows.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use super::args::PostOps;
use super::compressed::{Blocks, Compressed, prefetch_ahead};
use crate::base::matrix::Extent;
use crate::base::partition::pieces;
use crate::simd::{Simd, Vector};

const LIMBS: usize = 3;

/// The steps in a word of weights.
const WORD: usize = 8;

/// The most steps whose products are summed in 16 bits: `32 / 2 * 15 * 128 < 2^15`.
const LONGEST_RUN: usize = 32;

/// What the largest magnitude of a run is scaled to. Three signed limbs reach 8,355,711, and a run's
/// products with codes from −8 to 7 fit an `i32`.
const PEAK: f32 = 8e6;

/// The most rows that any instruction set takes.
const MAX_ROWS: usize = 16;

/// A run of `8 * WORDS` steps of one row. The limbs of some rows are their first runs, then their
/// second, and so on.
#[repr(C)]
struct Run<const WORDS: usize> {
    /// The value of an integer 1.
    unit: f32,
    /// The sum of the integers.
    sum: f32,
    /// As an `i32`, what takes away the 8 that was added to every code.
    correction: f32,
    /// Each limb of each step, the lowest limb first.
    limbs: [[[u8; WORD]; WORDS]; LIMBS],
}

/// Expands a macro with the number of words in a run.
macro_rules! with_words {
    ($form:expr, $body:ident) => {
        match $form.block {
            LONGEST_RUN.. => $body!(4),
            16 => $body!(2),
            _ => $body!(1),
        }
    };
}

/// Up to this many rows, this GEMV is quicker than decompressing the weights for a GEMM.
pub(super) fn max_rows<S: Simd>(simd: S) -> usize {
    match (simd.has_dot_u8i8(), S::HAS_MADD_U8I8) {
        (true, _) => MAX_ROWS,
        (false, true) => MAX_ROWS / 2,
        (false, false) => 0,
    }
}

/// The words that the limbs of a row take.
pub fn limbs_len(form: Compressed, depth: usize) -> usize {
    macro_rules! len {
        ($words:literal) => {
            depth / ($words * WORD) * size_of::<Run<$words>>() / size_of::<f32>()
        };
    }
    with_words!(form, len)
}

/// Some rows as limbs.
#[derive(Clone, Copy)]
pub struct Limbs {
    pub start: *mut f32,
    /// The rows by their depth, which is a whole number of blocks.
    pub extent: Extent,
    /// Of the weights that they are for.
    pub form: Compressed,
}

/// Writes the limbs of one of the rows. Returns false if it has values that cannot be scaled.
///
/// # Safety
/// `values` must be as long as the depth, and there must be room for the limbs of all the rows.
#[inline(always)]
pub(super) unsafe fn write_limbs<S: Simd>(
    simd: S,
    limbs: Limbs,
    row: usize,
    values: *const f32,
) -> bool {
    macro_rules! write {
        ($words:literal) => {
            // SAFETY: the contract is the same.
            unsafe { write_runs::<S, $words>(simd, limbs, row, values) }
        };
    }
    // Without those instructions nothing calls this, and nothing need be compiled.
    if const { S::MAY_HAVE_DOT_U8I8 } {
        with_words!(limbs.form, write)
    } else {
        false
    }
}

/// # Safety
/// As for [`write_limbs`].
#[inline(always)]
unsafe fn write_runs<S: Simd, const WORDS: usize>(
    simd: S,
    limbs: Limbs,
    row: usize,
    values: *const f32,
) -> bool {
    // Adding this and flipping the same bits makes each of the low three bytes a signed digit.
    let halves = simd.splat(f32::from_bits(0x0080_8080));
    let (zero, len) = (simd.splat(0.0), WORDS * WORD);
    let mut checksum = zero;
    for number in 0..limbs.extent.columns / len {
        let (mut peaks, mut sums) = (zero, zero);
        // SAFETY: the run is within the row, and has its place among the limbs.
        unsafe {
            let values = values.add(number * len);
            let run = (limbs.start.cast::<Run<WORDS>>()).add(number * limbs.extent.rows + row);
            for_vectors!(S, len, |step, lanes| {
                peaks = peaks.clamp_min(simd.load_first(values.add(step), lanes).abs());
            });
            let peak = simd.to_array(simd.reduce_max(peaks))[0];
            let factor = simd.splat(if peak == 0.0 { 0.0 } else { PEAK / peak });
            for_vectors!(S, len, |step, lanes| {
                let scaled = (simd.load_first(values.add(step), lanes) * factor).round();
                let integers = scaled.float_to_integer();
                (checksum, sums) = (checksum + scaled, sums.integer_add(integers));
                let digits = integers.integer_add(halves).xor(halves);
                for limb in 0..LIMBS {
                    let bytes = simd.low_bytes(digits.shift_right(8 * limb as u32));
                    let place = (&raw mut (*run).limbs[limb]).cast::<u8>().add(step);
                    place.copy_from_nonoverlapping(bytes.as_ptr(), lanes);
                }
            });
            for level in 0..S::LANES.ilog2() {
                sums = sums.integer_add(sums.shuffle_xor(1 << level));
            }
            let sum = simd.to_array(sums)[0].to_bits() as i32;
            (*run).unit = peak * (1.0 / PEAK);
            (*run).sum = sum as f32;
            (*run).correction = f32::from_bits(sum.wrapping_mul(-8) as u32);
        }
    }
    simd.to_array(simd.reduce_sum(checksum))[0].is_finite()
}

/// Multiplies some rows by consecutive panels of nibbles.
///
/// # Safety
/// There must be at most [`max_rows`] rows, for each of which [`write_limbs`] has succeeded. The
/// panels must have their depth and form, and `post_ops` those rows by the columns.
#[inline(always)]
pub(super) unsafe fn gemv_int4<S: Simd>(
    simd: S,
    limbs: Limbs,
    panels: *const f32,
    columns: usize,
    post_ops: &PostOps,
) {
    macro_rules! multiply {
        ($words:literal) => {
            // SAFETY: the contract is the same, and the dot product is used only where there is one.
            unsafe {
                match simd.has_dot_u8i8() {
                    true => simd.vectorize_dot_u8i8(
                        #[inline(always)]
                        || multiply::<S, true, $words>(simd, limbs, panels, columns, post_ops),
                    ),
                    false => multiply::<S, false, $words>(simd, limbs, panels, columns, post_ops),
                }
            }
        };
    }
    if const { S::MAY_HAVE_DOT_U8I8 } {
        with_words!(limbs.form, multiply);
    }
}

/// # Safety
/// As for [`gemv_int4`]. `HAS_DOT` needs [`Simd::dot_u8i8`].
#[inline(always)]
unsafe fn multiply<S: Simd, const HAS_DOT: bool, const WORDS: usize>(
    simd: S,
    limbs: Limbs,
    panels: *const f32,
    columns: usize,
    post_ops: &PostOps,
) {
    let (width, rows) = (S::TILE_VECTORS * S::LANES, limbs.extent.rows);
    let zeros = [simd.splat(0.0); 4];
    let mut totals = [zeros; MAX_ROWS];
    for columns in pieces(0..columns, width) {
        let corner = (limbs.extent.columns, columns.start);
        let panel = |width| Blocks::new(limbs.form, panels, corner, width);
        // SAFETY: the panel is one of the caller's, and the results are within the columns.
        unsafe {
            // With constant sizes, the usual case keeps its totals and its addresses in registers.
            if WORDS * WORD == LONGEST_RUN && rows == 1 && columns.len() == width {
                let mut only = [zeros];
                add_panel::<S, HAS_DOT, WORDS>(simd, limbs, panel(width), &mut only);
                totals[0] = only[0];
            } else {
                let blocks = panel(columns.len().next_multiple_of(S::LANES));
                add_panel::<S, HAS_DOT, WORDS>(simd, limbs, blocks, &mut totals[..rows]);
            }
            for (row, totals) in totals[..rows].iter_mut().enumerate() {
                for_vectors!(S, columns.len(), |column, lanes| {
                    let total = totals[column / S::LANES];
                    post_ops.write(simd, total, (row, columns.start + column), lanes);
                });
                *totals = zeros;
            }
        }
    }
}

/// Adds to each row's totals its products with a panel.
///
/// # Safety
/// As for [`multiply`], and there must be totals for just the rows of the limbs.
#[inline(always)]
unsafe fn add_panel<S: Simd, const HAS_DOT: bool, const WORDS: usize>(
    simd: S,
    limbs: Limbs,
    mut blocks: Blocks,
    totals: &mut [[S::Vector; 4]],
) {
    let (form, vectors) = (limbs.form, blocks.width / S::LANES);
    let mut runs = limbs.start.cast::<Run<WORDS>>().cast_const();
    // SAFETY: the limbs and the panel advance together, a run at a time.
    unsafe {
        for _ in 0..limbs.extent.columns / form.block {
            blocks.prefetch_headers(simd);
            for run in 0..form.block / (WORDS * WORD) {
                let inputs = std::slice::from_raw_parts(runs, totals.len());
                runs = runs.add(totals.len());
                // The codes of half a tile's vectors fill half of the registers.
                let pair = |first: usize| [first, (first + 1).min(vectors - 1)];
                let (word, half) = (run * WORDS, S::TILE_VECTORS / 2);
                add_run::<S, HAS_DOT, WORDS>(simd, blocks, word, pair(0), inputs, totals);
                if vectors > half {
                    add_run::<S, HAS_DOT, WORDS>(simd, blocks, word, pair(half), inputs, totals);
                }
            }
            blocks = blocks.skip(1);
        }
    }
}

/// Adds to each row's totals the products of a run with half a tile's vectors: the first of
/// `vectors`, or both. They may be the same.
///
/// # Safety
/// The first block must have those vectors, and the run from `first_word` on. `HAS_DOT` needs its
/// instructions.
#[inline(always)]
unsafe fn add_run<S: Simd, const HAS_DOT: bool, const WORDS: usize>(
    simd: S,
    blocks: Blocks,
    first_word: usize,
    vectors: [usize; 2],
    runs: &[Run<WORDS>],
    totals: &mut [[S::Vector; 4]],
) {
    let (zero, count) = (simd.splat(0.0), S::TILE_VECTORS / 2);
    let low_nibbles = simd.splat(f32::from_bits(0x0f0f_0f0f));
    let (mut codes, mut scales, mut offsets) = ([[[zero; 2]; WORDS]; 2], [zero; 2], [zero; 2]);
    // SAFETY: the caller vouches for the memory and the instructions.
    unsafe {
        for at in 0..count {
            let column = vectors[at] * S::LANES;
            (scales[at], offsets[at]) = (blocks.scales(simd, column), blocks.offsets(simd, column));
            for word in 0..WORDS {
                let address = blocks.words().at(first_word + word, column);
                prefetch_ahead(simd, address, S::LANES);
                let both = simd.load(address);
                codes[at][word] = [both.and(low_nibbles), both.shift_right(4).and(low_nibbles)];
            }
        }
        for (run, totals) in runs.iter().zip(totals) {
            let mut sums = [[zero; LIMBS]; 2];
            for word in 0..WORDS {
                for half in 0..2 {
                    for limb in 0..LIMBS {
                        let steps = run.limbs[limb][word].as_chunks().0[half];
                        let input = simd.splat(f32::from_le_bytes(steps));
                        for at in 0..count {
                            let (sum, codes) = (sums[at][limb], codes[at][word][half]);
                            sums[at][limb] = match HAS_DOT {
                                true => simd.dot_u8i8(sum, codes, input),
                                false => simd.madd_u8i8(sum, codes, input),
                            };
                        }
                    }
                }
            }
            let before = [totals[vectors[0] % 4], totals[vectors[1] % 4]];
            for at in 0..count {
                let mut sum = combine::<S, HAS_DOT>(simd, sums[at], simd.splat(run.correction));
                if blocks.form.has_offsets() {
                    sum = offsets[at].mul_add(simd.splat(run.sum), sum);
                }
                totals[vectors[at] % 4] =
                    (sum * simd.splat(run.unit)).mul_add(scales[at], before[at]);
            }
        }
    }
}

/// The integer `start` plus the sums of the limbs, each in its place. Only the whole need fit an
/// `i32`.
#[inline(always)]
fn combine<S: Simd, const HAS_DOT: bool>(
    simd: S,
    [low, middle, high]: [S::Vector; LIMBS],
    start: S::Vector,
) -> S::Vector {
    let (lower, high) = if HAS_DOT {
        (
            start.integer_add(low).integer_add(middle.shift_left(8)),
            high,
        )
    } else {
        let ones = simd.splat(f32::from_bits(0x0001_0001));
        let places = simd.splat(f32::from_bits(0x0100_0100));
        let lower = start.dot_i16(low, ones).dot_i16(middle, places);
        (lower, simd.splat(0.0).dot_i16(high, ones))
    };
    lower.integer_add(high.shift_left(16)).integer_to_float()
}
