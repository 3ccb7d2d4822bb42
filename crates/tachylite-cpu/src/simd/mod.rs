//! A small layer over the vector instructions of each processor family.
//!
//! An instruction set is one file that implements two traits. Its [`Simd`] token can only be had
//! from run-time detection, and a [`Vector`] can only be had from a token or from another vector.
//! Holding either therefore proves that the instructions exist, which makes arithmetic safe.
//!
//! Code that is generic over these traits must be `#[inline(always)]` all the way up to a call of
//! [`Simd::vectorize`]: a function left out of line is compiled without the target features, and
//! each of its vector operations becomes a call.

use std::ops::{Add, Div, Mul, Sub};

use half::slice::HalfFloatSliceExt;

use self::autovectorizer::Autovectorizer;

/// Implements the arithmetic operators of a one-field vector type with the given intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ident: $($operator:ident::$method:ident = $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only where its instruction set was detected.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}

/// Defines methods whose bodies call intrinsics that need nothing but the instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: `self` exists only where its instruction set was detected.
            unsafe { $body }
        }
    )*};
}

pub mod autovectorizer;
#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod isa;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod pair;
pub mod portable;

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// The side of the square that [`Simd::transpose_square`] transposes.
pub const SQUARE: usize = 8;

/// The bytes that one prefetch brings.
pub const CACHE_LINE: usize = 64;

/// Proof that an instruction set is present, and the source of its vectors.
///
/// Reads need no alignment at all, so that weights can be packed straight from their file.
pub trait Simd: Copy + Send + Sync + 'static {
    /// A register full of `f32`.
    type Vector: Vector;

    /// The number of `f32` in a vector.
    const LANES: usize;

    /// The width in vectors of a register tile: two with 16 registers, four with 32.
    const TILE_VECTORS: usize;

    /// Whether there are [`Self::saturating_dot_u8i8`], and the methods that make up for it.
    const HAS_SATURATING_DOT: bool = false;

    /// Whether there is [`Self::madd_u8i8`].
    const HAS_MADD_U8I8: bool = false;

    /// Whether some processors with this instruction set have [`Self::dot_u8i8`].
    const MAY_HAVE_DOT_U8I8: bool = false;

    /// Likewise for [`Self::dot_bf16`].
    const MAY_HAVE_DOT_BF16: bool = false;

    /// Calls `body`, an `#[inline(always)]` closure, compiled with this instruction set.
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R;

    /// What runs plain loops with this instruction set.
    #[inline(always)]
    fn autovectorizer(self) -> Autovectorizer {
        Autovectorizer::Baseline
    }

    /// Whether the processor has a dot product of four `u8` and `i8` that does not saturate, such
    /// as VNNI's.
    #[inline(always)]
    fn has_dot_u8i8(self) -> bool {
        false
    }

    /// Like [`Self::vectorize`], for a body that calls [`Self::dot_u8i8`].
    ///
    /// # Safety
    /// [`Self::has_dot_u8i8`] must hold.
    #[inline(always)]
    unsafe fn vectorize_dot_u8i8(self, _body: impl FnOnce()) {
        unreachable!("this instruction set has no dot product of bytes")
    }

    /// Adds to the `i32` in each lane the four products of that lane's `u8` and `i8`.
    ///
    /// # Safety
    /// [`Self::has_dot_u8i8`] must hold.
    #[inline(always)]
    unsafe fn dot_u8i8(
        self,
        _sums: Self::Vector,
        _unsigned: Self::Vector,
        _signed: Self::Vector,
    ) -> Self::Vector {
        unreachable!("this instruction set has no dot product of bytes")
    }

    /// Whether the processor has a dot product of two `bf16` that is quicker than two multiply-adds.
    #[inline(always)]
    fn has_dot_bf16(self) -> bool {
        false
    }

    /// Like [`Self::vectorize`], for a body that calls [`Self::dot_bf16`].
    ///
    /// # Safety
    /// [`Self::has_dot_bf16`] must hold.
    #[inline(always)]
    unsafe fn vectorize_dot_bf16(self, _body: impl FnOnce()) {
        unreachable!("this instruction set has no dot product of bf16")
    }

    /// Adds to each lane the two products of that lane's `bf16`. Subnormal numbers count as 0.
    ///
    /// # Safety
    /// [`Self::has_dot_bf16`] must hold.
    #[inline(always)]
    unsafe fn dot_bf16(
        self,
        _sums: Self::Vector,
        _left: Self::Vector,
        _right: Self::Vector,
    ) -> Self::Vector {
        unreachable!("this instruction set has no dot product of bf16")
    }

    /// Like [`Self::dot_u8i8`], but the first two products and the last two must each sum to an
    /// `i16`. They saturate if not.
    #[inline(always)]
    fn saturating_dot_u8i8(
        self,
        _sums: Self::Vector,
        _unsigned: Self::Vector,
        _signed: Self::Vector,
    ) -> Self::Vector {
        unreachable!("this instruction set has no saturating dot product")
    }

    /// The even bytes of some words as `i16`s, and the odd ones.
    #[inline(always)]
    fn split_bytes(self, _words: Self::Vector, _are_signed: bool) -> [Self::Vector; 2] {
        unreachable!("this instruction set has no saturating dot product")
    }

    /// Adds to the `i32` in each lane what [`Self::saturating_dot_u8i8`] would, less the exact sum.
    #[inline(always)]
    fn add_saturation_error(
        self,
        _sums: Self::Vector,
        _unsigned: Self::Vector,
        _signed: Self::Vector,
    ) -> Self::Vector {
        unreachable!("this instruction set has no saturating dot product")
    }

    /// Adds to each `i16` the two products of the `u8` and `i8` in its place. They must fit.
    #[inline(always)]
    fn madd_u8i8(
        self,
        _sums: Self::Vector,
        _unsigned: Self::Vector,
        _signed: Self::Vector,
    ) -> Self::Vector {
        unreachable!("this instruction set has no multiply-add of bytes")
    }

    /// Reads a vector of `f16`.
    ///
    /// # Safety
    /// `source` must be aligned, and readable for `LANES` elements.
    #[inline(always)]
    unsafe fn load_halves(self, source: *const u16) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `source`, and `lanes` holds any vector.
        unsafe {
            let halves = std::slice::from_raw_parts(source.cast::<half::f16>(), Self::LANES);
            halves.convert_to_f32_slice(&mut lanes[..Self::LANES]);
            self.load(lanes.as_ptr())
        }
    }

    /// The nearest `f16` to each lane, followed by anything.
    #[inline(always)]
    fn to_halves(self, value: Self::Vector) -> [u16; MAX_LANES] {
        let mut halves = [half::f16::ZERO; MAX_LANES];
        halves[..Self::LANES].convert_from_f32_slice(&self.to_array(value)[..Self::LANES]);
        halves.map(half::f16::to_bits)
    }

    /// Reads `count <= LANES` of `bf16`, leaving zeros in the other lanes.
    ///
    /// # Safety
    /// `source` must be readable for `count` elements.
    #[inline(always)]
    unsafe fn load_bf16(self, source: *const u16, count: usize) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `source`, and `lanes` holds any vector.
        unsafe {
            for (index, lane) in lanes[..count].iter_mut().enumerate() {
                *lane = f32::from_bits(u32::from(source.add(index).read_unaligned()) << 16);
            }
            self.load(lanes.as_ptr())
        }
    }

    /// Writes the first `count <= LANES` lanes as `bf16`.
    ///
    /// # Safety
    /// `destination` must be writable for `count` elements.
    #[inline(always)]
    unsafe fn store_bf16(self, destination: *mut u16, count: usize, value: Self::Vector) {
        let halves =
            (self.to_array(value.round_to_bf16())).map(|lane| (lane.to_bits() >> 16) as u16);
        // SAFETY: the caller vouches for `destination`, and there are at least `count` lanes.
        unsafe { destination.copy_from_nonoverlapping(halves.as_ptr(), count) }
    }

    /// A vector with `value` in every lane.
    fn splat(self, value: f32) -> Self::Vector;

    /// Reads a vector.
    ///
    /// # Safety
    /// `source` must be readable for `LANES` elements.
    unsafe fn load(self, source: *const f32) -> Self::Vector;

    /// Reads `count <= LANES` elements, leaving zeros in the other lanes.
    ///
    /// # Safety
    /// `source` must be readable for `count` elements.
    #[inline(always)]
    unsafe fn load_first(self, source: *const f32, count: usize) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the caller vouches for `source`, and `lanes` holds any vector.
        unsafe {
            if count == Self::LANES {
                return self.load(source);
            }
            let bytes = count * size_of::<f32>();
            source
                .cast::<u8>()
                .copy_to_nonoverlapping(lanes.as_mut_ptr().cast(), bytes);
            self.load(lanes.as_ptr())
        }
    }

    /// Writes a vector.
    ///
    /// # Safety
    /// `destination` must be writable for `LANES` elements.
    unsafe fn store(self, destination: *mut f32, value: Self::Vector);

    /// Writes the first `count <= LANES` lanes.
    ///
    /// # Safety
    /// `destination` must be writable for `count` elements.
    #[inline(always)]
    unsafe fn store_first(self, destination: *mut f32, count: usize, value: Self::Vector) {
        // SAFETY: the caller vouches for `destination`, and there are at least `count` lanes.
        unsafe {
            if count == Self::LANES {
                return self.store(destination, value);
            }
            destination.copy_from_nonoverlapping(self.to_array(value).as_ptr(), count);
        }
    }

    /// The lanes of `value`, followed by zeros.
    #[inline(always)]
    fn to_array(self, value: Self::Vector) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: `lanes` holds any vector.
        unsafe { self.store(lanes.as_mut_ptr(), value) };
        lanes
    }

    /// The first bytes, each as an `i32`.
    #[inline(always)]
    fn widen_bytes(self, bytes: [u8; MAX_LANES]) -> Self::Vector {
        let lanes = bytes.map(|byte| f32::from_bits(byte.into()));
        // SAFETY: `lanes` holds any vector.
        unsafe { self.load(lanes.as_ptr()) }
    }

    /// The lowest byte of each lane, followed by anything.
    #[inline(always)]
    fn low_bytes(self, words: Self::Vector) -> [u8; MAX_LANES] {
        self.to_array(words).map(|lane| lane.to_bits() as u8)
    }

    /// Reads `count <= LANES` bytes, each as an `i32`.
    ///
    /// # Safety
    /// `source` must be readable for `count` bytes.
    #[inline(always)]
    unsafe fn load_bytes(self, source: *const u8, count: usize) -> Self::Vector {
        let mut bytes = [0; MAX_LANES];
        // SAFETY: the caller vouches for `source`, and the array holds any vector's bytes.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), count) };
        self.widen_bytes(bytes)
    }

    /// Writes the lowest byte of each of the first `count <= LANES` lanes.
    ///
    /// # Safety
    /// `destination` must be writable for `count` bytes.
    #[inline(always)]
    unsafe fn store_bytes(self, destination: *mut u8, count: usize, words: Self::Vector) {
        // SAFETY: the caller vouches for `destination`, and the array has a byte for each lane.
        unsafe { destination.copy_from_nonoverlapping(self.low_bytes(words).as_ptr(), count) };
    }

    /// The table's entry for the lowest byte of each lane, as an `i32`.
    #[inline(always)]
    fn look_up(self, table: &[u8; 256], words: Self::Vector) -> Self::Vector {
        let (bytes, mut entries) = (self.low_bytes(words), [0; MAX_LANES]);
        for lane in 0..Self::LANES {
            entries[lane] = table[usize::from(bytes[lane])];
        }
        self.widen_bytes(entries)
    }

    /// A vector whose bits are copies of an `f64`. It must have room for one.
    #[inline(always)]
    fn splat_f64(self, value: f64) -> Self::Vector {
        // SAFETY: the array holds any vector.
        unsafe { self.load([value; MAX_LANES / 2].as_ptr().cast()) }
    }

    /// [`Vector::mul_add`] on the `f64` that the bits of the vectors hold.
    #[inline(always)]
    fn mul_add_f64(
        self,
        left: Self::Vector,
        right: Self::Vector,
        addend: Self::Vector,
    ) -> Self::Vector {
        let doubles = bytemuck::cast::<[f32; MAX_LANES], [f64; MAX_LANES / 2]>;
        let (left, right) = (doubles(self.to_array(left)), doubles(self.to_array(right)));
        let mut sums = doubles(self.to_array(addend));
        for lane in 0..Self::LANES / 2 {
            sums[lane] += left[lane] * right[lane];
        }
        // SAFETY: the array holds any vector.
        unsafe { self.load(sums.as_ptr().cast()) }
    }

    /// The sum of the lanes, in every lane.
    #[inline(always)]
    fn reduce_sum(self, mut value: Self::Vector) -> Self::Vector {
        for level in 0..Self::LANES.ilog2() {
            value = value + value.shuffle_xor(1 << level);
        }
        value
    }

    /// The greatest of the lanes, none of which is NaN, in every lane.
    #[inline(always)]
    fn reduce_max(self, mut value: Self::Vector) -> Self::Vector {
        for level in 0..Self::LANES.ilog2() {
            value = value.clamp_min(value.shuffle_xor(1 << level));
        }
        value
    }

    /// Asks for the cache line at `address`, which need not be valid, to be brought near.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// Likewise for `len` words from `start`.
    #[inline(always)]
    fn prefetch_words(self, start: *const f32, len: usize) {
        for line in 0..(len * size_of::<f32>()).div_ceil(CACHE_LINE) {
            self.prefetch(start.wrapping_byte_add(line * CACHE_LINE).cast());
        }
    }

    /// Transposes a square of side [`SQUARE`]. Strides are between rows, in elements.
    ///
    /// # Safety
    /// The source square must be readable, the destination square writable, and the two disjoint.
    #[inline(always)]
    unsafe fn transpose_square(
        self,
        source: *const f32,
        source_stride: isize,
        destination: *mut f32,
        destination_stride: isize,
    ) {
        for row in 0..SQUARE as isize {
            for column in 0..SQUARE as isize {
                // SAFETY: both elements lie in the caller's squares.
                unsafe {
                    *destination.offset(column * destination_stride + row) =
                        source.offset(row * source_stride + column).read_unaligned();
                }
            }
        }
    }
}

/// Lanewise arithmetic on `f32`.
pub trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// One truth value per lane.
    type Mask: Copy;

    /// A vector of this type with `value` in every lane.
    fn splat_like(self, value: f32) -> Self;

    /// `self * factor + addend`, rounded once where the processor can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The greater of the two. A NaN in `self` is kept; one in `bound` may be lost.
    fn clamp_min(self, bound: Self) -> Self;

    /// The lesser of the two. A NaN in `self` is kept; one in `bound` may be lost.
    fn clamp_max(self, bound: Self) -> Self;

    /// The square root.
    fn sqrt(self) -> Self;

    /// The nearest integer, ties to even.
    fn round(self) -> Self;

    /// The greatest integer that is not greater.
    fn floor(self) -> Self;

    /// The bits of each lane shifted left by a constant.
    fn shift_left(self, count: u32) -> Self;

    /// The bits of each lane shifted right by a constant, keeping the sign.
    fn shift_right(self, count: u32) -> Self;

    /// The value of the `i32` in each lane.
    fn integer_to_float(self) -> Self;

    /// Each lane truncated to an `i32`, whose range it must be within.
    fn float_to_integer(self) -> Self;

    /// The wrapping difference of the `i32` in each lane.
    fn integer_sub(self, other: Self) -> Self;

    /// Adds to the `i32` in each lane the two products of the `i16` in that lane of the factors.
    fn dot_i16(self, left: Self, right: Self) -> Self;

    /// The bits that are set in both.
    fn and(self, other: Self) -> Self;

    /// The bits that are set in just one.
    fn xor(self, other: Self) -> Self;

    /// Where `self < other`.
    fn less(self, other: Self) -> Self::Mask;

    /// Where `self == other`.
    fn equal(self, other: Self) -> Self::Mask;

    /// `self` where `mask` holds and `otherwise` elsewhere.
    fn blend(self, mask: Self::Mask, otherwise: Self) -> Self;

    /// In each lane `i`, lane `i ^ distance` of `self`. `distance` is less than the lane count.
    fn shuffle_xor(self, distance: usize) -> Self;

    /// `self` times two to the power of an integer from -252 to 254.
    #[inline(always)]
    fn scale(self, exponent: Self) -> Self {
        // Scaling in two halves reaches infinity and the subnormal numbers, which one power cannot.
        let (half, power) = math::nearest_power(exponent * self.splat_like(0.5));
        self * power * math::nearest_power(exponent - half).1
    }

    /// The greater of the two, or NaN if either is.
    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        self.clamp_min(other).blend(other.equal(other), other)
    }

    /// The lesser of the two, or NaN if either is.
    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        self.clamp_max(other).blend(other.equal(other), other)
    }

    /// The bits that are set in either. The compiler makes one instruction of it.
    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self.xor(other).xor(self.and(other))
    }

    /// The wrapping sum of the `i32` in each lane. The compiler makes one instruction of it.
    #[inline(always)]
    fn integer_add(self, other: Self) -> Self {
        self.integer_sub(self.splat_like(0.0).integer_sub(other))
    }

    /// The nearest `bf16`, ties to even.
    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        let bits = |bits: u32| self.splat_like(f32::from_bits(bits));
        let odd = self.shift_right(16).and(bits(1));
        let carried = self.integer_add(bits(0x7fff)).integer_add(odd);
        // A carry could turn a NaN into an infinity or a zero.
        let number = carried.blend(self.equal(self), self.or(bits(0x0040_0000)));
        number.and(bits(0xffff_0000))
    }

    /// `-self`.
    #[inline(always)]
    fn negate(self) -> Self {
        self.xor(self.splat_like(-0.0))
    }

    /// The magnitude.
    #[inline(always)]
    fn abs(self) -> Self {
        self.and(self.splat_like(f32::from_bits(u32::MAX >> 1)))
    }

    /// The magnitude of `self` with the sign of `sign`.
    #[inline(always)]
    fn copysign(self, sign: Self) -> Self {
        self.abs().xor(sign.and(self.splat_like(-0.0)))
    }
}
