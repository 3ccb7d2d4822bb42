//! Computing a model of 16-bit floats in `f32`.

use tachylite_ir::ScalarOp::Cast;
use tachylite_ir::{Access, DType, Module, Op, Result, Scalar, ValueId};

use super::Scope;
use crate::rewrite::rebuild;

/// Makes all arithmetic on 16-bit floats `f32`, and drops the roundings between its steps.
/// Parameters and outputs keep their types, and so do weights until they are used.
pub fn convert_to_f32(module: &Module, scope: Scope<'_>) -> Result<Module> {
    let nested = |_, nested: &Module| convert_to_f32(nested, scope);
    rebuild(module, nested, |rewriter, value, mut op, mut inputs| {
        let instruction = &module[value];
        let is_widened =
            |(&input, &original): (&ValueId, &ValueId)| rewriter[input].ty != module[original].ty;
        let widens = scope.includes(instruction)
            && match op {
                Op::BitCast(_) | Op::GetTupleElem { .. } | Op::Host(_) => false,
                // These round nothing, and a table is best left narrow until its rows are taken.
                _ if op.is_view() || op.access() == Access::Indexed => {
                    inputs.iter().zip(&instruction.inputs).any(is_widened)
                }
                _ => op.modules().is_empty(),
            };
        let dtype_for = |dtype: DType| if widens { dtype.accumulator() } else { dtype };
        for (input, &original) in inputs.iter_mut().zip(&instruction.inputs) {
            if let Ok(ty) = module.checked_type(original) {
                *input = rewriter.cast(*input, dtype_for(ty.dtype))?;
            }
        }
        match &mut op {
            Op::Elementwise(Cast(dtype)) | Op::Iota { dtype, .. } => *dtype = dtype_for(*dtype),
            Op::Pad { value, .. } if value.dtype().is_float() => {
                *value = Scalar::from_f64(dtype_for(value.dtype()), value.to_f64());
            }
            _ => {}
        }
        rewriter.emit(op, &inputs)
    })
}
