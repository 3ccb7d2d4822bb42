//! Several vectors as one.
//!
//! A polynomial is a long chain of dependent steps, longer than a processor looks ahead. Evaluating
//! it on pairs interleaves independent chains, without the function being written any differently.

use std::ops::{Add, Div, Mul, Sub};

use super::{Simd, Vector};

#[derive(Clone, Copy)]
pub struct Pair<V>(pub V, pub V);

/// Four vectors, which are enough to hide the latency of a multiply-add.
pub type Four<V> = Pair<Pair<V>>;

impl<V: Vector> Four<V> {
    /// # Safety
    /// `source` must be readable for four vectors.
    #[inline(always)]
    pub unsafe fn load<S: Simd<Vector = V>>(simd: S, source: *const f32) -> Self {
        // SAFETY: the caller vouches for `source`.
        unsafe {
            Pair(
                Pair(simd.load(source), simd.load(source.add(S::LANES))),
                Pair(
                    simd.load(source.add(2 * S::LANES)),
                    simd.load(source.add(3 * S::LANES)),
                ),
            )
        }
    }

    /// # Safety
    /// `destination` must be writable for four vectors.
    #[inline(always)]
    pub unsafe fn store<S: Simd<Vector = V>>(self, simd: S, destination: *mut f32) {
        let Pair(Pair(first, second), Pair(third, fourth)) = self;
        // SAFETY: the caller vouches for `destination`.
        unsafe {
            simd.store(destination, first);
            simd.store(destination.add(S::LANES), second);
            simd.store(destination.add(2 * S::LANES), third);
            simd.store(destination.add(3 * S::LANES), fourth);
        }
    }

    #[inline(always)]
    pub fn repeat(vector: V) -> Self {
        Pair(Pair(vector, vector), Pair(vector, vector))
    }

    #[inline(always)]
    pub fn sum(self) -> V {
        let Pair(first, second) = self.0 + self.1;
        first + second
    }
}

/// Defines methods that apply to both halves. Arguments after a semicolon are shared.
macro_rules! both {
    ($($name:ident($($other:ident),* $(; $shared:ident: $type:ty)?))*) => {$(
        #[inline(always)]
        fn $name(self, $($other: Self,)* $($shared: $type)?) -> Self {
            Pair(self.0.$name($($other.0,)* $($shared)?), self.1.$name($($other.1,)* $($shared)?))
        }
    )*};
}

macro_rules! operator {
    ($($operator:ident::$method:ident),*) => {$(
        impl<V: Vector> $operator for Pair<V> {
            type Output = Self;

            both! { $method(other) }
        }
    )*};
}

operator!(Add::add, Sub::sub, Mul::mul, Div::div);

impl<V: Vector> Vector for Pair<V> {
    type Mask = (V::Mask, V::Mask);

    both! {
        splat_like(; value: f32)
        mul_add(factor, addend)
        clamp_min(bound)
        clamp_max(bound)
        scale(exponent)
        sqrt()
        round()
        floor()
        shift_left(; count: u32)
        shift_right(; count: u32)
        integer_to_float()
        float_to_integer()
        integer_sub(other)
        dot_i16(left, right)
        and(other)
        xor(other)
        shuffle_xor(; distance: usize)
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self::Mask {
        (self.0.less(other.0), self.1.less(other.1))
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self::Mask {
        (self.0.equal(other.0), self.1.equal(other.1))
    }

    #[inline(always)]
    fn blend(self, mask: Self::Mask, otherwise: Self) -> Self {
        Pair(
            self.0.blend(mask.0, otherwise.0),
            self.1.blend(mask.1, otherwise.1),
        )
    }
}
