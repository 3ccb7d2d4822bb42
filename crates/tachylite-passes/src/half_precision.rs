//! Conversion of an `f32` program to `f16`.
//!
//! Contractions are what `f16` speeds up, so they always take it, and other operators follow their
//! inputs. Work that never meets a contraction's result, such as building a mask or a position
//! encoding, so stays `f32`. So does anything *wide*: a value that could leave `f16`'s range, and
//! whatever is computed from it until a contraction, softmax or norm takes it in. Parameters and
//! outputs keep their types.

use half::f16;
use tachylite_ir::ScalarOp::{Equal, Exp, Max, Mul, Pow, Select};
use tachylite_ir::{DType, Module, Op, Reduction, Result, Scalar, ValueId};

use crate::fold::SMALL;
use crate::rewrite::Rewriter;
use crate::simplify;

/// The position of the mask among the inputs of [`Op::Attention`].
const MASK: usize = 3;

/// Stores the `f32` activations and weights of a module as `f16` wherever that is safe.
pub fn convert_to_f16(module: &Module) -> Result<Module> {
    let mut rewriter = Rewriter::new(module, &simplify::RULES);
    let mut is_wide = Vec::with_capacity(module.len());
    for (value, instruction) in module.iter() {
        let op = rewriter.enter(value, &convert_to_f16)?;
        let mut inputs = rewriter.inputs_of(value);
        let originals = &instruction.inputs;
        let is_f32 = |input: &ValueId| {
            module
                .checked_type(*input)
                .is_ok_and(|ty| ty.dtype == DType::F32)
        };
        let floats: Vec<_> = (0..inputs.len())
            .filter(|&position| is_f32(&originals[position]))
            .collect();

        let has_wide_input = floats
            .iter()
            .any(|&position| is_wide[originals[position].index()]);
        let has_half_input =
            (floats.iter()).any(|&position| rewriter.ty(inputs[position]).dtype == DType::F16);
        let wide = has_wide_input || may_leave_range(&op, originals)?;
        let (dtype, gives_wide) = match op {
            Op::MatMul { .. } | Op::Conv(_) | Op::Attention(_) => (DType::F16, false),
            Op::Softmax | Op::Normalize { .. } if wide => (DType::F32, false),
            _ if has_half_input && !wide && follows_inputs(&op) => (DType::F16, false),
            _ => (DType::F32, wide),
        };
        for &position in &floats {
            if matches!(op, Op::Attention(_)) && position == MASK {
                inputs[position] = keep_finite(&mut rewriter, inputs[position])?;
            }
            inputs[position] = rewriter.cast(inputs[position], dtype)?;
        }
        let op = match op {
            Op::Pad { padding, value } if !floats.is_empty() => Op::Pad {
                padding,
                value: Scalar::from_f64(dtype, value.to_f64()),
            },
            other => other,
        };
        let replacement = rewriter.emit(op, &inputs)?;
        rewriter.replace(value, replacement);
        is_wide.push(gives_wide);
    }

    let mut outputs = rewriter.replacements_of(module.outputs());
    for (output, ty) in outputs.iter_mut().zip(module.output_types()) {
        *output = rewriter.cast(*output, ty.dtype)?;
    }
    rewriter.finish(&outputs)
}

/// Whether the operator works alike on `f16`, giving `f16` where it gave `f32`.
fn follows_inputs(op: &Op) -> bool {
    op.is_view()
        || matches!(
            op,
            Op::Elementwise(_)
                | Op::Concat { .. }
                | Op::Pad { .. }
                | Op::Gather { .. }
                | Op::Reduce { .. }
                | Op::WindowReduce { .. }
                | Op::Softmax
                | Op::Normalize { .. }
        )
}

/// Whether ordinary inputs could give a result that `f16` cannot hold.
fn may_leave_range(op: &Op, inputs: &[ValueId]) -> Result<bool> {
    let overflows = |scalar: Scalar| scalar.to_f64().abs() > f16::MAX.to_f64();
    Ok(match op {
        Op::Literal(constant) if constant.dtype() == DType::F32 && constant.count() <= SMALL => {
            // A lone tiny constant is an epsilon or a scale, which must not vanish.
            let vanishes = |scalar: Scalar| {
                scalar.to_f64() != 0.0 && scalar.to_f64().abs() < f16::MIN_POSITIVE.to_f64()
            };
            constant.as_scalar().is_some_and(vanishes)
                || (constant.stored()?)
                    .is_some_and(|tensor| Scalar::elements_of(&tensor).any(overflows))
        }
        Op::Pad { value, .. } => overflows(*value),
        Op::Reduce { reduction, .. } => matches!(reduction, Reduction::Sum | Reduction::Product),
        Op::Elementwise(Mul) => inputs[0] == inputs[1],
        Op::Elementwise(op) => matches!(op, Exp | Pow),
        _ => false,
    })
}

/// Raises a mask's finite values to the lowest `f16`. As −∞ they would make a hidden row NaN.
fn keep_finite(rewriter: &mut Rewriter<'_>, mask: ValueId) -> Result<ValueId> {
    if rewriter.ty(mask).dtype == DType::F16 {
        return Ok(mask);
    }
    let lowest = rewriter.splat_like(f16::MIN.to_f64(), mask)?;
    let infinite = rewriter.splat_like(f64::NEG_INFINITY, mask)?;
    let is_infinite = rewriter.emit(Equal, &[mask, infinite])?;
    let raised = rewriter.emit(Max, &[mask, lowest])?;
    rewriter.emit(Select, &[is_infinite, infinite, raised])
}
