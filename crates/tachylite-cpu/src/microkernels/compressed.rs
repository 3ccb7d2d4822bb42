//! Compressed weights, of 16, 8 or 4 bits: their GEMV, and their decompression for a GEMM. A
//! language model's decode runs as fast as its weights come from memory.
//!
//! A panel is a series of *blocks* along the depth. A block of integer codes starts with a row of
//! scales and perhaps a row of offsets, and stands for `(code + offset) * scale`. The rest of a
//! block is rows of 32-bit words, each holding a few consecutive steps of the depth.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use std::ops::Range;

use super::args::PostOps;
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// Two `f16`. A vector of words has all its lanes' first steps, and then their second.
    Half,
    /// Two `bf16`, the first step lowest.
    BFloat,
    /// Four signed integers, likewise.
    Byte,
    /// Eight signed integers, likewise, each with eight added.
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

/// The form of a compressed panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compressed {
    pub code: Code,
    /// The steps in a block: a multiple of eight that divides the depth.
    pub block: usize,
    pub has_offsets: bool,
}

impl Compressed {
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

/// Expands a macro with the constant that a code is equal to.
macro_rules! with_code {
    ($code:expr, $body:ident) => {
        match $code {
            Code::Half => $body!(Code::Half),
            Code::BFloat => $body!(Code::BFloat),
            Code::Byte => $body!(Code::Byte),
            Code::Nibble => $body!(Code::Nibble),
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
                let signs = if code == Code::Nibble { 0x8888_8888 } else { 0 };
                let word = simd.load(words).xor(simd.splat(f32::from_bits(signs)));
                let top = word.shift_left(32 - bits * (step as u32 + 1));
                top.shift_right(32 - bits).integer_to_float()
            }
        }
    }
}

/// Decompresses some steps of a panel to rows of `f32`.
///
/// # Safety
/// The steps must be whole words of the panel. Both matrices must have the same stride, a whole
/// number of vectors, and `output` room for a row per step.
#[inline(always)]
pub(super) unsafe fn decompress<S: Simd>(
    simd: S,
    form: Compressed,
    panel: MatrixPtr,
    steps: Range<usize>,
    output: MatrixPtr,
) {
    macro_rules! decompress {
        ($code:path) => {
            // SAFETY: the contract is the same.
            unsafe { decompress_code::<S, { $code as u8 }>(simd, form, panel, steps, output) }
        };
    }
    with_code!(form.code, decompress)
}

/// # Safety
/// As for [`decompress`].
#[inline(always)]
unsafe fn decompress_code<S: Simd, const CODE: u8>(
    simd: S,
    form: Compressed,
    panel: MatrixPtr,
    steps: Range<usize>,
    output: MatrixPtr,
) {
    let form = Compressed {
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

/// How many bytes ahead of a GEMV its weights are prefetched. Its loop is so long that the
/// processor, left to itself, has too few reads under way to keep memory busy.
const LOOKAHEAD: usize = 8 << 10;

/// Moves down some rows of `VECTORS` vectors, and prefetches as many. Panels are consecutive, so
/// these may be the next one's.
#[inline(always)]
pub(super) fn advance<S: Simd, const VECTORS: usize>(
    simd: S,
    panel: MatrixPtr,
    rows: usize,
) -> MatrixPtr {
    for row in 0..rows {
        simd.prefetch_words(
            panel.at(row, 0).wrapping_byte_add(LOOKAHEAD),
            VECTORS * S::LANES,
        );
    }
    panel.from(rows, 0)
}

/// A single row times compressed panels, a few vectors of columns at a time.
pub(super) trait Gemv: Copy {
    /// The products with `VECTORS` vectors of a panel.
    ///
    /// # Safety
    /// The panel must have them, over the whole depth.
    unsafe fn vectors<S: Simd, const VECTORS: usize>(
        self,
        simd: S,
        panel: MatrixPtr,
    ) -> [S::Vector; VECTORS];
}

/// Runs a GEMV over consecutive panels. `size` is their depth by their columns.
///
/// # Safety
/// The GEMV must be of that depth and form, and `post_ops` must have a row of those columns.
#[inline(always)]
pub(super) unsafe fn gemv_panels<S: Simd>(
    simd: S,
    gemv: impl Gemv,
    form: Compressed,
    panels: *const f32,
    size: Extent,
    post_ops: &PostOps,
) {
    let (width, height) = (S::TILE_VECTORS * S::LANES, form.block_row(size.rows));
    let whole = size.columns - size.columns % width;
    let panel =
        |left: usize, width| MatrixPtr::dense(panels.wrapping_add(left * height).cast_mut(), width);
    macro_rules! compute {
        ($vectors:literal, $panel:expr, $left:expr, $lanes:expr) => {
            // SAFETY: the panel has these vectors, and the lanes are within the columns.
            unsafe {
                let totals = gemv.vectors::<S, $vectors>(simd, $panel);
                for vector in 0..$vectors {
                    post_ops.write(simd, totals[vector], (0, $left + vector * S::LANES), $lanes);
                }
            }
        };
    }
    for left in (0..whole).step_by(width) {
        match S::TILE_VECTORS {
            4 => compute!(4, panel(left, width), left, S::LANES),
            _ => compute!(2, panel(left, width), left, S::LANES),
        }
    }
    let last = panel(whole, (size.columns - whole).next_multiple_of(S::LANES));
    for left in (whole..size.columns).step_by(S::LANES) {
        compute!(
            1,
            last.from(0, left - whole),
            left,
            S::LANES.min(size.columns - left)
        );
    }
}

/// Multiplies a row of floats by consecutive panels.
///
/// # Safety
/// As for [`gemv_panels`], and `row` must be as long as the depth.
#[inline(always)]
pub(super) unsafe fn gemv_compressed<S: Simd>(
    simd: S,
    form: Compressed,
    row: *const f32,
    panels: *const f32,
    size: Extent,
    post_ops: &PostOps,
) {
    macro_rules! times {
        ($code:path) => {{
            let gemv = Floats::<{ $code as u8 }> {
                form,
                row,
                depth: size.rows,
            };
            // SAFETY: the contract is the same.
            unsafe { gemv_panels(simd, gemv, form, panels, size, post_ops) }
        }};
    }
    with_code!(form.code, times)
}

/// A row that meets weights as they are decoded.
#[derive(Clone, Copy)]
struct Floats<const CODE: u8> {
    form: Compressed,
    row: *const f32,
    depth: usize,
}

impl<const CODE: u8> Gemv for Floats<CODE> {
    #[inline(always)]
    unsafe fn vectors<S: Simd, const VECTORS: usize>(
        self,
        simd: S,
        mut panel: MatrixPtr,
    ) -> [S::Vector; VECTORS] {
        let Self {
            form,
            mut row,
            depth,
        } = self;
        let form = Compressed {
            code: CODES[CODE as usize],
            ..form
        };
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
                    let inputs = simd.reduce_sum(inputs);
                    for vector in 0..VECTORS {
                        sums[0][vector] = inputs * simd.load(headers.at(1, vector * S::LANES));
                    }
                }
                panel = advance::<S, VECTORS>(simd, panel, form.headers());
                for _ in 0..form.block / per_word {
                    for part in 0..per_word {
                        let input = simd.splat(*row.add(part));
                        for vector in 0..VECTORS {
                            let weights =
                                decode(simd, form.code, panel.at(0, vector * S::LANES), part);
                            sums[part % 2][vector] = input.mul_add(weights, sums[part % 2][vector]);
                        }
                    }
                    (row, panel) = (row.add(per_word), advance::<S, VECTORS>(simd, panel, 1));
                }
                for vector in 0..VECTORS {
                    let scale = if per_word > 2 {
                        simd.load(headers.at(0, vector * S::LANES))
                    } else {
                        simd.splat(1.0)
                    };
                    totals[vector] =
                        (sums[0][vector] + sums[1][vector]).mul_add(scale, totals[vector]);
                }
            }
        }
        totals
    }
}
