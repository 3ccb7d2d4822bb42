//! Packing into any layout that a [`GemmSpec`] can state, a word at a time. A microkernel may
//! bring quicker loops of its own.

use super::spec::GemmSpec;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::base::partition::pieces;
use crate::microkernels::args::Indirection;

/// Writes a panel `width` wide of `size.columns` lines, each of `size.rows` words. A line is a row
/// of the LHS or a column of the RHS, and `word` reads a line at a position along K.
///
/// # Safety
/// `panel` must have room for `width` packed lines.
unsafe fn write_panel(
    spec: &GemmSpec,
    (width, interleave): (usize, usize),
    size: Extent,
    word: impl Fn(usize, usize) -> f32,
    panel: *mut f32,
) {
    let group = interleave / spec.per_word();
    for k in 0..spec.padded_k(size.rows) {
        let first = k / group * group * width + k % group;
        for line in 0..width {
            let value = match k < size.rows && line < size.columns {
                true => word(line, k),
                false => 0.0,
            };
            // SAFETY: the word lies within the panel.
            unsafe { *panel.add(first + line * group) = value };
        }
    }
}

/// # Safety
/// As for [`GemmMicrokernel::pack_lhs`](super::GemmMicrokernel::pack_lhs).
pub(super) unsafe fn lhs(
    spec: &GemmSpec,
    input: Indirection,
    per_tap: usize,
    block: &Block,
    mut panel: *mut f32,
) {
    let (depth, interleave) = (
        block.columns.len(),
        spec.lhs_interleave.unwrap_or(spec.k_step),
    );
    for rows in pieces(block.rows.clone(), spec.mr) {
        let word = |row: usize, k: usize| {
            let k = block.columns.start + k;
            // SAFETY: the row and the word are within the block.
            unsafe {
                let start = *input.table.at(k / per_tap, rows.start + row);
                start.add(input.offset + k % per_tap).read_unaligned()
            }
        };
        // SAFETY: there is room for a panel for every `mr` rows.
        unsafe {
            write_panel(
                spec,
                (spec.mr, interleave),
                Extent::new(depth, rows.len()),
                word,
                panel,
            )
        };
        panel = panel.wrapping_add(spec.mr * spec.padded_k(depth));
    }
}

/// # Safety
/// As for [`GemmMicrokernel::pack_rhs`](super::GemmMicrokernel::pack_rhs).
pub(super) unsafe fn rhs(spec: &GemmSpec, matrix: MatrixPtr, extent: Extent, panel: *mut f32) {
    let width = extent.columns.next_multiple_of(spec.n_step);
    // SAFETY: only elements within the extent are read.
    let word = |column: usize, k: usize| unsafe { *matrix.at(k, column) };
    // SAFETY: the caller has made room.
    unsafe { write_panel(spec, (width, spec.rhs_interleave), extent, word, panel) }
}
