//! Matmuls and convolutions: a tiled GEMM for many rows, as in prefill, or a GEMV for few, as in
//! decode.

mod conv;
mod cost;
mod gathered;
mod gemv;
mod operands;
mod packing;
mod quantized;
mod tiled;
mod tiling;

use tachylite_ir::{DType, Operand, Result};

use super::{Anchor, KernelContext, is_coalesced_view};
use crate::link::Linked;
pub(super) use conv::Convolution;
pub(super) use gathered::GatherMatMul;
use operands::GemmOperands;

pub(super) struct MatMul {
    pub accumulator: DType,
}

impl Anchor for MatMul {
    fn fuses_prologue(&self, position: usize, operand: &Operand) -> bool {
        is_coalesced_view(operand, 1) || (position == 1 && is_coalesced_view(operand, 2))
    }

    fn uses_fragment_layout(&self) -> bool {
        true
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let gemm = GemmOperands::matmul(context, self.accumulator)?;
        link(context, &gemm, self.accumulator)
    }
}

fn link(context: KernelContext, gemm: &GemmOperands, accumulator: DType) -> Result<Vec<Linked>> {
    match context.fits_32_bits(accumulator) && !gemv::suits(context, gemm) {
        true => Ok(vec![tiled::link(context, gemm, accumulator)?]),
        false => gemv::link(context, gemm, accumulator),
    }
}
