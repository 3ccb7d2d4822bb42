//! The right-hand side of a GEMM's block.

use std::ops::Range;

use tachylite_ir::DType;

use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::base::view::View;
use crate::elements;
use crate::kernels::worker::Worker;
use crate::microkernels::{Compressed, GemmSpec};
use crate::weights::Panels;

/// The rows that become pairs of `bf16` at a time, so that their `f32` stay in L1.
pub(super) const PAIRED_ROWS: usize = 32;

#[derive(Clone, Copy)]
pub enum Rhs<'a> {
    /// Constant weights.
    Packed(PackedRhs),
    /// A matrix that is packed a K block of a panel at a time, just before that is used.
    Unpacked {
        view: &'a View,
        /// The block's first row and column in the view.
        corner: (usize, usize),
    },
}

#[derive(Clone, Copy)]
pub struct PackedRhs {
    pub panels: Panels,
    /// `None` if the panels are in the microkernel's own layout.
    pub compression: Option<Compressed>,
    /// The block's first panel.
    pub start: *const f32,
    /// The first panel of the block that this thread is likely to compute next.
    pub next: Option<*const f32>,
}

impl Rhs<'_> {
    /// Writes a block of one panel in its compute type.
    ///
    /// # Safety
    /// The RHS must be compressed or unpacked, and have the block, which must start on a multiple of
    /// eight. `buffer` must hold it, and be as wide as the panel with its padding.
    pub(super) unsafe fn read(&self, worker: &Worker<'_>, block: &Block, buffer: MatrixPtr) {
        let microkernels = worker.microkernels;
        // SAFETY: the contract is the same.
        unsafe {
            match *self {
                Self::Packed(packed) => {
                    let form = packed.compression.expect("whole panels are read in place");
                    let panel = packed.panel(block.columns.start, buffer.stride as usize);
                    microkernels.decompress(form, panel, block.rows.clone(), buffer);
                }
                Self::Unpacked { view, corner } => {
                    let (base, block) =
                        (worker.base(view.place), block.shifted(corner.0, corner.1));
                    elements::load(microkernels, view, base, &block, buffer.cast());
                }
            }
        }
    }

    /// Writes a block of one panel as words, each with the `bf16` of two rows.
    ///
    /// # Safety
    /// As for [`Self::read`], but `buffer` needs half the rows and [`PAIRED_ROWS`] more.
    pub(super) unsafe fn read_pairs(&self, worker: &Worker<'_>, block: &Block, buffer: MatrixPtr) {
        let (microkernels, extent) = (worker.microkernels, block.extent());
        // SAFETY: every part lies within the block, and has its place in the buffer.
        unsafe {
            if let Self::Unpacked { view, corner } = *self
                && view.dtype == DType::BF16
            {
                let (base, block) = (worker.base(view.place), block.shifted(corner.0, corner.1));
                if let Some(rows) = view.matrix(base, &block) {
                    return microkernels.pair_rows(DType::BF16, rows, buffer, extent);
                }
                // Along a column, as in attention's keys, the pairs are words already.
                if let Some(columns) = view.transposed_matrix(base, &block)
                    && columns.stride % 2 == 0
                    && extent.rows % 2 == 0
                {
                    let words = MatrixPtr {
                        start: columns.start.cast(),
                        stride: columns.stride / 2,
                    };
                    let extent = Extent::new(extent.columns, extent.rows / 2);
                    return microkernels.transpose(words, buffer, extent);
                }
            }
            for rows in pieces(block.rows.clone(), PAIRED_ROWS) {
                let words = buffer.from((rows.start - block.rows.start) / 2, 0);
                let part = Block::new(rows, block.columns.clone());
                self.read(worker, &part, words);
                microkernels.pair_rows(DType::F32, words.cast(), words, part.extent());
            }
        }
    }
}

impl PackedRhs {
    /// The panels at `base` from a matrix and a column on, and those that are likely to follow.
    pub fn new(
        base: *mut u8,
        panels: Panels,
        first: (usize, usize),
        next: Option<(usize, usize)>,
    ) -> Self {
        let panel = |(matrix, column)| {
            (base.cast_const().cast::<f32>()).wrapping_add(panels.offset(matrix, column))
        };
        Self {
            panels,
            compression: None,
            start: panel(first),
            next: next.map(panel),
        }
    }

    /// The panel that starts at one of the block's columns, and is `width` wide with its padding.
    pub(super) fn panel(&self, column: usize, width: usize) -> MatrixPtr {
        let start = self.start.wrapping_add(self.panels.offset(0, column));
        MatrixPtr::dense(start.cast_mut(), width)
    }

    /// The words of each column that hold a block of K.
    pub fn words_for(&self, spec: &GemmSpec, k: Range<usize>) -> Range<usize> {
        match self.compression {
            Some(form) => {
                let [start, end] = [k.start, k.end].map(|words| words * spec.per_word());
                form.words_before(start)..form.words_before(end + form.block - 1)
            }
            None if spec.needs_packing() => spec.padded_k(k.start)..spec.padded_k(k.end),
            None => k,
        }
    }
}
