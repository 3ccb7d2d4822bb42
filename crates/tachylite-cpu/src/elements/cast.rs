//! Conversions between element types.

use tachylite_ir::{DType, Scalar, ScalarOp};

use super::compute_type::{ComputeType, Integer};
use super::scalar_loop::ScalarLoop;
use super::{apply, wrap};
use crate::microkernels::Microkernels;

/// # Safety
/// The operand and the output must be in the compute types of `source` and of `target`.
pub(super) unsafe fn cast(
    microkernels: &dyn Microkernels,
    block: &ScalarLoop,
    source: DType,
    target: DType,
) {
    use ComputeType::{Bool, F32, F64, I32, I64};

    let (from, to) = (ComputeType::of(source), ComputeType::of(target));
    let is_u64 = source == DType::U64;
    // SAFETY: each arm reads the compute type of `source` and writes that of `target`.
    unsafe {
        match (from, to) {
            _ if from == to && ComputeType::holds_all(target) => block.copy(to.size()),
            (Bool, F32) => block.unary(|x: u8| f32::from(x)),
            (Bool, F64) => block.unary(|x: u8| f64::from(x)),
            (Bool, I32) => block.unary(|x: u8| i32::from(x)),
            (Bool, _) => block.unary(|x: u8| i64::from(x)),
            (F32, Bool) => block.unary(|x: f32| u8::from(x != 0.0)),
            (F64, Bool) => block.unary(|x: f64| u8::from(x != 0.0)),
            (I32, Bool) => block.unary(|x: i32| u8::from(x != 0)),
            (I64, Bool) => block.unary(|x: i64| u8::from(x != 0)),
            (F32, F64) => block.unary(|x: f32| f64::from(x)),
            (I32, F64) => block.unary(|x: i32| f64::from(x)),
            (_, F64) if is_u64 => block.unary(|x: u64| x as f64),
            (_, F64) => block.unary(|x: i64| x as f64),
            (F32, I32 | I64) => saturate::<f32>(block, target),
            (F64, I32 | I64) => saturate::<f64>(block, target),
            (I32, I32 | I64) => rewrap::<i32>(block, target),
            (I64, I32 | I64) => rewrap::<i64>(block, target),
            (F32, F32) => unreachable!("a microkernel rounds to {target}"),
            (F64, F32) if target == DType::F32 => block.unary(|x: f64| x as f32),
            (I64, F32) if target == DType::F32 && is_u64 => block.unary(|x: u64| x as f32),
            (I64, F32) if target == DType::F32 => block.unary(|x: i64| x as f32),
            (_, F32) => {
                match from {
                    I32 => block.unary(|x: i32| odd_single(x.into())),
                    I64 => block.unary(move |x: i64| {
                        let is_negative = (x < 0) & !is_u64;
                        let magnitude = if is_negative { x.wrapping_neg() } else { x };
                        let single = odd_single(odd_double(magnitude as u64));
                        if is_negative { -single } else { single }
                    }),
                    _ => block.unary(odd_single),
                }
                let (op, values) = ((ScalarOp::Cast(target), DType::F32), block.output);
                apply(microkernels, op, [values; 3], values, block.extent);
            }
        }
    }
}

/// Rounding to odd: an `f32` that rounds to the same 16-bit floats as the `f64` does.
#[inline(always)]
fn odd_single(value: f64) -> f32 {
    let nearest = value as f32;
    let is_beyond = f64::from(nearest).abs() > value.abs();
    let is_inexact = f64::from(nearest) != value;
    f32::from_bits(nearest.to_bits().wrapping_sub(is_beyond.into()) | u32::from(is_inexact))
}

/// Likewise an `f64` for an integer.
#[inline(always)]
fn odd_double(value: u64) -> f64 {
    const EXCESS: u64 = u64::MAX >> f64::MANTISSA_DIGITS;

    // The bits that may not fit are cleared, and the next is set if any of them was.
    let shortened = (value | ((value & EXCESS) + EXCESS)) & !EXCESS;
    let fits = value >> f64::MANTISSA_DIGITS == 0;
    (if fits { value } else { shortened }) as f64
}

/// # Safety
/// The operand must be `L`, and the output in the compute type of `target`, an integer type.
unsafe fn rewrap<L: Integer>(block: &ScalarLoop, target: DType) {
    let wrap = wrap(target);
    // SAFETY: each arm writes the compute type of `target`.
    unsafe {
        match ComputeType::of(target) {
            ComputeType::I32 => block.unary(move |x: L| wrap(x.into()) as i32),
            _ => block.unary(move |x: L| wrap(x.into())),
        }
    }
}

/// Rust's `as` means the same, but x86 has no such instruction and the compiler uses no vectors.
///
/// # Safety
/// The operand must be `T`, and the output in the compute type of `target`, an integer type.
unsafe fn saturate<T: Copy + Into<f64>>(block: &ScalarLoop, target: DType) {
    const BEYOND_I64: f64 = -(i64::MIN as f64);

    let low = Scalar::lowest(target).to_f64();
    let high = Scalar::highest(target).to_f64().min(BEYOND_I64.next_down());
    let highest = Scalar::highest(target).to_i64();
    let clamp = move |x: f64| {
        let number = if x.is_nan() { 0.0 } else { x };
        let raised = if number > low { number } else { low };
        if raised < high { raised } else { high }
    };
    // SAFETY: each arm writes the compute type of `target`, and converts a number within its range.
    unsafe {
        match ComputeType::of(target) {
            ComputeType::I32 => block.unary(move |x: T| clamp(x.into()).to_int_unchecked::<i32>()),
            _ if target == DType::U64 => block.unary(|x: T| x.into() as u64),
            _ => block.unary(move |x: T| {
                let within: i64 = clamp(x.into()).to_int_unchecked();
                if x.into() > high { highest } else { within }
            }),
        }
    }
}
