//! What a target tells the passes about its kernels: which composites it has, and what they can fuse.

use tachylite_ir::{Constant, Layout, Op, Operand, Projection, TensorType};

/// The kernels that a target can build.
///
/// Every target must build any kernel without an anchor, and any anchor that it supports with
/// contiguous operands and one contiguous store. Whatever it declines here is split into those.
pub trait Limits {
    /// Whether the target has a kernel for this composite, such as a softmax or an attention. If not,
    /// the operator is decomposed.
    fn has_composite(&self, _op: &Op, _inputs: &[&TensorType]) -> bool {
        true
    }

    /// Whether this matmul or convolution of `u8`s and constant `i8`s is quicker than the same one
    /// of floats.
    fn multiplies_integers(&self, _op: &Op, _inputs: &[&TensorType]) -> bool {
        false
    }

    /// Whether one kernel for this projection is quicker than those of its parts. A gate changes how
    /// the weights are packed, so whether it fuses should not depend on the rows.
    fn fuses_projection(&self, _: &Projection, _rows: &TensorType, _weights: &Constant) -> bool {
        false
    }

    /// Whether the anchor can compute this operand as it loads it.
    fn fuses_prologue(&self, anchor: &Op, position: usize, operand: &Operand) -> bool;

    /// Whether the anchor can run any epilogue, with loads of any layout and several stores.
    fn fuses_epilogue(&self, anchor: &Op) -> bool;

    /// Whether an anchor that takes epilogues can store through this permuting layout.
    fn fuses_store(&self, anchor: &Op, layout: &Layout) -> bool;

    /// The most inputs and results that one kernel may have together; at least 8.
    fn max_buffers(&self) -> usize;
}

/// The limits of an ideal target, which fuses everything.
#[derive(Clone, Copy, Debug)]
pub struct Unlimited;

impl Limits for Unlimited {
    fn multiplies_integers(&self, _: &Op, _: &[&TensorType]) -> bool {
        true
    }

    fn fuses_projection(&self, _: &Projection, _: &TensorType, _: &Constant) -> bool {
        true
    }

    fn fuses_prologue(&self, _: &Op, _: usize, _: &Operand) -> bool {
        true
    }

    fn fuses_epilogue(&self, _: &Op) -> bool {
        true
    }

    fn fuses_store(&self, _: &Op, _: &Layout) -> bool {
        true
    }

    fn max_buffers(&self) -> usize {
        usize::MAX
    }
}
