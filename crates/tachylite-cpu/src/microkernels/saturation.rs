//! Compensation for the saturation of `vpmaddubsw`, which keeps 8-bit GEMMs exact.
//!
//! Without VNNI, x86 sums each two neighbouring products of bytes in 16 bits. That can overflow
//! only if the two weights sum to more than 128 either way, and the two inputs to more than 255. In
//! a trained layer both are rare. Packing lists those weights, and wherever they meet such inputs,
//! what the microkernel lost is added afterwards. A block in which they often meet gets a slower,
//! exact microkernel instead.

#![expect(clippy::needless_range_loop, reason = "constant ranges always unroll")]

use std::ops::Range;

use super::args::Indirection;
use crate::base::matrix::{Extent, MatrixPtr};
use crate::simd::{Simd, Vector};

/// The rows that are looked at together.
const BAND: usize = 8;

/// The bits of a word that are set in its two sums of inputs, if they are more than 255.
const LARGE: u32 = 0x0100_0100;

/// Mending one vector of weights costs about what the exact microkernel adds to so many.
const MENDING_COST: usize = 6;

/// The vectors of some panels that have a pair of weights whose products can saturate.
#[derive(Default)]
pub struct SaturatingWeights {
    /// The first column and the row of each vector, in that order.
    places: Vec<(usize, usize)>,
    /// A copy of each.
    words: Vec<[i8; 4]>,
}

impl SaturatingWeights {
    /// Adds those of a panel that lies to the right of the ones before it.
    pub fn add(&mut self, panel: &[[i8; 4]], columns: Range<usize>, lanes: usize) {
        let is_large = |pair: &[i8; 2]| (i16::from(pair[0]) + i16::from(pair[1])).abs() > 128;
        for left in (0..columns.len()).step_by(lanes) {
            for (row, words) in panel.chunks(columns.len()).enumerate() {
                let words = &words[left..][..lanes];
                let pairs = words.as_flattened().as_chunks().0;
                if pairs.iter().fold(false, |any, pair| any | is_large(pair)) {
                    self.words.extend_from_slice(words);
                    self.places.push((columns.start + left, row));
                }
            }
        }
    }

    /// The indices of those in the columns of a block.
    fn within(&self, block: &SaturatedBlock) -> Range<usize> {
        let before = |column| self.places.partition_point(|place| place.0 < column);
        before(block.left)..before(block.left + block.extent.columns)
    }
}

/// A block of a GEMM.
#[derive(Clone, Copy)]
pub struct SaturatedBlock {
    pub taps: Indirection,
    /// The words that are read through each tap.
    pub per_tap: usize,
    /// The first column, as [`SaturatingWeights`] counts them.
    pub left: usize,
    pub sums: MatrixPtr,
    pub extent: Extent,
    /// Room for a word for each step of the depth.
    pub buffer: *mut f32,
}

/// Whether mending a block would cost more than computing it exactly, to judge by its middle band.
///
/// # Safety
/// As for [`undo_saturation`].
#[inline(always)]
pub(super) unsafe fn often_saturates<S: Simd>(
    simd: S,
    saturating: &SaturatingWeights,
    block: SaturatedBlock,
) -> bool {
    let Extent { rows, columns } = block.extent;
    let vectors = block.taps.count * block.per_tap * columns.div_ceil(S::LANES);
    let most = vectors * rows.min(BAND) / (MENDING_COST * BAND);
    let places = &saturating.places[saturating.within(&block)];
    // SAFETY: the band starts within the block, and each place lies within it too.
    unsafe {
        S::HAS_SATURATING_DOT
            && places.len() > most
            && block.mark_large_inputs(simd, rows.saturating_sub(BAND) / 2)
            && (places.iter().filter(|place| block.has_large_input(place.1))).count() > most
    }
}

/// Adds to a block's sums what saturation took from them.
///
/// # Safety
/// There must be [`Simd::saturating_dot_u8i8`]. The taps must have an address for each row and span
/// the depth of the panels, and the sums must hold the extent.
#[inline(always)]
pub(super) unsafe fn undo_saturation<S: Simd>(
    simd: S,
    saturating: &SaturatingWeights,
    block: SaturatedBlock,
) {
    let Range { start: first, end } = saturating.within(&block);
    if first == end || !S::HAS_SATURATING_DOT {
        return;
    }
    for top in (0..block.extent.rows).step_by(BAND) {
        // SAFETY: the band starts within the block, and each place lies within it too.
        unsafe {
            if !block.mark_large_inputs(simd, top) {
                continue;
            }
            let mut index = first;
            while index < end {
                let (column, step) = saturating.places[index];
                index += match block.has_large_input(step) {
                    true => {
                        let words = saturating.words[index * S::LANES..].as_ptr().cast();
                        block.restore(simd, (top, column), &saturating.places[index..end], words)
                    }
                    false => 1,
                };
            }
        }
    }
}

impl SaturatedBlock {
    /// The inputs of a band through one tap. Rows past the end repeat the last.
    ///
    /// # Safety
    /// The tap and the band's first row must be within the block.
    #[inline(always)]
    unsafe fn inputs(&self, tap: usize, top: usize) -> [*const f32; BAND] {
        let mut inputs = [std::ptr::null(); BAND];
        for row in 0..BAND {
            let entry = self
                .taps
                .table
                .at(tap, (top + row).min(self.extent.rows - 1));
            // SAFETY: the entry is within the table.
            inputs[row] = unsafe { *entry }.wrapping_add(self.taps.offset);
        }
        inputs
    }

    /// Writes to the buffer, for each step, the bits of the sums of inputs that are set in some row
    /// of a band. Returns whether any sum is large.
    ///
    /// # Safety
    /// As for [`undo_saturation`], and the band must start within the block.
    #[inline(always)]
    unsafe fn mark_large_inputs<S: Simd>(&self, simd: S, top: usize) -> bool {
        let (zero, ones) = (simd.splat(0.0), simd.splat(f32::from_bits(0x0101_0101)));
        let mut all_marks = zero;
        for tap in 0..self.taps.count {
            // SAFETY: the lanes are within the tap's words, for which the buffer has room.
            unsafe {
                let (inputs, buffer) = (self.inputs(tap, top), self.buffer.add(tap * self.per_tap));
                for_vectors!(S, self.per_tap, |step, lanes| {
                    let mut marks = zero;
                    for input in inputs {
                        let input = simd.load_first(input.add(step), lanes);
                        marks = marks.or(simd.madd_u8i8(zero, input, ones));
                    }
                    simd.store_first(buffer.add(step), lanes, marks);
                    all_marks = all_marks.or(marks);
                });
            }
        }
        let lanes = simd.to_array(all_marks);
        lanes.iter().fold(0, |bits, lane| bits | lane.to_bits()) & LARGE != 0
    }

    /// # Safety
    /// The inputs must have been marked, and the step be within the depth.
    #[inline(always)]
    unsafe fn has_large_input(&self, step: usize) -> bool {
        // SAFETY: the buffer has a word for each step.
        unsafe { *self.buffer.add(step).cast::<u32>() & LARGE != 0 }
    }

    /// Mends a band in one column of vectors, whose places come first. Returns their number.
    ///
    /// # Safety
    /// The band's inputs must have been marked, and there must be a vector for each place.
    #[inline(always)]
    unsafe fn restore<S: Simd>(
        &self,
        simd: S,
        (top, column): (usize, usize),
        places: &[(usize, usize)],
        words: *const f32,
    ) -> usize {
        let (mut errors, mut count, mut tap) = ([simd.splat(0.0); BAND], 0, 0);
        // SAFETY: the steps are within the depth, and only sums within the extent are written.
        unsafe {
            let mut inputs = self.inputs(tap, top);
            while let Some(&(_, step)) = places.get(count).filter(|place| place.0 == column) {
                if self.has_large_input(step) {
                    if step >= (tap + 1) * self.per_tap {
                        tap = step / self.per_tap;
                        inputs = self.inputs(tap, top);
                    }
                    let weights = simd.load(words.add(count * S::LANES));
                    for row in 0..BAND {
                        let input = inputs[row].add(step - tap * self.per_tap).read_unaligned();
                        errors[row] =
                            simd.add_saturation_error(errors[row], simd.splat(input), weights);
                    }
                }
                count += 1;
            }
            let column = column - self.left;
            let lanes = S::LANES.min(self.extent.columns - column);
            for row in 0..BAND {
                if top + row < self.extent.rows {
                    let sums = self.sums.at(top + row, column);
                    simd.store_first(
                        sums,
                        lanes,
                        simd.load_first(sums, lanes).integer_sub(errors[row]),
                    );
                }
            }
        }
        count
    }
}
