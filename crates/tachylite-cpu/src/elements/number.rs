//! Arithmetic on single values, for the kernels in which each step depends on the one before.

use std::cmp::Ordering;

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

    /// The usual order, with NaN above every other number.
    fn rank(self, other: Self) -> Ordering {
        (self.partial_cmp(&other)).unwrap_or_else(|| self.is_nan().cmp(&other.is_nan()))
    }

    /// One step of a reduction. A mean is taken as a sum.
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
    ($plus:path, $times:path: $($number:ty => $running:ty),*) => {$(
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
        }
    )*};
}

numbers!(std::ops::Add::add, std::ops::Mul::mul: f32 => f64, f64 => f64);
numbers!(Self::wrapping_add, Self::wrapping_mul: i32 => i32, i64 => i64, u64 => u64);
