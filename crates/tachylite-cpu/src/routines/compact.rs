//! Weights that take fewer than 32 bits each, and are widened as they are used. A language model
//! that makes one token at a time runs as fast as its weights come from memory.
//!
//! A panel is a series of *blocks* along the depth. A block of integer codes starts with a row of
//! scales and perhaps a row of offsets, and stands for `(code + offset) * scale`. The rest of a
//! block is rows of 32-bit words, each holding a few consecutive steps of the depth.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use std::ops::Range;

use super::tile::Finish;
use crate::simd::{Simd, Vector};
use crate::strip::{Extent, Strip};

/// How far ahead of a single row's product the weights are fetched, in bytes.
const LOOKAHEAD: usize = 4096;

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// Two `f16`. A vector of words has all its lanes' first steps, and then their second.
    Half,
    /// Two `bf16`, the first step lowest.
    BFloat,
    /// Four signed integers, likewise.
    Byte,
    /// Eight signed integers, likewise.
    Nibble,
}

impl Code {
    pub const fn per_word(self) -> usize {
        match self {
            Self::Half | Self::BFloat => 2,
            Self::Byte => 4,
            Self::Nibble => 8,
        }
    }
}

/// The form of a compact panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compact {
    pub code: Code,
    /// The steps in a block: a multiple of eight that divides the depth.
    pub block: usize,
    pub has_offsets: bool,
}

impl Compact {
    /// The rows of a block that come before its words.
    #[inline(always)]
    pub fn headers(self) -> usize {
        usize::from(self.code.per_word() > 2) + usize::from(self.has_offsets)
    }

    /// The row at which the block that has a step of the depth starts.
    #[inline(always)]
    pub fn block_row(self, step: usize) -> usize {
        step / self.block * (self.headers() + self.block / self.code.per_word())
    }
}

/// Calls a function with a code's number as a constant.
macro_rules! with_code {
    ($code:expr, $function:ident($($argument:expr),*)) => {
        match $code {
            Code::Half => $function::<S, { Code::Half as u8 }>($($argument),*),
            Code::BFloat => $function::<S, { Code::BFloat as u8 }>($($argument),*),
            Code::Byte => $function::<S, { Code::Byte as u8 }>($($argument),*),
            Code::Nibble => $function::<S, { Code::Nibble as u8 }>($($argument),*),
        }
    };
}

const CODES: [Code; 4] = [Code::Half, Code::BFloat, Code::Byte, Code::Nibble];

/// One step of a vector of words, as floats.
///
/// # Safety
/// There must be a vector at `words`.
#[inline(always)]
unsafe fn decode<S: Simd>(simd: S, code: Code, words: *const f32, step: usize) -> S::Vector {
    let bits = 32 / code.per_word() as u32;
    // SAFETY: each read is within the vector.
    unsafe {
        match (code, step) {
            (Code::Half, _) => simd.load_halves(words.cast::<u16>().add(step * S::LANES)),
            (Code::BFloat, 0) => simd.load(words).shift_left(bits),
            (Code::BFloat, _) => simd
                .load(words)
                .and(simd.splat(f32::from_bits(u32::MAX << bits))),
            (Code::Byte | Code::Nibble, _) => {
                let top = simd.load(words).shift_left(32 - bits * (step as u32 + 1));
                top.shift_right(32 - bits).integer_to_float()
            }
        }
    }
}

/// Widens some steps of a panel to rows of `f32`.
///
/// # Safety
/// The steps must be whole words of the panel. Both strips must have the same stride, a whole
/// number of vectors, and `output` room for a row per step.
#[inline(always)]
pub(super) unsafe fn widen<S: Simd>(
    simd: S,
    form: Compact,
    panel: Strip,
    steps: Range<usize>,
    output: Strip,
) {
    // SAFETY: the contract is the same.
    unsafe { with_code!(form.code, widen_code(simd, form, panel, steps, output)) }
}

/// # Safety
/// As for [`widen`].
#[inline(always)]
unsafe fn widen_code<S: Simd, const CODE: u8>(
    simd: S,
    form: Compact,
    panel: Strip,
    steps: Range<usize>,
    output: Strip,
) {
    let form = Compact {
        code: CODES[CODE as usize],
        ..form
    };
    let (per_word, mut step) = (form.code.per_word(), steps.start);
    while step < steps.end {
        let (block, within) = (panel.from(form.block_row(step), 0), step % form.block);
        let len = (form.block - within).min(steps.end - step);
        let words = block.from(form.headers() + within / per_word, 0);
        for column in (0..panel.stride as usize).step_by(S::LANES) {
            // SAFETY: the rows are those of one block, and the vector is within them.
            unsafe {
                let scale = simd.load(block.at(0, column));
                let offset = if form.has_offsets {
                    simd.load(block.at(1, column))
                } else {
                    simd.splat(0.0)
                };
                for word in 0..len / per_word {
                    for part in 0..per_word {
                        let value = decode(simd, form.code, words.at(word, column), part);
                        let value = if per_word > 2 {
                            (value + offset) * scale
                        } else {
                            value
                        };
                        simd.store(
                            output.at(step - steps.start + word * per_word + part, column),
                            value,
                        );
                    }
                }
            }
        }
        step += len;
    }
}

/// Multiplies one row by a panel of the given depth and width.
///
/// # Safety
/// `row` must be as long as the depth, and `finish` must have a row as wide as the panel.
#[inline(always)]
pub(super) unsafe fn times_compact<S: Simd>(
    simd: S,
    form: Compact,
    row: *const f32,
    panel: Strip,
    extent: Extent,
    finish: &Finish,
) {
    // SAFETY: the contract is the same.
    unsafe {
        with_code!(
            form.code,
            times_code(simd, form, row, panel, extent, finish)
        )
    }
}

/// # Safety
/// As for [`times_compact`].
#[inline(always)]
unsafe fn times_code<S: Simd, const CODE: u8>(
    simd: S,
    form: Compact,
    row: *const f32,
    panel: Strip,
    extent: Extent,
    finish: &Finish,
) {
    let form = Compact {
        code: CODES[CODE as usize],
        ..form
    };
    // SAFETY: each call takes vectors that the panel has.
    unsafe {
        if extent.columns == S::TILE_VECTORS * S::LANES {
            return match S::TILE_VECTORS {
                4 => times_vectors::<S, 4>(simd, form, (row, extent.rows), panel, finish, S::LANES),
                _ => times_vectors::<S, 2>(simd, form, (row, extent.rows), panel, finish, S::LANES),
            };
        }
        for column in (0..extent.columns).step_by(S::LANES) {
            let (panel, finish) = (panel.from(0, column), finish.from(0, column));
            let lanes = S::LANES.min(extent.columns - column);
            times_vectors::<S, 1>(simd, form, (row, extent.rows), panel, &finish, lanes);
        }
    }
}

/// # Safety
/// As for [`times_compact`], with a width of `VECTORS` vectors of which `lanes` each are in use.
#[inline(always)]
unsafe fn times_vectors<S: Simd, const VECTORS: usize>(
    simd: S,
    form: Compact,
    (mut row, depth): (*const f32, usize),
    mut panel: Strip,
    finish: &Finish,
    lanes: usize,
) {
    let (zero, per_word) = (simd.splat(0.0), form.code.per_word());
    let mut totals = [zero; VECTORS];
    // SAFETY: the row and the panel advance together, a block at a time.
    unsafe {
        for _ in 0..depth / form.block {
            // Even and odd steps have sums of their own, to hide the latency of a multiply-add.
            let mut sums = [[zero; VECTORS]; 2];
            let headers = panel;
            if form.has_offsets {
                let mut inputs = zero;
                for_vectors!(S, form.block, |step, lanes| {
                    inputs = inputs + simd.load_first(row.add(step), lanes);
                });
                let inputs = simd.total(inputs);
                for vector in 0..VECTORS {
                    sums[0][vector] = inputs * simd.load(headers.at(1, vector * S::LANES));
                }
            }
            panel = panel.from(form.headers(), 0);
            for _ in 0..form.block / per_word {
                for line in 0..(VECTORS * S::LANES).div_ceil(16) {
                    simd.prefetch(panel.at(0, 16 * line).cast::<u8>().wrapping_add(LOOKAHEAD));
                }
                for part in 0..per_word {
                    let input = simd.splat(*row.add(part));
                    for vector in 0..VECTORS {
                        let weights = decode(simd, form.code, panel.at(0, vector * S::LANES), part);
                        sums[part % 2][vector] = input.mul_add(weights, sums[part % 2][vector]);
                    }
                }
                (row, panel) = (row.add(per_word), panel.from(1, 0));
            }
            for vector in 0..VECTORS {
                let scale = if per_word > 2 {
                    simd.load(headers.at(0, vector * S::LANES))
                } else {
                    simd.splat(1.0)
                };
                totals[vector] = (sums[0][vector] + sums[1][vector]).mul_add(scale, totals[vector]);
            }
        }
        for vector in 0..VECTORS {
            finish.write(simd, totals[vector], (0, vector * S::LANES), lanes);
        }
    }
}
