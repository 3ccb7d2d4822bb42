//! One scalar operator over a block of values, for every element type.
//!
//! Most operators on `f32` have a vector microkernel. The rest are plain loops, one per operator.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use tachylite_ir::{DType, ScalarOp};

use super::cast::cast;
use super::compute_type::{ComputeType, Integer};
use super::scalar_loop::ScalarLoop;
use super::wrap;
use crate::base::matrix::{AnyMatrixPtr, Extent};
use crate::microkernels::{Bounds, IntegerOp, Microkernels, VectorOp};

/// Applies `op` to as many of `operands` as it takes, the last of which has the type `dtype`.
///
/// # Safety
/// The operator must take that type. Each matrix in use must hold the extent in its compute type.
/// The output may be an operand of the same compute type.
pub unsafe fn apply(
    microkernels: &dyn Microkernels,
    (op, dtype): (ScalarOp, DType),
    operands: [AnyMatrixPtr; 3],
    output: AnyMatrixPtr,
    extent: Extent,
) {
    let extent = extent.flattened(operands.iter().chain([&output]).map(|matrix| matrix.stride));
    let block = ScalarLoop {
        operands,
        output,
        extent,
    };
    // SAFETY: each arm uses the compute types of this operator on this element type.
    unsafe {
        if let Some(function) = as_integer_op(op, dtype) {
            return microkernels.integer_op(function, [operands[0], operands[1]], output, extent);
        }
        match (op, ComputeType::of(dtype)) {
            _ if let Some(function) = as_conversion(op, dtype) => {
                microkernels.map(
                    function,
                    operands.map(AnyMatrixPtr::cast),
                    output.cast(),
                    extent,
                );
            }
            // Every narrower integer is computed as an `i32` already.
            (ScalarOp::Cast(DType::I32), ComputeType::I32) => {
                microkernels.copy(operands[0].cast(), output.cast(), extent)
            }
            (ScalarOp::Cast(target), _) => cast(block, dtype, target),
            (_, ComputeType::F32) => {
                if !microkernels.map(
                    VectorOp::Scalar(op),
                    operands.map(AnyMatrixPtr::cast),
                    output.cast(),
                    extent,
                ) {
                    apply_f32(block, op);
                }
            }
            (ScalarOp::Select, ComputeType::I32) => block.select::<u32>(),
            (ScalarOp::Select, _) => block.select::<u64>(),
            (_, ComputeType::F64) => apply_f64(block, op),
            (_, ComputeType::I32) => apply_integer::<i32>(block, op, dtype),
            (_, ComputeType::I64) => apply_integer::<i64>(block, op, dtype),
        }
    }
}

/// The vector microkernel for an operator on `i32` values, if there is one.
fn as_integer_op(op: ScalarOp, dtype: DType) -> Option<IntegerOp> {
    match (op, dtype) {
        (ScalarOp::Add, DType::I32) => Some(IntegerOp::Add),
        (ScalarOp::Sub, DType::I32) => Some(IntegerOp::Sub),
        (ScalarOp::Mul, DType::I32) => Some(IntegerOp::Mul),
        // These unpack the rows of 4-bit tables.
        (ScalarOp::And, DType::I8 | DType::U8) => Some(IntegerOp::And),
        (ScalarOp::Xor, DType::I8 | DType::U8) => Some(IntegerOp::Xor),
        (ScalarOp::ShiftRight, DType::I8 | DType::U8) => Some(IntegerOp::ShiftRight),
        (ScalarOp::Sub, DType::I8) => Some(IntegerOp::SubI8),
        (ScalarOp::Cast(DType::I8), DType::U8) => Some(IntegerOp::WrapI8),
        _ => None,
    }
}

/// The vector microkernel for a cast between `f32` and `i32` values, if there is one.
fn as_conversion(op: ScalarOp, dtype: DType) -> Option<VectorOp> {
    match (op, ComputeType::of(dtype)) {
        (ScalarOp::Cast(DType::F32), ComputeType::I32) => Some(VectorOp::FromI32),
        (ScalarOp::Cast(target), ComputeType::F32) => Bounds::of(target).map(VectorOp::ToI32),
        _ => None,
    }
}

/// # Safety
/// The operands must be `f32`.
unsafe fn apply_f32(block: ScalarLoop, op: ScalarOp) {
    // SAFETY: these operators give `f32`.
    unsafe {
        match op {
            ScalarOp::Sign => block.unary(|x: f32| if x == 0.0 { 0.0 } else { x.signum() }),

            ScalarOp::Sin => block.unary(f32::sin),
            ScalarOp::Cos => block.unary(f32::cos),
            ScalarOp::Rem => block.binary(|x: f32, y| x % y),
            ScalarOp::Pow => block.binary(f32::powf),
            _ => unreachable!("{op} has a microkernel, or takes no floats"),
        }
    }
}

/// # Safety
/// The operands must be `f64`.
unsafe fn apply_f64(block: ScalarLoop, op: ScalarOp) {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    // SAFETY: comparisons give truth values, and the other operators `f64`.
    unsafe {
        match op {
            ScalarOp::Neg => block.unary(|x: f64| -x),
            ScalarOp::Abs => block.unary(f64::abs),
            ScalarOp::Sign => block.unary(|x: f64| if x == 0.0 { 0.0 } else { x.signum() }),
            ScalarOp::Floor => block.unary(f64::floor),
            ScalarOp::Ceil => block.unary(f64::ceil),
            ScalarOp::Round => block.unary(f64::round_ties_even),
            ScalarOp::Sqrt => block.unary(f64::sqrt),
            ScalarOp::Rsqrt => block.unary(|x: f64| x.sqrt().recip()),
            ScalarOp::Exp => block.unary(f64::exp),
            ScalarOp::Log => block.unary(f64::ln),
            ScalarOp::Sin => block.unary(f64::sin),
            ScalarOp::Cos => block.unary(f64::cos),
            ScalarOp::Atan => block.unary(f64::atan),
            ScalarOp::Tanh => block.unary(f64::tanh),
            ScalarOp::Erf => block.unary(libm::erf),
            ScalarOp::Sigmoid => block.unary(sigmoid),
            ScalarOp::Gelu => block.unary(|x: f64| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2)),
            ScalarOp::GeluTanh => block
                .unary(|x: f64| x * sigmoid(FRAC_2_SQRT_PI * SQRT_2 * (x + 0.044_715 * x * x * x))),
            ScalarOp::Add => block.binary(|x: f64, y| x + y),
            ScalarOp::Sub => block.binary(|x: f64, y| x - y),
            ScalarOp::Mul => block.binary(|x: f64, y| x * y),
            ScalarOp::Div => block.binary(|x: f64, y| x / y),
            ScalarOp::Rem => block.binary(|x: f64, y| x % y),
            ScalarOp::Pow => block.binary(f64::powf),
            ScalarOp::Min => block.binary(|x: f64, y| if x <= y || x.is_nan() { x } else { y }),
            ScalarOp::Max => block.binary(|x: f64, y| if x >= y || x.is_nan() { x } else { y }),
            ScalarOp::Equal => block.binary(|x: f64, y| f32::from(x == y)),
            ScalarOp::Less => block.binary(|x: f64, y| f32::from(x < y)),
            ScalarOp::LessEqual => block.binary(|x: f64, y| f32::from(x <= y)),
            _ => unreachable!("{op} takes no floats"),
        }
    }
}

/// # Safety
/// The operands must be integers of the given type, whose compute type is `L`.
unsafe fn apply_integer<L: Integer>(block: ScalarLoop, op: ScalarOp, dtype: DType) {
    // Only a `u64` can look negative when it is not. Flipping its top bit restores the order.
    let (wrap, is_u64) = (wrap(dtype), size_of::<L>() == 8 && dtype == DType::U64);
    let flip = if is_u64 { i64::MIN } else { 0 };
    let less = move |x: i64, y: i64| (x ^ flip) < (y ^ flip);
    let count = |count: i64| u32::try_from(count).unwrap_or(u32::MAX);
    macro_rules! each {
        ($method:ident, |$($operand:ident),*| $value:expr) => {
            block.$method(move |$($operand: L),*| {
                $(let $operand: i64 = $operand.into();)*
                $value
            })
        };
    }
    let wrapped = move |value: i64| L::truncate(wrap(value));
    // SAFETY: comparisons give truth values, and the other operators their operands' type.
    unsafe {
        match op {
            ScalarOp::Neg => each!(unary, |x| wrapped(x.wrapping_neg())),
            ScalarOp::Abs => each!(unary, |x| wrapped(if less(x, 0) {
                x.wrapping_neg()
            } else {
                x
            })),
            ScalarOp::Sign => each!(unary, |x| L::truncate(
                i64::from(less(0, x)) - i64::from(less(x, 0))
            )),
            ScalarOp::Not => each!(unary, |x| wrapped(!x)),
            ScalarOp::Add => each!(binary, |x, y| wrapped(x.wrapping_add(y))),
            ScalarOp::Sub => each!(binary, |x, y| wrapped(x.wrapping_sub(y))),
            ScalarOp::Mul => each!(binary, |x, y| wrapped(x.wrapping_mul(y))),
            ScalarOp::Div if is_u64 => block.binary(|x: u64, y| x.checked_div(y).unwrap_or(0)),
            ScalarOp::Div => each!(binary, |x, y| wrapped(if y == 0 {
                0
            } else {
                x.wrapping_div(y)
            })),
            ScalarOp::Rem if is_u64 => block.binary(|x: u64, y| x.checked_rem(y).unwrap_or(0)),
            ScalarOp::Rem => each!(binary, |x, y| L::truncate(x.checked_rem(y).unwrap_or(0))),
            ScalarOp::Pow => each!(binary, |x, y| {
                let is_fraction = less(y, 0) && x.unsigned_abs() != 1;
                wrapped(if is_fraction { 0 } else { power(x, y as u64) })
            }),
            ScalarOp::Min => each!(binary, |x, y| L::truncate(if less(x, y) { x } else { y })),
            ScalarOp::Max => each!(binary, |x, y| L::truncate(if less(x, y) { y } else { x })),
            ScalarOp::And => each!(binary, |x, y| L::truncate(x & y)),
            ScalarOp::Or => each!(binary, |x, y| L::truncate(x | y)),
            ScalarOp::Xor => each!(binary, |x, y| L::truncate(x ^ y)),
            ScalarOp::ShiftLeft => each!(binary, |x, y| wrapped(x.unbounded_shl(count(y)))),
            ScalarOp::ShiftRight if is_u64 => {
                block.binary(|x: u64, y| x.unbounded_shr(count(y as i64)))
            }
            ScalarOp::ShiftRight => each!(binary, |x, y| L::truncate(x.unbounded_shr(count(y)))),
            ScalarOp::Equal => each!(binary, |x, y| f32::from(x == y)),
            ScalarOp::Less => each!(binary, |x, y| f32::from(less(x, y))),
            ScalarOp::LessEqual => each!(binary, |x, y| f32::from(!less(y, x))),
            _ => unreachable!("{op} takes no integers"),
        }
    }
}

/// A wrapping power with a 64-bit exponent.
fn power(base: i64, exponent: u64) -> i64 {
    let high = base
        .wrapping_pow((exponent >> 32) as u32)
        .wrapping_pow(1 << 16)
        .wrapping_pow(1 << 16);
    high.wrapping_mul(base.wrapping_pow(exponent as u32))
}
