//! Loads of rows whose elements come in pairs that are swapped or alike, as in an interleaved
//! rotary embedding or a picture of twice the width. As runs of two they would be many times slower.

use super::{ComputeType, load};
use crate::base::axis::{Axis, Mode};
use crate::base::matrix::{AnyMatrixPtr, Block};
use crate::base::view::View;
use crate::microkernels::Microkernels;
use crate::simd::MAX_LANES;

/// Loads such a block in plain order and rearranges it in place, or says that it is none.
///
/// # Safety
/// As for [`load`].
#[inline]
pub(super) unsafe fn try_load(
    microkernels: &dyn Microkernels,
    view: &View,
    base: *mut u8,
    block: &Block,
    values: AnyMatrixPtr,
) -> bool {
    let (Block { rows, columns }, step) = (block, view.columns.inner_stride());
    if step > 0 || (columns.start | columns.end) % 2 != 0 {
        return false;
    }
    let Some((outer, Mode { size: 2, .. })) = view.columns.split_inner() else {
        return false;
    };
    if step < -1 || ComputeType::of(view.dtype).size() != size_of::<u32>() {
        return false;
    }
    let (mut plain, count) = (view.clone(), columns.len() / 2);
    let words = values.cast::<u32>();
    // SAFETY: the plain view has the same elements, and every pair lies within a row of the values.
    unsafe {
        if step == 0 {
            plain.columns = outer;
            let halves = Block::new(rows.clone(), columns.start / 2..columns.end / 2);
            load(
                microkernels,
                &plain,
                base,
                &halves,
                words.from(0, count).cast(),
            );
        } else {
            (plain.columns, plain.offset) =
                (Axis::join([&outer, &Axis::linear(2, 1)]), view.offset - 1);
            load(microkernels, &plain, base, block, values);
        }
        microkernels.autovectorizer().run::<(), _>(
            &mut [],
            #[inline(always)]
            move |_| {
                for row in (0..rows.len()).map(|row| words.at(row, 0)) {
                    match step {
                        0 => repeat(row, count),
                        _ => swap(row.cast(), count),
                    }
                }
            },
        );
    }
    true
}

/// # Safety
/// There must be so many pairs.
#[inline(always)]
unsafe fn swap(pairs: *mut u64, count: usize) {
    for pair in (0..count).map(|at| pairs.wrapping_add(at)) {
        // SAFETY: the caller vouches for the pair.
        unsafe { pair.write_unaligned(pair.read_unaligned().rotate_left(u32::BITS)) };
    }
}

/// Fills a row with two of each word of its second half. No word is overwritten before it is read.
///
/// # Safety
/// The row must have twice `count` words.
#[inline(always)]
unsafe fn repeat(row: *mut u32, count: usize) {
    let twice = |word: u32| u64::from(word) << u32::BITS | u64::from(word);
    let (whole, pairs) = (count - count % MAX_LANES, row.cast::<u64>());
    // SAFETY: every word is within the row.
    unsafe {
        for at in (0..whole).step_by(MAX_LANES) {
            let words = row.add(count + at).cast::<[u32; MAX_LANES]>().read();
            for (lane, word) in words.into_iter().enumerate() {
                pairs.add(at + lane).write_unaligned(twice(word));
            }
        }
        for at in whole..count {
            pairs.add(at).write_unaligned(twice(*row.add(count + at)));
        }
    }
}
