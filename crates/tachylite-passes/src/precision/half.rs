//! Automatic mixed precision: conversion of an `f32` module to `f16` or `bf16`.
//!
//! Contractions are what 16 bits speed up, so they take them, and other operators follow their
//! inputs. Work that never meets a contraction's result, such as building a mask or a position
//! encoding, so stays `f32`. So does anything *wide*: a value that could leave the narrow range, and
//! whatever is computed from it until a contraction, softmax or norm takes it in. Parameters and
//! outputs keep their types.

use tachylite_ir::ScalarOp::{Cast, Ceil, Div, Equal, Exp, Floor, Max, Mul, Round, Select, Sub};
use tachylite_ir::{DType, HalfPrecision, Module, Op, Result, Scalar, ValueId};

use super::Scope;
use super::layer::is_outer_product;
use crate::fold::SMALL;
use crate::qdq::codes::MAX_STEPS;
use crate::quantized::{is_byte, to_quantized};
use crate::rewrite::{Rewriter, rebuild};

/// The position of the mask among the inputs of [`Op::Attention`].
pub(super) const MASK: usize = 3;

/// Stores the `f32` activations and weights of a module as `half` wherever that is safe.
pub fn convert_to_half(module: &Module, half: DType, scope: Scope<'_>) -> Result<Module> {
    let is_sensitive = sensitive_values(module);
    let mut is_wide = Vec::with_capacity(module.len());
    let nested = |_, nested: &Module| convert_to_half(nested, half, scope);
    rebuild(module, nested, |rewriter, value, mut op, mut inputs| {
        let instruction = &module[value];
        let originals = &instruction.inputs;
        let positions_of = |dtype: DType| {
            let has_it = |input| module.checked_type(input).is_ok_and(|ty| ty.dtype == dtype);
            Vec::from_iter((0..originals.len()).filter(|&position| has_it(originals[position])))
        };
        let (floats, integers) = (positions_of(DType::F32), positions_of(DType::I32));

        let has_wide_input =
            (floats.iter().chain(&integers)).any(|&position| is_wide[originals[position].index()]);
        let has_half_input =
            (floats.iter()).any(|&position| rewriter.ty(inputs[position]).dtype == half);
        let wide =
            has_wide_input || is_sensitive[value.index()] || may_leave_range(module, value, half)?;
        let (dtype, gives_wide) = match op.half_precision() {
            // Sums of integers are large until they are scaled.
            HalfPrecision::Always if floats.is_empty() => (DType::F32, true),
            _ if !scope.includes(instruction) => (DType::F32, wide || has_half_input),
            _ if is_outer_product(module, value) => (DType::F32, wide),
            HalfPrecision::Always if is_quantized(module, value) => (DType::F32, false),
            HalfPrecision::Always => (half, false),
            HalfPrecision::Normalizes if wide => (DType::F32, false),
            HalfPrecision::Normalizes | HalfPrecision::FollowsInputs if has_half_input && !wide => {
                (half, false)
            }
            _ => (DType::F32, wide),
        };
        for &position in &floats {
            if matches!(op, Op::Attention(_)) && position == MASK {
                inputs[position] = keep_finite(rewriter, inputs[position], dtype)?;
            }
            // This reads its data in any type, and perhaps only a little of it.
            if !matches!((&op, position), (Op::GatherReduce { .. }, 0)) {
                inputs[position] = rewriter.cast(inputs[position], dtype)?;
            }
        }
        if let (Op::Pad { value, .. }, false) = (&mut op, floats.is_empty()) {
            *value = Scalar::from_f64(dtype, value.to_f64());
        }
        is_wide.push(gives_wide);
        rewriter.emit(op, &inputs)
    })
}

/// For each value, whether it is elementwise work, a concatenation or padding on the way to a
/// softmax, an attention's mask or a rounding. A mask may hold the lowest `f32` without any constant
/// showing it, and a rounding turns a small error into a whole step.
fn sensitive_values(module: &Module) -> Vec<bool> {
    let mut is_sensitive = vec![false; module.len()];
    for (value, instruction) in module.iter().rev() {
        let (op, inputs) = (&instruction.op, &instruction.inputs[..]);
        is_sensitive[value.index()] |= matches!(op, Op::Elementwise(Round | Floor | Ceil));
        let reached = match op {
            Op::Softmax | Op::LogSoftmax => inputs,
            // As in a softmax that is spelt out, or its logarithm.
            Op::Elementwise(Exp) if module[inputs[0]].op == Sub.into() => inputs,
            Op::Attention(_) => &inputs[MASK..],
            _ if is_sensitive[value.index()] => inputs,
            _ => &[],
        };
        for &input in reached {
            let op = &module[input].op;
            is_sensitive[input.index()] |= op.is_view()
                || matches!(op, Op::Elementwise(_) | Op::Concat { .. } | Op::Pad { .. });
        }
    }
    // A view rounds nothing, so it may as well be of narrow elements.
    for (value, instruction) in module.iter() {
        is_sensitive[value.index()] &= !instruction.op.is_view();
    }
    is_sensitive
}

/// Whether both operands of a contraction are dequantised bytes, so that lowering can multiply those.
pub(super) fn is_quantized(module: &Module, contraction: ValueId) -> bool {
    let &[input, weights] = &module[contraction].inputs[..] else {
        return false;
    };
    let earlier = |&value: &ValueId| {
        let op = &module[value].op;
        let is_step = op.is_view() || matches!(op, Op::Elementwise(Mul | Sub | Cast(_)));
        is_step.then(|| module[value].inputs[0])
    };
    let mut steps = std::iter::successors(Some(input), earlier).take(MAX_STEPS);
    matches!(&module[weights].op, Op::Literal(weights) if to_quantized(weights).is_some())
        && steps.any(|value| is_byte(module.ty(value).dtype))
}

/// The largest finite number of a 16-bit float, and the smallest that has all its digits.
fn limits_of(half: DType) -> (f64, f64) {
    match half {
        DType::BF16 => (half::bf16::MAX.into(), half::bf16::MIN_POSITIVE.into()),
        _ => (half::f16::MAX.into(), half::f16::MIN_POSITIVE.into()),
    }
}

/// Whether ordinary inputs could give a result that `half` cannot hold.
fn may_leave_range(module: &Module, value: ValueId, half: DType) -> Result<bool> {
    let (op, inputs) = (&module[value].op, &module[value].inputs);
    let (largest, smallest) = limits_of(half);
    let overflows = |scalar: Scalar| scalar.to_f64().abs() > largest;
    // A lone tiny constant is an epsilon or a scale, which must not vanish.
    let vanishes = |scalar: Scalar| scalar.to_f64() != 0.0 && scalar.to_f64().abs() < smallest;
    Ok(match op {
        Op::Literal(constant) if constant.dtype() == DType::F32 && constant.count() <= SMALL => {
            constant.as_scalar().is_some_and(vanishes)
                || (constant.stored()?)
                    .is_some_and(|tensor| Scalar::elements_of(&tensor).any(overflows))
        }
        Op::Pad { value, .. } => overflows(*value),
        // A size may be out of range, though the quotient is not.
        Op::Elementwise(Div) => module.ty(value).dtype == DType::F32 && is_size(module, inputs[1]),
        Op::Elementwise(Mul) => inputs[0] == inputs[1],
        _ => op.half_precision() == HalfPrecision::MayOverflow,
    })
}

/// Whether a float is nothing but the value of a dim.
fn is_size(module: &Module, mut value: ValueId) -> bool {
    while module[value].op.is_view() || matches!(module[value].op, Op::Elementwise(Cast(_))) {
        value = module[value].inputs[0];
    }
    matches!(module[value].op, Op::DimValue(_))
}

/// Raises a mask's finite values to the lowest `dtype`. As −∞ they would make a hidden row NaN.
pub(super) fn keep_finite(
    rewriter: &mut Rewriter<'_>,
    mask: ValueId,
    dtype: DType,
) -> Result<ValueId> {
    if dtype == DType::F32 || rewriter.ty(mask).dtype == dtype {
        return Ok(mask);
    }
    let infinite = rewriter.splat_like(f64::NEG_INFINITY, mask)?;
    let is_infinite = rewriter.emit(Equal, &[mask, infinite])?;
    let raised = rewriter.with_scalar(Max, mask, -limits_of(dtype).0)?;
    rewriter.emit(Select, &[is_infinite, infinite, raised])
}
