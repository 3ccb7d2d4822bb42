//! The interface of a GEMM microkernel.

use super::pack;
use super::spec::GemmSpec;
use crate::base::matrix::{Block, Extent, MatrixPtr};
use crate::microkernels::args::{Indirection, TileArgs};

/// The innermost loops of a GEMM. A value exists only where the processor has its instructions.
pub trait GemmMicrokernel: Send + Sync {
    fn spec(&self) -> &'static GemmSpec;

    /// Prepares the calling thread for a series of [`Self::run`], as by loading a tile
    /// configuration.
    fn set_up_thread(&self) {}

    /// Undoes [`Self::set_up_thread`].
    fn release_thread(&self) {}

    /// Multiplies any number of rows by one RHS panel, and applies the post-ops.
    ///
    /// A packed LHS has one tap, and its indirection buffer points to each row's first element in
    /// its panel. The depth is then whole steps.
    ///
    /// # Safety
    /// The thread must be set up. The extent must be at least one row high and at most `nr` wide,
    /// and the operands must cover it in the layouts of the spec.
    unsafe fn run(&self, args: &TileArgs);

    /// Packs a block of the LHS into consecutive panels. Its columns count the words of all taps.
    ///
    /// # Safety
    /// `input` must have the block, in taps of `per_tap` words, and `panels` room for it.
    unsafe fn pack_lhs(&self, input: Indirection, per_tap: usize, block: &Block, panels: *mut f32) {
        // SAFETY: the contract is the same.
        unsafe { pack::lhs(self.spec(), input, per_tap, block, panels) }
    }

    /// Packs a row-major matrix of words, K by at most `nr`, into one panel.
    ///
    /// # Safety
    /// `matrix` must hold the extent, and `panel` have room for it.
    unsafe fn pack_rhs(&self, matrix: MatrixPtr, extent: Extent, panel: *mut f32) {
        // SAFETY: the contract is the same.
        unsafe { pack::rhs(self.spec(), matrix, extent, panel) }
    }
}
