//! Arithmetic on single values, for the kernels in which each step depends on the one before.

use tachylite_ir::Reduction;

/// The Rust type of a [`ComputeType`](super::ComputeType).
pub trait Number: Copy + Default + PartialOrd {
    /// The type in which a long running sum is kept.
    type Running: Number;

    fn into_running(self) -> Self::Running;

    fn from_running(running: Self::Running) -> Self;

    fn plus(self, other: Self) -> Self;

    fn times(self, other: Self) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// An integer in the usual order, with NaN above every other number.
    fn rank(self) -> u64;

    /// One step of a reduction. A mean is taken as a sum.
    #[inline(always)]
    fn combine(self, reduction: Reduction, other: Self) -> Self {
        match reduction {
            Reduction::Sum | Reduction::Mean => self.plus(other),
            Reduction::Product => self.times(other),
            Reduction::Min if self <= other || self.is_nan() => self,
            Reduction::Max if self >= other || self.is_nan() => self,
            Reduction::Min | Reduction::Max => other,
        }
    }
}

macro_rules! numbers {
    ($plus:path, $times:path, $rank:expr; $($number:ty => $running:ty),*) => {$(
        impl Number for $number {
            type Running = $running;

            fn into_running(self) -> $running {
                self.into()
            }

            fn from_running(running: $running) -> Self {
                running as Self
            }

            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            fn times(self, other: Self) -> Self {
                $times(self, other)
            }

            fn rank(self) -> u64 {
                $rank(self)
            }
        }
    )*};
}

numbers!(std::ops::Add::add, std::ops::Mul::mul, float_rank; f32 => f64, f64 => f64);
numbers!(Self::wrapping_add, Self::wrapping_mul, signed_rank; i32 => i32, i64 => i64);
numbers!(Self::wrapping_add, Self::wrapping_mul, u64::from; u8 => u8, u64 => u64);

fn signed_rank(value: impl Into<i64>) -> u64 {
    (value.into() ^ i64::MIN) as u64
}

fn float_rank(value: impl Into<f64>) -> u64 {
    let value = value.into();
    let magnitude = value.abs().to_bits() as i64;
    let signed = if value < 0.0 { -magnitude } else { magnitude };
    signed_rank(if value.is_nan() { i64::MAX } else { signed })
}
