//! Matmuls and convolutions: a tiled GEMM, or a GEMV if there are few rows.

mod blocks;
mod cost;
mod gemv;
mod operands;
mod packing;
mod tiled;
mod tiling;

use tachylite_ir::{Conv, DType, Result};

use super::KernelContext;
use crate::link::Linked;
pub(crate) use blocks::CodeBits;
use operands::GemmOperands;
pub(super) use tiled::specialize_fragment;
pub(super) use tiling::VECTOR_BYTES;

pub(super) fn matmul(context: KernelContext, accumulator: DType) -> Result<Vec<Linked>> {
    link(
        context,
        GemmOperands::matmul(context, accumulator)?,
        accumulator,
    )
}

pub(super) fn conv(context: KernelContext, conv: &Conv) -> Result<Vec<Linked>> {
    link(
        context,
        GemmOperands::conv(context, conv)?,
        conv.accumulator,
    )
}

fn link(context: KernelContext, gemm: GemmOperands, accumulator: DType) -> Result<Vec<Linked>> {
    match context.fits_32_bits(accumulator) && !gemv::suits(context, &gemm) {
        true => Ok(vec![tiled::link(context, &gemm, accumulator)?]),
        false => gemv::link(context, &gemm, accumulator),
    }
}
