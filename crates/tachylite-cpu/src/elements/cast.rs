//! Conversions between element types.

use half::{bf16, f16};
use tachylite_ir::{DType, Scalar};

use super::compute_type::{ComputeType, Integer};
use super::scalar_loop::ScalarLoop;
use super::wrap;

/// # Safety
/// The operand and the output must be in the compute types of `source` and of `target`.
pub(super) unsafe fn cast(block: ScalarLoop, source: DType, target: DType) {
    // SAFETY: each arm reads the compute type of `source` and writes that of `target`.
    unsafe {
        match (ComputeType::of(source), target) {
            (ComputeType::F32, DType::F16) => block.round_to::<f16>(),
            (ComputeType::F32, DType::BF16) => block.round_to::<bf16>(),
            (ComputeType::F32, _) => through_double(block, target, |x: f32| x.into()),
            (ComputeType::F64, _) => through_double(block, target, |x: f64| x),
            (ComputeType::I32, _) if target.is_integer() => rewrap::<i32>(block, target),
            (ComputeType::I32, _) => through_double(block, target, |x: i32| x.into()),
            (ComputeType::I64, _) if target.is_integer() => rewrap::<i64>(block, target),
            // Going through `f64` would round twice.
            (ComputeType::I64, DType::F32) if source == DType::U64 => {
                block.unary(|x: u64| x as f32)
            }
            (ComputeType::I64, DType::F32) => block.unary(|x: i64| x as f32),
            (ComputeType::I64, DType::BF16) if source == DType::U64 => {
                through_double(block, target, odd_double)
            }
            (ComputeType::I64, DType::BF16) => through_double(block, target, |x: i64| {
                odd_double(x.unsigned_abs()).copysign(x as f64)
            }),
            (ComputeType::I64, _) if source == DType::U64 => {
                through_double(block, target, |x: u64| x as f64)
            }
            (ComputeType::I64, _) => through_double(block, target, |x: i64| x as f64),
        }
    }
}

/// An `f64` that rounds to the same narrower floats as the integer does.
fn odd_double(value: u64) -> f64 {
    let excess = (u64::BITS - f64::MANTISSA_DIGITS).saturating_sub(value.leading_zeros());
    // The bits that do not fit are cleared, and the next is set if any of them was.
    let mask = (1 << excess) - 1;
    ((value | ((value & mask) + mask)) & !mask) as f64
}

/// # Safety
/// The operand must be `L`, and the output in the compute type of `target`, an integer type.
unsafe fn rewrap<L: Integer>(block: ScalarLoop, target: DType) {
    let wrap = wrap(target);
    // SAFETY: each arm writes the compute type of `target`.
    unsafe {
        match ComputeType::of(target) {
            ComputeType::I32 => block.unary(move |x: L| wrap(x.into()) as i32),
            _ => block.unary(move |x: L| wrap(x.into())),
        }
    }
}

/// # Safety
/// The operand must be `T`, and the output in the compute type of `target`.
unsafe fn through_double<T: Copy>(block: ScalarLoop, target: DType, double: impl Fn(T) -> f64) {
    // SAFETY: each arm writes the compute type of `target`.
    unsafe {
        match target {
            DType::Bool => block.unary(|x| f32::from(double(x) != 0.0)),
            DType::F16 | DType::BF16 => {
                block.unary(|x| Scalar::from_f64(target, double(x)).to_f64() as f32)
            }
            DType::F32 => block.unary(|x| double(x) as f32),
            DType::F64 => block.unary(double),
            DType::U64 => block.unary(|x| double(x) as u64),
            DType::I64 => block.unary(|x| double(x) as i64),
            DType::U32 => block.unary(|x| i64::from(double(x) as u32)),
            _ => {
                let [low, high] = [Scalar::lowest(target), Scalar::highest(target)]
                    .map(|bound| bound.to_i64() as i32);
                block.unary(|x| (double(x) as i32).clamp(low, high));
            }
        }
    }
}
