//! Gathered matmul.

use tachylite_ir::{Result, TensorType, bail};

use crate::driver::Hardware;
use crate::kernel::{Anchor, KernelContext};
use crate::link::Linked;

pub(in crate::kernel) struct GatherMatMul;

impl Anchor for GatherMatMul {
    fn fits(&self, _: &Hardware, _: &[&TensorType]) -> bool {
        false
    }

    fn link(&self, _: KernelContext) -> Result<Vec<Linked>> {
        bail!(Internal, "a gathered matmul was not decomposed")
    }
}
