//! Floats compared as integers, so that one subtraction and one comparison test any interval.

use std::ops::{Add, Div, Range};

use tachylite_ir::Element;

/// The type of an ensemble's features and scores.
pub(super) trait Real:
    Element + PartialOrd + Add<Output = Self> + Div<Output = Self> + Into<f64>
{
    /// An unsigned integer of the same size.
    type Word: Copy + Default + Send + Sync + 'static;

    /// The nearest number.
    fn nearest(value: f64) -> Self;

    /// The number's bits.
    fn bits(self) -> Self::Word;

    /// The number with these bits.
    fn with_bits(bits: Self::Word) -> Self;

    /// An integer that ascends with the numbers. Every NaN is beyond one of the infinities.
    fn rank(self) -> i64;

    /// The first of some ranks, and how many they are.
    fn interval(ranks: Range<i64>) -> [Self::Word; 2];

    /// Whether the rank is in such an interval.
    fn is_in(self, first: Self::Word, count: Self::Word) -> bool;
}

macro_rules! real {
    ($float:ty, $signed:ty, $bits:ty) => {
        impl Real for $float {
            type Word = $bits;

            fn nearest(value: f64) -> Self {
                value as Self
            }

            fn bits(self) -> $bits {
                self.to_bits()
            }

            fn with_bits(bits: $bits) -> Self {
                Self::from_bits(bits)
            }

            #[inline(always)]
            fn rank(self) -> i64 {
                let bits = self.to_bits() as $signed;
                // A negative number's magnitude is inverted.
                (bits ^ ((bits >> (<$bits>::BITS - 1)) & <$signed>::MAX)).into()
            }

            fn interval(ranks: Range<i64>) -> [$bits; 2] {
                [
                    ranks.start as $bits,
                    ranks.end.abs_diff(ranks.start) as $bits,
                ]
            }

            #[inline(always)]
            fn is_in(self, first: $bits, count: $bits) -> bool {
                (self.rank() as $bits).wrapping_sub(first) < count
            }
        }
    };
}

real!(f32, i32, u32);
real!(f64, i64, u64);

/// The ranks of the numbers that equal `value`: two for zero, and none if it falls between numbers.
/// All lower ranks are of lesser numbers, and all higher ones of greater.
pub(super) fn ranks_of<T: Real>(value: f64) -> Range<i64> {
    let nearest = T::nearest(value);
    let (rank, rounded) = (nearest.rank(), nearest.into());
    let ranks = if matches!(rank, -1 | 0) {
        -1..1
    } else {
        rank..rank + 1
    };
    if rounded < value {
        ranks.end..ranks.end
    } else if rounded > value {
        ranks.start..ranks.start
    } else {
        ranks
    }
}
