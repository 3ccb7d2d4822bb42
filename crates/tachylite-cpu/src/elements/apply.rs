//! One scalar operator over a block of values, for every element type.
//!
//! Most operators on `f32` have a vector microkernel. The rest are plain loops, one per operator.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

use tachylite_ir::{DType, ScalarOp};

use super::cast::cast;
use super::compute_type::{ComputeType, Integer};
use super::scalar_loop::ScalarLoop;
use super::{double, wrap};
use crate::base::matrix::{AnyMatrixPtr, Extent};
use crate::microkernels::{Bounds, Microkernels, VectorOp};

/// Applies `op` to as many of `operands` as it takes, the last of which has the type `dtype`. It
/// also stands in for those that the operator does not take.
///
/// # Safety
/// The operator must take that type. Each matrix must hold the extent in its compute type. The
/// output may be an operand of the same compute type.
pub unsafe fn apply(
    microkernels: &dyn Microkernels,
    (op, dtype): (ScalarOp, DType),
    operands: [AnyMatrixPtr; 3],
    output: AnyMatrixPtr,
    extent: Extent,
) {
    let extent = extent.flattened(operands.iter().chain([&output]).map(|matrix| matrix.stride));
    // SAFETY: each loop uses the compute types of this operator on this element type.
    unsafe {
        let floats = operands.map(AnyMatrixPtr::cast);
        if as_vector_op(op, dtype)
            .is_some_and(|function| microkernels.map(function, floats, output.cast(), extent))
        {
            return;
        }
        let block = &ScalarLoop {
            autovectorizer: microkernels.autovectorizer(),
            operands,
            output,
            extent,
        };
        match (op, ComputeType::of(dtype)) {
            (ScalarOp::Cast(target), _) => cast(microkernels, block, dtype, target),
            (ScalarOp::Select, ComputeType::Bool) => block.ternary(select::<u8>),
            (ScalarOp::Select, ComputeType::F32 | ComputeType::I32) => block.ternary(select::<u32>),
            (ScalarOp::Select, _) => block.ternary(select::<u64>),
            (_, ComputeType::Bool) => apply_bool(block, op),
            (_, ComputeType::F32) => apply_f32(block, op),
            (_, ComputeType::F64) => apply_f64(block, op),
            (_, ComputeType::I32) => apply_integer::<i32>(block, op, dtype),
            (_, ComputeType::I64) => apply_integer::<i64>(block, op, dtype),
        }
    }
}

/// What to ask of the vector microkernel, which has `f32` and the `i32` work of quantised layers.
fn as_vector_op(op: ScalarOp, dtype: DType) -> Option<VectorOp> {
    match (op, ComputeType::of(dtype)) {
        (ScalarOp::Cast(DType::F32), ComputeType::I32) => Some(VectorOp::FromI32),
        (ScalarOp::Cast(target), ComputeType::F32)
            if !matches!(target, DType::F16 | DType::BF16) =>
        {
            Bounds::of(target).map(VectorOp::ToI32)
        }
        (_, ComputeType::F32) => Some(VectorOp::Scalar(op)),
        (ScalarOp::Add, _) if dtype == DType::I32 => Some(VectorOp::IntegerAdd),
        (ScalarOp::Sub, _) if dtype == DType::I32 => Some(VectorOp::IntegerSub),
        _ => None,
    }
}

#[inline(always)]
fn select<T>(condition: u8, chosen: T, otherwise: T) -> T {
    if condition != 0 { chosen } else { otherwise }
}

/// # Safety
/// The operands must be truth values.
unsafe fn apply_bool(block: &ScalarLoop, op: ScalarOp) {
    // SAFETY: these operators give truth values.
    unsafe {
        match op {
            ScalarOp::Not => block.unary(|x: u8| x ^ 1),
            ScalarOp::And => block.binary(|x: u8, y| x & y),
            ScalarOp::Or => block.binary(|x: u8, y| x | y),
            ScalarOp::Xor => block.binary(|x: u8, y| x ^ y),
            ScalarOp::Equal => block.binary(|x: u8, y| u8::from(x == y)),
            _ => unreachable!("{op} takes no truth values"),
        }
    }
}

/// # Safety
/// The operands must be `f32`.
#[expect(
    clippy::redundant_closure,
    reason = "a function would be called out of line"
)]
unsafe fn apply_f32(block: &ScalarLoop, op: ScalarOp) {
    // SAFETY: comparisons give truth values, and the other operators `f32`.
    unsafe {
        match op {
            ScalarOp::Sign => block.unary(|x: f32| if x == 0.0 { 0.0 } else { x.signum() }),
            ScalarOp::Sin => block.call(&|x: f32, _| x.sin()),
            ScalarOp::Cos => block.call(&|x: f32, _| x.cos()),
            ScalarOp::Rem => block.call(&|x: f32, y| x % y),
            ScalarOp::Pow => block.binary(
                #[inline(always)]
                |x, y| double::pow(x, y),
            ),
            ScalarOp::Equal => block.binary(|x: f32, y| u8::from(x == y)),
            ScalarOp::Less => block.binary(|x: f32, y| u8::from(x < y)),
            ScalarOp::LessEqual => block.binary(|x: f32, y| u8::from(x <= y)),
            _ => unreachable!("{op} has a microkernel, or takes no floats"),
        }
    }
}

/// # Safety
/// The operands must be `f64`.
unsafe fn apply_f64(block: &ScalarLoop, op: ScalarOp) {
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
            ScalarOp::Exp => block.unary(double::exp),
            ScalarOp::Tanh => block.unary(double::tanh),
            ScalarOp::Sigmoid => block.unary(double::sigmoid),
            ScalarOp::Log => block.call(&|x: f64, _| x.ln()),
            ScalarOp::Sin => block.call(&|x: f64, _| x.sin()),
            ScalarOp::Cos => block.call(&|x: f64, _| x.cos()),
            ScalarOp::Atan => block.call(&|x: f64, _| x.atan()),
            ScalarOp::Erf => block.call(&|x, _| libm::erf(x)),
            ScalarOp::Gelu => block.call(&|x: f64, _| 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2)),
            ScalarOp::GeluTanh => block.call(&|x: f64, _| {
                x * double::sigmoid(FRAC_2_SQRT_PI * SQRT_2 * (x + 0.044_715 * x * x * x))
            }),
            ScalarOp::Add => block.binary(|x: f64, y| x + y),
            ScalarOp::Sub => block.binary(|x: f64, y| x - y),
            ScalarOp::Mul => block.binary(|x: f64, y| x * y),
            ScalarOp::Div => block.binary(|x: f64, y| x / y),
            ScalarOp::Rem => block.call(&|x: f64, y| x % y),
            ScalarOp::Pow => block.call(&f64::powf),
            ScalarOp::Min => block.binary(|x: f64, y| if x <= y || x.is_nan() { x } else { y }),
            ScalarOp::Max => block.binary(|x: f64, y| if x >= y || x.is_nan() { x } else { y }),
            ScalarOp::Equal => block.binary(|x: f64, y| u8::from(x == y)),
            ScalarOp::Less => block.binary(|x: f64, y| u8::from(x < y)),
            ScalarOp::LessEqual => block.binary(|x: f64, y| u8::from(x <= y)),
            _ => unreachable!("{op} takes no floats"),
        }
    }
}

/// # Safety
/// The operands must be integers of the given type, whose compute type is `L`.
unsafe fn apply_integer<L: Integer>(block: &ScalarLoop, op: ScalarOp, dtype: DType) {
    // Only a `u64` can look negative when it is not. Flipping its top bit restores the order.
    let (wrap, is_u64) = (wrap(dtype), size_of::<L>() == 8 && dtype == DType::U64);
    let flip = if is_u64 { i64::MIN } else { 0 };
    let less = move |x: i64, y: i64| match size_of::<L>() {
        8 => (x ^ flip) < (y ^ flip),
        _ => x < y,
    };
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
        let are_wide = || size_of::<L>() == 8 && block.any(|x: i64| x != i64::from(x as i32));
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
            ScalarOp::Div if is_u64 => block.call(&|x: u64, y| x.checked_div(y).unwrap_or(0)),
            ScalarOp::Div if are_wide() => {
                block.call(&|x: i64, y| if y == 0 { 0 } else { x.wrapping_div(y) })
            }
            ScalarOp::Div => each!(binary, |x, y| wrapped(quotient(x as i32, y as i32))),
            ScalarOp::Rem if is_u64 => block.call(&|x: u64, y| x.checked_rem(y).unwrap_or(0)),
            ScalarOp::Rem if are_wide() => block.call(&|x: i64, y| x.checked_rem(y).unwrap_or(0)),
            ScalarOp::Rem => each!(binary, |x, y| L::truncate(remainder(x as i32, y as i32))),
            ScalarOp::Pow => block.call(&|x: L, y| {
                let (x, y): (i64, i64) = (x.into(), y.into());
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
                block.binary(move |x: u64, y| x.unbounded_shr(count(y as i64)))
            }
            ScalarOp::ShiftRight => block.binary(L::shift_right),
            ScalarOp::Equal => each!(binary, |x, y| u8::from(x == y)),
            ScalarOp::Less => each!(binary, |x, y| u8::from(less(x, y))),
            ScalarOp::LessEqual => each!(binary, |x, y| u8::from(!less(y, x))),
            _ => unreachable!("{op} takes no integers"),
        }
    }
}

/// Division in `f64`, which vectors have. No quotient of two `i32` is so near the next integer that
/// it rounds to it. A divisor of 0 gives 0.
#[inline(always)]
fn quotient(dividend: i32, divisor: i32) -> i64 {
    let is_factor = matches!(divisor, -1..=0);
    let ratio = f64::from(dividend) / f64::from(if is_factor { 1 } else { divisor });
    // SAFETY: the ratio is finite, and either the dividend itself or at most half as large.
    let whole = unsafe { ratio.to_int_unchecked::<i32>() };
    i64::from(whole).wrapping_mul(if is_factor { divisor } else { 1 }.into())
}

#[inline(always)]
fn remainder(dividend: i32, divisor: i32) -> i64 {
    let rest = dividend.wrapping_sub((quotient(dividend, divisor) as i32).wrapping_mul(divisor));
    if divisor == 0 { 0 } else { rest.into() }
}

/// A wrapping power with a 64-bit exponent.
fn power(base: i64, exponent: u64) -> i64 {
    let high = base
        .wrapping_pow((exponent >> 32) as u32)
        .wrapping_pow(1 << 16)
        .wrapping_pow(1 << 16);
    high.wrapping_mul(base.wrapping_pow(exponent as u32))
}
