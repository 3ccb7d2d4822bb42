//! Matmuls and convolutions: a tiled GEMM for many rows, as in prefill, or a GEMV for few, as in
//! decode.

mod conv;
mod cost;
mod gathered;
mod gemv;
mod operands;
mod packing;
mod quantized;
mod reduced;
mod tiled;
mod tiling;

use tachylite_ir::{Constant, DType, Dim, Operand, Projection, Result, TensorType, bail};

use super::{Anchor, KernelContext, is_coalesced_view};
use crate::gpu::Gpu;
use crate::link::Linked;
pub(super) use conv::Convolution;
pub(super) use gathered::GatherMatMul;
use gemv::Gemv;
use operands::GemmOperands;
use packing::Packing;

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
        let gemm = GemmOperands::matmul(context, self.accumulator, None)?;
        link(context, &gemm, self.accumulator)
    }
}

/// A matmul with a norm before it or a gate after it. Every shader can gate its results, but only a
/// GEMV can normalise its row.
pub(super) struct FusedProjection(pub Projection);

impl FusedProjection {
    /// Whether there is a kernel that is quicker than those of the parts. There is only for weights that
    /// are packed anyway, since a gate needs their columns interleaved.
    pub fn pays(&self, gpu: &Gpu, rows: &TensorType, weights: &Constant) -> bool {
        let (dtype, depth) = (weights.dtype(), weights.shape()[0]);
        let is_compressed = quantized::compressed(weights).is_some();
        // A probe that fails will do so again for the matmul itself, which reports it.
        let layout = gpu.fragment_layout(dtype).ok().flatten().filter(|_| {
            let bytes = dtype.bytes_for(weights.count()) as u64;
            (1..=gpu.hardware.allocation_bytes.min(i32::MAX as u64)).contains(&bytes)
        });
        let has_gemv = is_compressed || layout.is_some_and(|layout| layout.unit_order.is_some());
        let is_one_row = rows.shape.count() == Dim::from(depth);
        match self.0.norm {
            Some(_) => has_gemv && is_one_row && gemv::holds_row(&gpu.hardware, depth, dtype),
            None => is_compressed || layout.is_some(),
        }
    }
}

impl Anchor for FusedProjection {
    fn fuses_prologue(&self, position: usize, operand: &Operand) -> bool {
        position != 1 && is_coalesced_view(operand, 1)
    }

    fn uses_fragment_layout(&self) -> bool {
        true
    }

    fn link(&self, context: KernelContext) -> Result<Vec<Linked>> {
        let gemm = GemmOperands::matmul(context, DType::F32, Some(self.0))?;
        link(context, &gemm, DType::F32)
    }
}

fn link(context: KernelContext, gemm: &GemmOperands, accumulator: DType) -> Result<Vec<Linked>> {
    let packing = Packing::of(context, gemm)?;
    if let Some(gemv) = Gemv::of(context, gemm, packing.as_ref()) {
        Ok(vec![gemv.link()?])
    } else if gemm.norm.is_some() {
        bail!(
            Unsupported,
            "only one row by packed weights can have a norm"
        )
    } else if !context.fits_32_bits(accumulator) || reduced::suits(context, gemm) {
        reduced::link(context, gemm, accumulator)
    } else {
        Ok(vec![tiled::link(context, gemm, packing, accumulator)?])
    }
}
