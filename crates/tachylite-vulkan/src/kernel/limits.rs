//! What the kernels can do at all, and what is worth fusing into them.

use tachylite_ir::{DType, Layout, Op, Operand, Result, TensorType, Window, bail, ensure};
use tachylite_passes::Limits;

use super::{attention, is_adjacent_along};
use crate::driver::Hardware;
use crate::link::is_emitted;

/// With fewer channels than make up one vector, no layout of the input gives wide loads.
const FEW_CHANNELS: i64 = 8;
/// A prologue that is evaluated many times per element may still be a cast, a shift and a scale.
const SHORT_PROLOGUE: usize = 8;
/// Reading less than this share of an input costs less than rearranging all of it.
const SPARSE_SHARE: f64 = 0.125;
/// Their addresses fit in push constants, with room for some sizes.
const MAX_BUFFERS: usize = 12;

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
    let dtype = inputs.last().map_or(DType::F32, |input| input.dtype);
    let has_kernel = match op {
        Op::Elementwise(scalar) => is_emitted(*scalar, dtype),
        Op::Softmax | Op::Normalize { .. } | Op::Attention(_) => dtype != DType::F64,
        Op::Concat { .. } | Op::Append | Op::Pad { .. } | Op::Gather { .. } => true,
        Op::Reduce { .. } | Op::WindowReduce { .. } | Op::MatMul { .. } | Op::Conv(_) => true,
        Op::Check(_) | Op::BitCast(_) | Op::Scan { .. } | Op::Scatter { .. } => true,
        Op::TopK { .. } | Op::NonMaxSuppression => true,
        _ if op.is_leaf() || op.is_view() => true,
        Op::GetTupleElem { .. } | Op::Fused(_) => true,
        _ => bail!(Unsupported, "the Vulkan target has no {}", op.name()),
    };
    ensure!(
        has_kernel,
        Unsupported,
        "the Vulkan target has no {} on {dtype}",
        op.name()
    );
    Ok(())
}

fn skips_input(windows: &[Window]) -> bool {
    let share = |window: &Window| window.size as f64 / window.stride as f64;
    windows.iter().map(share).product::<f64>() < SPARSE_SHARE
}

impl Limits for Hardware {
    fn has_composite(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        !matches!(op, Op::Attention(_)) || attention::fits(self, inputs)
    }

    fn multiplies_integers(&self, _: &Op, _: &[&TensorType]) -> bool {
        self.dot_products
    }

    /// Tiled kernels read each element many times, and fetch ahead without waiting for the data. So
    /// they take only views, and only those that they can read along memory.
    fn fuses_prologue(&self, anchor: &Op, position: usize, operand: &Operand) -> bool {
        let is_view = operand.expr.as_load().is_some();
        let is_short = operand.expr.len() <= SHORT_PROLOGUE;
        let runs_along = |from_end: usize| {
            let axis = operand.shape.len() - from_end;
            is_view && (operand.shape[axis] == 1 || is_adjacent_along(&operand.expr, axis))
        };
        match (anchor, position) {
            (Op::MatMul { .. }, 0) => runs_along(1),
            (Op::MatMul { .. }, _) => runs_along(1) || runs_along(2),
            (Op::Conv(_), _) if is_short && operand.combines_tensors() => true,
            // Windows that skip most of the input are better off reading it where it is.
            (Op::Conv(conv), 0) if is_view && skips_input(&conv.windows) => true,
            (Op::Conv(_), 0) => {
                let channels = operand.shape.last().and_then(|size| size.as_constant());
                runs_along(1) || (is_short && channels.is_some_and(|count| count < FEW_CHANNELS))
            }
            (Op::Conv(_), _) | (Op::Attention(_), 1 | 2) => runs_along(1),
            (Op::Attention(_) | Op::NonMaxSuppression, _) => is_short,
            (Op::WindowReduce { windows, .. }, _) => {
                is_short || (windows.iter()).all(|window: &Window| window.size <= window.stride)
            }
            _ => true,
        }
    }

    fn fuses_epilogue(&self, _: &Op) -> bool {
        true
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
