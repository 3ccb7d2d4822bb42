//! Plain arrays, for any processor. The compiler vectorises them as far as the baseline allows.

use std::array;
use std::ops::{Add, Div, Mul, Sub};

use super::{Simd, Vector};

/// The instruction set that is always present.
#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize>;

/// A few `f32`.
#[derive(Clone, Copy)]
pub struct Lanes<const LANES: usize>([f32; LANES]);

impl<const LANES: usize> Simd for Portable<LANES> {
    type Vector = Lanes<LANES>;
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = 2;

    // Out of line like the other instruction sets, so that each tile is optimised on its own.
    #[inline(never)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        Lanes([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> Self::Vector {
        // SAFETY: the caller vouches for `source`.
        Lanes(unsafe { source.cast::<[f32; LANES]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut f32, value: Self::Vector) {
        // SAFETY: the caller vouches for `destination`, and an array is aligned like its elements.
        unsafe { destination.cast::<[f32; LANES]>().write(value.0) }
    }
}

#[inline(always)]
fn integer(lane: f32) -> i32 {
    lane.to_bits() as i32
}

#[inline(always)]
fn float(lane: i32) -> f32 {
    f32::from_bits(lane as u32)
}

/// Defines methods lane by lane.
macro_rules! lanewise {
    ($(fn $name:ident($($parameters:tt)*) = |$lane:tt| $value:expr;)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> Self {
            let mut lanes = [0.0; LANES];
            for ($lane, result) in lanes.iter_mut().enumerate() {
                *result = $value;
            }
            Self(lanes)
        }
    )*};
}

macro_rules! operator {
    ($operator:ident::$method:ident) => {
        impl<const LANES: usize> $operator for Lanes<LANES> {
            type Output = Self;

            lanewise! { fn $method(self, other: Self) = |i| self.0[i].$method(other.0[i]); }
        }
    };
}

operator!(Add::add);
operator!(Sub::sub);
operator!(Mul::mul);
operator!(Div::div);

impl<const LANES: usize> Vector for Lanes<LANES> {
    type Mask = [bool; LANES];

    lanewise! {
        fn splat_like(self, value: f32) = |_| value;
        // `f32::mul_add` is a slow library call where the baseline has no such instruction.
        fn mul_add(self, factor: Self, addend: Self) = |i| self.0[i] * factor.0[i] + addend.0[i];
        fn clamp_min(self, bound: Self) = |i| {
            if bound.0[i] > self.0[i] { bound.0[i] } else { self.0[i] }
        };
        fn clamp_max(self, bound: Self) = |i| {
            if bound.0[i] < self.0[i] { bound.0[i] } else { self.0[i] }
        };
        fn and(self, other: Self) = |i| f32::from_bits(self.0[i].to_bits() & other.0[i].to_bits());
        fn xor(self, other: Self) = |i| f32::from_bits(self.0[i].to_bits() ^ other.0[i].to_bits());
        fn sqrt(self) = |i| self.0[i].sqrt();
        fn round(self) = |i| self.0[i].round_ties_even();
        fn floor(self) = |i| self.0[i].floor();
        fn shift_left(self, count: u32) = |i| float(integer(self.0[i]) << count);
        fn shift_right(self, count: u32) = |i| float(integer(self.0[i]) >> count);
        fn integer_to_float(self) = |i| integer(self.0[i]) as f32;
        fn float_to_integer(self) = |i| float(self.0[i] as i32);
        fn integer_sub(self, other: Self) = |i| {
            float(integer(self.0[i]).wrapping_sub(integer(other.0[i])))
        };
        fn dot_i16(self, left: Self, right: Self) = |i| {
            let (left, right) = (integer(left.0[i]), integer(right.0[i]));
            let low = i32::from(left as i16) * i32::from(right as i16);
            let high = (left >> 16) * (right >> 16);
            float(integer(self.0[i]).wrapping_add(low).wrapping_add(high))
        };
        fn blend(self, mask: Self::Mask, otherwise: Self) = |i| {
            if mask[i] { self.0[i] } else { otherwise.0[i] }
        };
        fn shuffle_xor(self, distance: usize) = |i| self.0[(i ^ distance) % LANES];
    }

    #[inline(always)]
    fn less(self, other: Self) -> Self::Mask {
        array::from_fn(|lane| self.0[lane] < other.0[lane])
    }

    #[inline(always)]
    fn equal(self, other: Self) -> Self::Mask {
        array::from_fn(|lane| self.0[lane] == other.0[lane])
    }
}
