//! A block of a matrix product, as register tiles in an order that suits the caches.
//!
//! The depth is cut into slices. For each slice the weights come a panel at a time, and every tile
//! of rows passes over that panel while it is in the nearest cache. Meanwhile the tiles fetch the
//! next panel from memory, so that weights used only once per run still cost almost nothing.

use std::ops::Range;

use tachylite_ir::{DType, Reduction};

use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::{Split, pieces};
use crate::base::view::View;
use crate::elements;
use crate::kernels::binder::Binder;
use crate::kernels::worker::{Slot, Worker};
use crate::microkernels::{
    Code, Compressed, Element, Indirection, PostOps, Prefetch, TILE_ROWS, TileArgs, limbs_len,
};
use crate::weights::Panels;

/// The most of the depth that one pass covers. Longer slices reload their sums less often, and
/// shorter ones keep a block's input in the second cache while the panels go by.
const SLICE: usize = 512;

/// Up to this many rows, decoding compact weights anew for each is quicker than widening them.
const FEW_ROWS: usize = 2;

/// The same for nibbles that meet the digits of a row.
const FEW_ROWS_OF_DIGITS: usize = 8;

/// The depth of a product: some taps, with the same number of elements read through each.
#[derive(Clone, Copy)]
pub struct Depth {
    total: usize,
    per_tap: usize,
    taps: Split,
    steps: Split,
}

impl Depth {
    pub fn new(taps: usize, per_tap: usize) -> Self {
        Self::in_slices(taps, per_tap, SLICE)
    }

    fn in_slices(taps: usize, per_tap: usize, longest: usize) -> Self {
        Self {
            total: taps * per_tap,
            per_tap,
            taps: Split::at_most(taps, 1, longest / per_tap.max(1)),
            // Slices start on cache lines of the input.
            steps: Split::at_most(per_tap, 16, longest),
        }
    }

    /// The rows of weights in the longest slice.
    fn longest(&self) -> usize {
        self.taps.longest() * self.steps.longest()
    }

    fn slices(&self) -> usize {
        self.taps.parts() * self.steps.parts().max(1)
    }

    /// A slice's taps, and its steps within each. A depth of nothing has one empty slice.
    fn slice(&self, index: usize) -> (Range<usize>, Range<usize>) {
        match self.steps.parts() {
            0 => (0..0, 0..0),
            parts => (
                self.taps.part(index / parts),
                self.steps.part(index % parts),
            ),
        }
    }

    /// A slice's rows of the weights.
    fn rows(&self, index: usize) -> Range<usize> {
        let (taps, steps) = self.slice(index);
        let start = taps.start * self.per_tap + steps.start;
        start..start + taps.len() * steps.len()
    }

    /// Takes scratch memory for one slice of one panel, or for a row of the input or its digits.
    pub fn panel_scratch(&self, binder: &mut Binder<'_>) -> Slot<f32> {
        let panel = self.longest() * binder.microkernels.panel_width();
        binder.scratch(panel.max(limbs_len(self.total)))
    }
}

/// What packed panels hold.
#[derive(Clone, Copy)]
pub enum PanelFormat {
    /// IntegerOp that tiles read as they are.
    Whole(Element),
    /// Floats in a compact form, and room to widen a slice of a panel.
    Compressed(Compressed, Slot<f32>),
}

impl PanelFormat {
    /// The rows of a panel that hold some steps of the depth.
    fn rows(self, steps: Range<usize>) -> Range<usize> {
        match self {
            Self::Whole(_) => steps,
            Self::Compressed(form, _) => {
                form.block_row(steps.start)..form.block_row(steps.end + form.block - 1)
            }
        }
    }
}

/// The weights of a block.
#[derive(Clone, Copy)]
pub enum Rhs<'a> {
    Packed {
        stored: PanelFormat,
        /// The block's first panel.
        start: *const f32,
        /// The first panel of the block that this thread is likely to compute next.
        then: Option<*const f32>,
    },
    /// Weights that are packed a slice of a panel at a time, just before they are used.
    Live {
        view: &'a View,
        /// The block's first row and column in the view.
        corner: (usize, usize),
        spare: Slot<f32>,
    },
}

impl Rhs<'_> {
    /// The panels at `base` from a matrix and a column on, and those that are likely to follow.
    pub fn packed(
        base: *mut u8,
        stored: PanelFormat,
        panels: Panels,
        first: (usize, usize),
        then: Option<(usize, usize)>,
    ) -> Self {
        let panel = |(matrix, column)| {
            base.cast_const()
                .cast::<f32>()
                .wrapping_add(panels.offset(matrix, column))
        };
        Self::Packed {
            stored,
            start: panel(first),
            then: then.map(panel),
        }
    }
}

/// Computes a block of very few rows one row at a time, if that spares preparing the weights.
/// Returns whether it did.
///
/// # Safety
/// As for [`multiply`], and there must be a single tap with `depth > 0` elements.
unsafe fn multiply_rows(
    worker: &Worker<'_>,
    taps: Indirection,
    depth: usize,
    factors: Rhs<'_>,
    extent: Extent,
    finish: &PostOps,
) -> bool {
    let microkernels = worker.microkernels;
    // SAFETY: the table has an address for each row of the extent.
    let input = |row: usize| unsafe { *taps.table.at(0, row) }.wrapping_add(taps.offset);
    match factors {
        Rhs::Live { view, corner, .. } if extent.rows == 1 && view.dtype == DType::F32 => {
            let block = Block::new(0..depth, 0..extent.columns).shifted(corner.0, corner.1);
            let (base, size) = (worker.base(view.place), block.extent());
            // SAFETY: the row has the depth's elements, and the block is within the view.
            unsafe {
                match (
                    view.matrix(base, &block),
                    view.transposed_matrix(base, &block),
                ) {
                    (Some(matrix), _) => microkernels.gemv(input(0), matrix.cast(), size, finish),
                    (_, Some(transpose)) => {
                        microkernels.gemv_transposed(input(0), transpose.cast(), size, finish)
                    }
                    _ => return false,
                }
            }
        }
        Rhs::Packed {
            stored: PanelFormat::Compressed(form, spare),
            start,
            ..
        } => {
            // Offsets meet the sum of a block apart from the codes, which would make NaN of an
            // infinity.
            let is_finite = |row: usize| {
                let (row, mut sum) = (MatrixPtr::dense(input(row).cast_mut(), depth), 0.0_f32);
                // SAFETY: the row has the depth's elements, and is only read.
                unsafe { microkernels.fold(Reduction::Sum, row, &mut sum, Extent::new(1, depth)) };
                sum.is_finite()
            };
            let takes_digits = form.code == Code::Nibble && microkernels.has_int4_gemv();
            let most_rows = match takes_digits {
                true => FEW_ROWS_OF_DIGITS,
                false => FEW_ROWS,
            };
            if extent.rows > most_rows || (form.has_offsets && !(0..extent.rows).all(is_finite)) {
                return false;
            }
            let digits = worker.scratch(spare);
            for row in 0..extent.rows {
                let (size, finish) = (Extent::new(depth, extent.columns), finish.from(row, 0));
                // SAFETY: the row and the panels are the block's, and the spare holds the digits.
                unsafe {
                    match takes_digits && microkernels.write_limbs(form, input(row), depth, digits)
                    {
                        true => microkernels.gemv_int4(form, digits, start, size, &finish),
                        false => {
                            microkernels.gemv_compressed(form, input(row), start, size, &finish)
                        }
                    }
                }
            }
        }
        _ => return false,
    }
    true
}

/// Computes a block.
///
/// # Safety
/// `taps` must have an address for each row and tap, with the depth's elements after it. The
/// weights and the strips of `finish` must cover the extent, which must not be empty.
pub unsafe fn multiply(
    worker: &Worker<'_>,
    taps: Indirection,
    depth: &Depth,
    factors: Rhs<'_>,
    extent: Extent,
    finish: &PostOps,
) {
    let is_flat = taps.count == 1 && depth.per_tap > 0;
    // SAFETY: the contract is the same.
    if is_flat && unsafe { multiply_rows(worker, taps, depth.per_tap, factors, extent, finish) } {
        return;
    }
    let microkernels = worker.microkernels;
    let (element, is_streamed) = match factors {
        Rhs::Packed {
            stored: PanelFormat::Whole(element),
            ..
        } => (element, extent.rows <= TILE_ROWS),
        _ => (Element::Float, false),
    };
    // One tile uses each weight once. Memory is quickest when they are simply read in order.
    let depth = match is_streamed {
        true => Depth::in_slices(taps.count, depth.per_tap, usize::MAX),
        false => *depth,
    };
    let (lanes, width, slices) = (
        microkernels.lanes(),
        microkernels.panel_width(),
        depth.slices(),
    );
    let padded = |column: usize| (extent.columns - column).min(width).next_multiple_of(lanes);
    for index in 0..slices {
        let ((slice_taps, steps), rows) = (depth.slice(index), depth.rows(index));
        let is_last = index + 1 == slices;
        // The residual comes first, since the output may be in its place.
        let finish = PostOps {
            start: if index == 0 {
                finish.start
            } else {
                Some(finish.output)
            },
            residual: finish.residual.filter(|_| index == 0),
            clamp: finish.clamp.filter(|_| is_last),
            output: finish.output,
        };
        for columns in pieces(0..extent.columns, width) {
            let (weights, upcoming) = match factors {
                Rhs::Packed {
                    stored,
                    start,
                    then,
                } => {
                    let height = stored.rows(0..depth.total).end;
                    let part = |first: *const f32, column, steps: Range<usize>| {
                        let rows = stored.rows(steps);
                        Prefetch {
                            start: first
                                .wrapping_add(column * height + rows.start * padded(column)),
                            len: rows.len() * padded(column),
                        }
                    };
                    let upcoming = match then {
                        _ if is_streamed => Prefetch::NONE,
                        _ if columns.end < extent.columns => part(start, columns.end, rows.clone()),
                        _ if !is_last => part(start, 0, depth.rows(index + 1)),
                        Some(then) => part(then, 0, depth.rows(0)),
                        None => Prefetch::NONE,
                    };
                    let at = |steps| part(start, columns.start, steps).start.cast_mut();
                    match stored {
                        PanelFormat::Whole(_) => (at(rows.clone()), upcoming),
                        PanelFormat::Compressed(form, spare) => {
                            let [panel, wide] = [at(0..0), worker.scratch(spare)]
                                .map(|first| MatrixPtr::dense(first, padded(columns.start)));
                            // SAFETY: slices start on multiples of 16 steps, and the spare holds
                            // one.
                            unsafe { microkernels.widen(form, panel, rows.clone(), wide) };
                            (wide.start, upcoming)
                        }
                    }
                }
                Rhs::Live {
                    view,
                    corner,
                    spare,
                } => {
                    let block =
                        Block::new(rows.clone(), columns.clone()).shifted(corner.0, corner.1);
                    let panel = MatrixPtr::dense(worker.scratch(spare), padded(columns.start));
                    // SAFETY: the block is within the view, and the spare holds a slice of a panel.
                    unsafe {
                        elements::load(
                            microkernels,
                            view,
                            worker.base(view.place),
                            &block,
                            panel.cast(),
                        )
                    };
                    (panel.start, Prefetch::NONE)
                }
            };
            let panel = TileArgs {
                extent: Extent::new(extent.rows, columns.len()),
                taps: Indirection {
                    table: taps.table.from(slice_taps.start, 0),
                    count: slice_taps.len(),
                    offset: taps.offset + steps.start,
                },
                depth: steps.len(),
                weights: MatrixPtr::dense(weights, padded(columns.start)),
                upcoming,
                finish: finish.from(0, columns.start),
            };
            // SAFETY: the panel is a part of the caller's block and depth.
            unsafe { microkernels.multiply(element, &panel) };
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
