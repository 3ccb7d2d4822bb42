//! Conversions between element types.

use half::{bf16, f16};
use tachylite_ir::{DType, Scalar};

use super::apply::Loop;
use super::{Lane, wrap};

/// # Safety
/// The operand and the output must be lanes of `source` and of `target`.
pub(super) unsafe fn cast(block: Loop, source: DType, target: DType) {
    // SAFETY: each arm reads the lanes of `source` and writes those of `target`.
    unsafe {
        match (Lane::of(source), target) {
            (Lane::Single, DType::F16) => block.unary(|x| f16::from_f32(x).to_f32()),
            (Lane::Single, DType::BF16) => block.unary(|x| bf16::from_f32(x).to_f32()),
            (Lane::Single, _) => through_double(block, target, |x: f32| x.into()),
            (Lane::Double, _) => through_double(block, target, |x: f64| x),
            (Lane::Integer, _) if target.is_integer() => block.unary(wrap(target)),
            // Going through `f64` would round twice.
            (Lane::Integer, DType::F32) if source == DType::U64 => block.unary(|x: u64| x as f32),
            (Lane::Integer, DType::F32) => block.unary(|x: i64| x as f32),
            (Lane::Integer, _) if source == DType::U64 => {
                through_double(block, target, |x: u64| x as f64)
            }
            (Lane::Integer, _) => through_double(block, target, |x: i64| x as f64),
        }
    }
}

/// # Safety
/// The operand must be lanes of `T`, and the output lanes of `target`.
unsafe fn through_double<T: Copy>(block: Loop, target: DType, double: impl Fn(T) -> f64) {
    // SAFETY: each arm writes the lanes of `target`.
    unsafe {
        match target {
            DType::Bool => block.unary(|x| f32::from(double(x) != 0.0)),
            DType::F16 | DType::BF16 => {
                block.unary(|x| Scalar::from_f64(target, double(x)).to_f64() as f32)
            }
            DType::F32 => block.unary(|x| double(x) as f32),
            DType::F64 => block.unary(double),
            DType::U64 => block.unary(|x| double(x) as u64),
            _ => {
                let (low, high) = (
                    Scalar::lowest(target).to_i64(),
                    Scalar::highest(target).to_i64(),
                );
                block.unary(|x| (double(x) as i64).clamp(low, high));
            }
        }
    }
}
