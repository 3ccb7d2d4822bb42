//! Compressed weights, of 16, 8 or 4 bits: their GEMV, and their decompression for a GEMM. A
//! language model's decode runs as fast as its weights come from memory.
//!
//! A panel is a series of *blocks* along the depth. A block of integer codes starts with *headers*:
//! a row of scales and perhaps a row of offsets. It stands for `(code + offset) * scale`. The rest of
//! a block is rows of 32-bit words, each holding a few consecutive steps of the depth.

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
    /// Eight signed integers, each with eight added. The first four are the low halves of the bytes,
    /// and the last four the high.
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

/// What a row of scales or offsets holds. Its number is the 16-bit halves that a column takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Header {
    Absent = 0,
    F16 = 1,
    F32 = 2,
}

/// The form of a compressed panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compressed {
    pub code: Code,
    /// The steps in a block: a power of two from eight up that divides the depth.
    pub block: usize,
    pub scales: Header,
    pub offsets: Header,
}

impl Compressed {
    #[inline(always)]
    pub fn has_offsets(self) -> bool {
        self.offsets != Header::Absent
    }

    /// The 16-bit halves that the headers of a block take in each column.
    #[inline(always)]
    pub fn header_halves(self) -> usize {
        self.scales as usize + self.offsets as usize
    }

    /// Likewise for the whole block.
    #[inline(always)]
    pub fn block_halves(self) -> usize {
        self.header_halves() + 2 * self.block / self.code.per_word()
    }

    /// The words that a column takes before the block that has a step of the depth.
    #[inline(always)]
    pub fn words_before(self, step: usize) -> usize {
        (step / self.block * self.block_halves()).div_ceil(2)
    }
}

/// The blocks of a panel from one of them on.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub form: Compressed,
    start: *const u16,
    /// The panel's columns, with their padding.
    pub width: usize,
    /// From one block to the next, in halves.
    stride: usize,
}

impl Blocks {
    /// The panel that starts at the column `left`, among consecutive ones of some depth.
    #[inline(always)]
    pub fn new(
        form: Compressed,
        panels: *const f32,
        (depth, left): (usize, usize),
        width: usize,
    ) -> Self {
        Self {
            form,
            start: panels.wrapping_add(left * form.words_before(depth)).cast(),
            width,
            stride: form.block_halves() * width,
        }
    }

    #[inline(always)]
    pub fn skip(self, blocks: usize) -> Self {
        let start = self.start.wrapping_add(blocks * self.stride);
        Self { start, ..self }
    }

    /// Those of the first block. They need not be aligned.
    #[inline(always)]
    pub fn words(self) -> MatrixPtr {
        let start = (self.start).wrapping_add(self.form.header_halves() * self.width);
        MatrixPtr::dense(start.cast_mut().cast(), self.width)
    }

    #[inline(always)]
    pub fn prefetch_headers<S: Simd>(self, simd: S) {
        let words = self.form.header_halves() * self.width / 2;
        prefetch_ahead(simd, self.start.cast(), words);
    }

    /// A vector of the first block's scales, or of ones.
    ///
    /// # Safety
    /// The panel must have that block, and a vector at the column.
    #[inline(always)]
    pub unsafe fn scales<S: Simd>(self, simd: S, column: usize) -> S::Vector {
        // SAFETY: the contract is the same.
        unsafe { load_header(simd, self.form.scales, self.start, column, 1.0) }
    }

    /// Likewise of its offsets, or of zeros.
    ///
    /// # Safety
    /// As for [`Self::scales`].
    #[inline(always)]
    pub unsafe fn offsets<S: Simd>(self, simd: S, column: usize) -> S::Vector {
        let row = (self.start).wrapping_add(self.form.scales as usize * self.width);
        // SAFETY: the contract is the same.
        unsafe { load_header(simd, self.form.offsets, row, column, 0.0) }
    }
}

/// # Safety
/// Unless it is absent, the row must have a vector at the column.
#[inline(always)]
unsafe fn load_header<S: Simd>(
    simd: S,
    header: Header,
    row: *const u16,
    column: usize,
    default: f32,
) -> S::Vector {
    // SAFETY: the caller vouches for the vector.
    unsafe {
        match header {
            Header::F16 => simd.load_halves(row.add(column)),
            Header::F32 => simd.load(row.add(2 * column).cast()),
            Header::Absent => simd.splat(default),
        }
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
                let (signs, field) = match code {
                    Code::Nibble => (0x8888_8888, step % 4 * 2 + step / 4),
                    _ => (0, step),
                };
                let word = simd.load(words).xor(simd.splat(f32::from_bits(signs)));
                let top = word.shift_left(32 - bits * (field as u32 + 1));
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
    let blocks = Blocks::new(form, panel.start, (0, 0), panel.stride as usize);
    while step < steps.end {
        let (block, within) = (blocks.skip(step / form.block), step % form.block);
        let len = (form.block - within).min(steps.end - step);
        let words = block.words().from(within / per_word, 0);
        // The output lies in L2, which takes stores quickest in the order of their addresses.
        for word in 0..len / per_word {
            for column in (0..block.width).step_by(S::LANES) {
                // SAFETY: the rows are those of one block, and the vector is within them.
                unsafe {
                    let (scale, offset) = (block.scales(simd, column), block.offsets(simd, column));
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

/// Prefetches what a GEMV will read some time after these words. Panels are consecutive, so that may
/// be the next one's.
#[inline(always)]
pub(super) fn prefetch_ahead<S: Simd>(simd: S, words: *const f32, len: usize) {
    simd.prefetch_words(words.wrapping_byte_add(LOOKAHEAD), len);
}

/// Multiplies a row of floats by consecutive panels, whose weights it decodes as it goes. `size` is
/// their depth by their columns.
///
/// # Safety
/// The panels must have that size and form, `row` must be as long as the depth, and `post_ops` must
/// have a row of those columns.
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
        ($code:path) => {
            // SAFETY: the contract is the same.
            unsafe { gemv_code::<S, { $code as u8 }>(simd, form, row, panels, size, post_ops) }
        };
    }
    with_code!(form.code, times)
}

/// # Safety
/// As for [`gemv_compressed`].
#[inline(always)]
unsafe fn gemv_code<S: Simd, const CODE: u8>(
    simd: S,
    form: Compressed,
    row: *const f32,
    panels: *const f32,
    size: Extent,
    post_ops: &PostOps,
) {
    let form = Compressed {
        code: CODES[CODE as usize],
        ..form
    };
    let (width, depth) = (S::TILE_VECTORS * S::LANES, size.rows);
    let whole = size.columns - size.columns % width;
    let panel = |left, width| Blocks::new(form, panels, (depth, left), width);
    macro_rules! compute {
        ($vectors:literal, $panel:expr, $left:expr, $lanes:expr) => {
            // SAFETY: the panel has these vectors, and the lanes are within the columns.
            unsafe {
                let totals = products::<S, $vectors>(simd, (row, depth), $panel, $left % width);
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
        compute!(1, last, left, S::LANES.min(size.columns - left));
    }
}

/// The products of a row with `VECTORS` vectors of a panel, from the column `left` on.
///
/// # Safety
/// The panel must have them, and both it and the row the whole depth.
#[inline(always)]
unsafe fn products<S: Simd, const VECTORS: usize>(
    simd: S,
    (mut row, depth): (*const f32, usize),
    mut blocks: Blocks,
    left: usize,
) -> [S::Vector; VECTORS] {
    let (form, zero) = (blocks.form, simd.splat(0.0));
    let (per_word, mut totals) = (form.code.per_word(), [zero; VECTORS]);
    let column = |vector: usize| left + vector * S::LANES;
    // SAFETY: the row and the panel advance together, a block at a time.
    unsafe {
        for _ in 0..depth / form.block {
            // Even and odd steps have sums of their own, to hide the latency of a multiply-add.
            let mut sums = [[zero; VECTORS]; 2];
            if form.has_offsets() {
                let mut inputs = zero;
                for_vectors!(S, form.block, |step, lanes| {
                    inputs = inputs + simd.load_first(row.add(step), lanes);
                });
                let inputs = simd.reduce_sum(inputs);
                for vector in 0..VECTORS {
                    sums[0][vector] = inputs * blocks.offsets(simd, column(vector));
                }
            }
            blocks.prefetch_headers(simd);
            let mut words = blocks.words();
            for _ in 0..form.block / per_word {
                prefetch_ahead(simd, words.at(0, left), VECTORS * S::LANES);
                for part in 0..per_word {
                    let input = simd.splat(*row.add(part));
                    for vector in 0..VECTORS {
                        let weights = decode(simd, form.code, words.at(0, column(vector)), part);
                        sums[part % 2][vector] = input.mul_add(weights, sums[part % 2][vector]);
                    }
                }
                (row, words) = (row.add(per_word), words.from(1, 0));
            }
            for vector in 0..VECTORS {
                let scale = blocks.scales(simd, column(vector));
                totals[vector] = (sums[0][vector] + sums[1][vector]).mul_add(scale, totals[vector]);
            }
            blocks = blocks.skip(1);
        }
    }
    totals
}
