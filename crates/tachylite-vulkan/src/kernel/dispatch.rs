//! Dispatch by operator: linking a kernel, whether a device supports it, and what it may fuse. Each
//! asks the operator's [`anchor`].

use tachylite_ir::{
    Constant, DType, Fused, Layout, Op, Operand, Projection, Result, ScalarOp, TensorType, ensure,
    error,
};
use tachylite_passes::Limits;

use super::{KernelContext, anchor, elementwise, gemm};
use crate::driver::Hardware;
use crate::gpu::Gpu;
use crate::link::{Linked, is_emitted};

/// The inputs and outputs of a kernel: their addresses fit in push constants, with room for some sizes.
const MAX_BUFFERS: usize = 12;

/// The passes of a fused kernel, which run one after the other.
pub(crate) fn link(context: KernelContext) -> Result<Vec<Linked>> {
    let Some(op) = &context.fused.anchor else {
        return elementwise::link(context);
    };
    let anchor = anchor(op).ok_or_else(|| error!(Internal, "{} is not an anchor", op.name()))?;
    anchor.link(context)
}

/// The type whose fragment layout a kernel would use: that of its second operand.
pub(crate) fn fragment_type(fused: &Fused) -> Option<DType> {
    let anchor = anchor(fused.anchor.as_ref()?)?;
    (anchor.uses_fragment_layout()).then(|| fused.operands[1].dtype())
}

/// Succeeds if a device can run `op` on such inputs, and else says what it lacks.
pub(crate) fn supports(hardware: &Hardware, op: &Op, inputs: &[&TensorType]) -> Result<()> {
    let result = op.infer(inputs)?;
    for ty in inputs.iter().copied().chain(result.tensors()) {
        let (is_present, feature) = match ty.dtype {
            DType::F64 => (hardware.float64, "64-bit floats"),
            dtype if dtype.bits() == 64 => (hardware.int64, "64-bit integers"),
            dtype if dtype.bits() == 16 => (hardware.storage_16_bit, "16-bit storage"),
            dtype if dtype.bits() == 8 => (hardware.storage_8_bit, "8-bit storage"),
            _ => continue,
        };
        ensure!(
            is_present,
            Unsupported,
            "{} needs {feature}, which the device lacks",
            ty.dtype
        );
    }
    let typed = match op {
        // Its last input may be the lengths.
        Op::PagedAttention(_) => inputs.first(),
        _ => inputs.last(),
    };
    let dtype = typed.map_or(DType::F32, |input| input.dtype);
    let has_kernel = match op {
        Op::Elementwise(scalar) => is_emitted(*scalar, dtype),
        // These composites have no kernel, and are decomposed.
        Op::ArgReduce(_) | Op::GatherElements | Op::GatherReduce { .. } | Op::NonZero => true,
        Op::Determinant | Op::Inverse => true,
        Op::LogSoftmax => is_emitted(ScalarOp::Exp, dtype),
        // Lowering makes these into loads, stores and elementwise work.
        Op::Check(_) | Op::Append | Op::GetTupleElem { .. } | Op::Fused(_) => true,
        _ if op.is_leaf() || op.is_view() => true,
        _ => anchor(op)
            .ok_or_else(|| error!(Unsupported, "the Vulkan target has no {}", op.name()))?
            .supports(dtype),
    };
    ensure!(
        has_kernel,
        Unsupported,
        "the Vulkan target has no {} on {dtype}",
        op.name()
    );
    Ok(())
}

impl Limits for Gpu {
    fn has_composite(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        anchor(op).is_some_and(|anchor| anchor.fits(&self.hardware, inputs))
    }

    fn multiplies_integers(&self, _: &Op, _: &[&TensorType]) -> bool {
        self.hardware.dot_products
    }

    fn fuses_projection(
        &self,
        projection: &Projection,
        rows: &TensorType,
        weights: &Constant,
    ) -> bool {
        gemm::FusedProjection(*projection).pays(self, rows, weights)
    }

    fn fuses_prologue(&self, op: &Op, position: usize, operand: &Operand) -> bool {
        anchor(op).is_none_or(|anchor| anchor.fuses_prologue(position, operand))
    }

    fn fuses_epilogue(&self, op: &Op) -> bool {
        anchor(op).is_none_or(|anchor| anchor.fuses_epilogue())
    }

    fn fuses_store(&self, _: &Op, _: &Layout) -> bool {
        true
    }

    fn max_buffers(&self) -> usize {
        MAX_BUFFERS
    }
}

#[cfg(test)]
mod tests {
    use tachylite_ir::{ErrorKind, ScalarOp};

    use super::*;

    #[test]
    fn what_a_device_lacks_is_named() {
        let add = |dtype| {
            let ty = TensorType::new(dtype, [4_usize]);
            supports(&Hardware::default(), &ScalarOp::Add.into(), &[&ty, &ty])
        };
        add(DType::F32).unwrap();
        for (dtype, feature) in [
            (DType::F64, "64-bit floats"),
            (DType::U64, "64-bit integers"),
            (DType::BF16, "16-bit storage"),
            (DType::I8, "8-bit storage"),
        ] {
            let error = add(dtype).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains(feature), "{error}");
        }
    }
}
