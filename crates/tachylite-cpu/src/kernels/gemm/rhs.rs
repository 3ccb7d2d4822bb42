//! The right-hand side of a GEMM's block.

use std::ops::Range;

use crate::base::view::View;
use crate::microkernels::{Compressed, GemmSpec};
use crate::weights::Panels;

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

    /// The words of each column that hold a block of K.
    pub fn words_for(&self, spec: &GemmSpec, k: Range<usize>) -> Range<usize> {
        match self.compression {
            Some(form) => form.words_before(k.start)..form.words_before(k.end + form.block - 1),
            None if spec.needs_packing() => spec.packed_len(k.start)..spec.packed_len(k.end),
            None => k,
        }
    }
}
