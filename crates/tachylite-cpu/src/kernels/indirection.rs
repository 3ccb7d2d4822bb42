//! The indirection buffer, as in XNNPACK: a chunk lays out the address that each row reads through
//! each tap, so a convolution needs no im2col.

use std::ops::Range;

use super::binder::Binder;
use super::worker::{Slot, Worker};
use crate::base::matrix::{Extent, MatrixPtr};
use crate::base::window::{TapSource, Windowed};
use crate::microkernels::Indirection;

/// With fewer channels than this, a tap is too short to repay loading its row addresses, and the
/// taps along the last axis are read as one.
const FEW_CHANNELS: usize = 16;

/// The addresses in a buffer: 64 KiB, which bounds the rows of a chunk when there are many taps.
const MAX_ENTRIES: usize = 8192;

pub struct IndirectionBuffer {
    /// The number of taps, and the elements read through each.
    pub taps: usize,
    pub depth: usize,
    entries: Slot<*const f32>,
    /// What is read in the padding, if the window reaches any.
    padding: Option<(f32, Slot<f32>)>,
    /// Room for copies of merged taps, if taps are merged.
    patches: Option<Slot<f32>>,
}

impl IndirectionBuffer {
    /// The most rows that a buffer for this input should have.
    pub fn max_rows(input: &Windowed) -> usize {
        MAX_ENTRIES / input.window.taps()
    }

    /// A buffer whose taps each read `extent.columns` elements, or `padding` outside.
    pub fn new(binder: &mut Binder<'_>, input: &Windowed, extent: Extent, padding: f32) -> Self {
        Self::with_taps(binder, input, input.window.taps(), extent, padding)
    }

    /// Like [`Self::new`], for a GEMM. It sums over taps and channels alike, so they may merge.
    pub fn for_gemm(
        binder: &mut Binder<'_>,
        input: &Windowed,
        extent: Extent,
        padding: f32,
    ) -> Self {
        let (inner, channels) = (input.window.inner, extent.columns);
        let is_adjacent = inner.dilation == 1 && inner.input_stride == channels as isize;
        if !(is_adjacent && inner.taps > 1 && (1..FEW_CHANNELS).contains(&channels)) {
            return Self::new(binder, input, extent, padding);
        }
        let taps = input.window.outer_taps();
        let extent = Extent::new(extent.rows, inner.taps * channels);
        Self {
            patches: Some(binder.scratch(taps * extent.len())),
            ..Self::with_taps(binder, input, taps, extent, padding)
        }
    }

    fn with_taps(
        binder: &mut Binder<'_>,
        input: &Windowed,
        taps: usize,
        extent: Extent,
        padding: f32,
    ) -> Self {
        let is_padded = input.window.is_padded();
        Self {
            taps,
            depth: extent.columns,
            padding: is_padded.then(|| (padding, binder.scratch(extent.columns))),
            entries: binder.scratch(extent.rows * taps),
            patches: None,
        }
    }

    /// The taps of some rows, for an input `shift` elements further on.
    ///
    /// # Safety
    /// The buffer must have been made for this input and at least this many rows.
    pub unsafe fn fill(
        &self,
        worker: &Worker<'_>,
        input: &Windowed,
        shift: isize,
        rows: Range<usize>,
    ) -> Indirection {
        let table = MatrixPtr::dense(worker.scratch(self.entries), rows.len());
        let mut source = TapSource {
            input: worker.element(input.place, input.offset + shift),
            padding: std::ptr::null(),
        };
        // SAFETY: each slot was sized for these rows and taps.
        unsafe {
            if let Some((value, slot)) = self.padding {
                std::slice::from_raw_parts_mut(worker.scratch(slot), self.depth).fill(value);
                source.padding = worker.scratch(slot);
            }
            match self.patches {
                Some(patches) => {
                    input
                        .window
                        .fill_merged(source, rows, table, worker.scratch(patches))
                }
                None => input.window.fill(source, rows, table),
            }
        }
        Indirection {
            table,
            count: self.taps,
            offset: 0,
        }
    }
}

/// The single tap of a matrix whose rows start at the given addresses.
///
/// # Safety
/// `table` must have room for them all.
pub unsafe fn rows_at(table: *mut *const f32, rows: impl Iterator<Item = *mut f32>) -> Indirection {
    for (row, address) in rows.enumerate() {
        // SAFETY: the caller has made room.
        unsafe { *table.add(row) = address };
    }
    Indirection {
        table: MatrixPtr::dense(table, 0),
        count: 1,
        offset: 0,
    }
}
