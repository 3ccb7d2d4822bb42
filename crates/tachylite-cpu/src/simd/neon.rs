//! NEON on 64-bit Arm: thirty-two registers of four lanes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{MAX_LANES, Simd, Vector};

/// Proof that the processor has NEON.
#[derive(Clone, Copy)]
pub struct Neon(());

/// Four `f32`.
#[derive(Clone, Copy)]
pub struct F32x4(pub float32x4_t);

impl Neon {
    /// The token, if this processor has the instructions.
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

/// In assembly, since Rust's intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn dot_u8i8(mut sums: float32x4_t, unsigned: float32x4_t, signed: float32x4_t) -> float32x4_t {
    // SAFETY: the instruction is enabled, and touches only these registers.
    unsafe {
        asm!(
            "usdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums,
            in(vreg) unsigned,
            in(vreg) signed,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Neon {
    type Vector = F32x4;
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;
    const MAY_HAVE_DOT_U8I8: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        // Out of line like the other instruction sets, so that each tile is optimised on its own.
        #[inline(never)]
        #[target_feature(enable = "neon")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the feature is present.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn has_dot_u8i8(self) -> bool {
        is_aarch64_feature_detected!("i8mm")
    }

    #[inline(always)]
    unsafe fn vectorize_dot_u8i8(self, body: impl FnOnce()) {
        #[target_feature(enable = "neon,i8mm")]
        fn enabled(body: impl FnOnce()) {
            body()
        }
        // SAFETY: the token proves the first feature, and the caller vouches for i8mm.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    unsafe fn dot_u8i8(self, sums: F32x4, unsigned: F32x4, signed: F32x4) -> F32x4 {
        // SAFETY: the caller vouches for i8mm.
        F32x4(unsafe { dot_u8i8(sums.0, unsigned.0, signed.0) })
    }

    intrinsics! {
        fn widen_bytes(self, bytes: [u8; MAX_LANES]) -> F32x4 {
            let halves = vget_low_u16(vmovl_u8(vld1_u8(bytes.as_ptr())));
            F32x4(vreinterpretq_f32_u32(vmovl_u16(halves)))
        }
        fn low_bytes(self, words: F32x4) -> [u8; MAX_LANES] {
            let bytes = vreinterpretq_u8_f32(words.0);
            let even = vuzp1q_u8(bytes, bytes);
            transmute::<uint8x16_t, [u8; MAX_LANES]>(vuzp1q_u8(even, even))
        }
        fn splat_f64(self, value: f64) -> F32x4 { F32x4(vreinterpretq_f32_f64(vdupq_n_f64(value))) }
        fn mul_add_f64(self, left: F32x4, right: F32x4, addend: F32x4) -> F32x4 {
            let (left, right) = (vreinterpretq_f64_f32(left.0), vreinterpretq_f64_f32(right.0));
            F32x4(vreinterpretq_f32_f64(vfmaq_f64(vreinterpretq_f64_f32(addend.0), left, right)))
        }
        fn splat(self, value: f32) -> F32x4 { F32x4(vdupq_n_f32(value)) }
        fn to_halves(self, value: F32x4) -> [u16; MAX_LANES] {
            let halves: uint16x4_t;
            asm!(
                "fcvtn {0:v}.4h, {1:v}.4s",
                lateout(vreg) halves,
                in(vreg) value.0,
                options(pure, nomem, nostack),
            );
            transmute::<[uint16x4_t; 4], [u16; MAX_LANES]>([halves; 4])
        }
        fn prefetch(self, address: *const u8) -> () {
            asm!("prfm pldl2keep, [{}]", in(reg) address.addr(), options(nomem, nostack))
        }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> F32x4 {
        // SAFETY: the caller vouches for `source`.
        F32x4(unsafe { source.cast::<float32x4_t>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_halves(self, source: *const u16) -> F32x4 {
        let floats;
        // SAFETY: the caller vouches for `source`, and the conversion touches only its registers.
        unsafe {
            asm!(
                "fcvtl {0:v}.4s, {1:v}.4h",
                lateout(vreg) floats,
                in(vreg) vld1_u16(source),
                options(pure, nomem, nostack),
            );
        }
        F32x4(floats)
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut f32, value: F32x4) {
        // SAFETY: the caller vouches for `destination`.
        unsafe { vst1q_f32(destination, value.0) }
    }

    #[inline(always)]
    unsafe fn transpose_square(
        self,
        source: *const f32,
        source_stride: isize,
        destination: *mut f32,
        destination_stride: isize,
    ) {
        for (top, left) in [(0, 0), (0, 4), (4, 0), (4, 4)] {
            // SAFETY: every access lies in the caller's squares.
            unsafe {
                let row = |row: isize| {
                    self.load(source.offset((top + row) * source_stride + left))
                        .0
                };
                let (even, odd) = (vzipq_f32(row(0), row(2)), vzipq_f32(row(1), row(3)));
                let (low, high) = (vzipq_f32(even.0, odd.0), vzipq_f32(even.1, odd.1));
                for (row, column) in (left..).zip([low.0, low.1, high.0, high.1]) {
                    vst1q_f32(destination.offset(row * destination_stride + top), column);
                }
            }
        }
    }
}

operators!(F32x4: Add::add = vaddq_f32, Sub::sub = vsubq_f32);
operators!(F32x4: Mul::mul = vmulq_f32, Div::div = vdivq_f32);

impl F32x4 {
    #[inline(always)]
    fn from_bits(bits: int32x4_t) -> Self {
        // SAFETY: a vector of integers, too, exists only where NEON does.
        Self(unsafe { vreinterpretq_f32_s32(bits) })
    }

    intrinsics! {
        fn bits(self) -> int32x4_t { vreinterpretq_s32_f32(self.0) }
    }
}

impl Vector for F32x4 {
    type Mask = uint32x4_t;

    intrinsics! {
        fn splat_like(self, value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(vfmaq_f32(addend.0, self.0, factor.0))
        }
        fn clamp_min(self, bound: Self) -> Self { Self(vmaxq_f32(self.0, bound.0)) }
        fn clamp_max(self, bound: Self) -> Self { Self(vminq_f32(self.0, bound.0)) }
        fn and(self, other: Self) -> Self { Self::from_bits(vandq_s32(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::from_bits(veorq_s32(self.bits(), other.bits())) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn round(self) -> Self { Self(vrndnq_f32(self.0)) }
        fn floor(self) -> Self { Self(vrndmq_f32(self.0)) }
        fn shift_left(self, count: u32) -> Self {
            Self::from_bits(vshlq_s32(self.bits(), vdupq_n_s32(count as i32)))
        }
        fn shift_right(self, count: u32) -> Self {
            Self::from_bits(vshlq_s32(self.bits(), vdupq_n_s32(-(count as i32))))
        }
        fn integer_to_float(self) -> Self { Self(vcvtq_f32_s32(self.bits())) }
        fn float_to_integer(self) -> Self { Self::from_bits(vcvtq_s32_f32(self.0)) }
        fn integer_sub(self, other: Self) -> Self {
            Self::from_bits(vsubq_s32(self.bits(), other.bits()))
        }
        fn dot_i16(self, left: Self, right: Self) -> Self {
            let (left, right) = (vreinterpretq_s16_f32(left.0), vreinterpretq_s16_f32(right.0));
            let low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
            Self::from_bits(vaddq_s32(self.bits(), vpaddq_s32(low, vmull_high_s16(left, right))))
        }
        fn less(self, other: Self) -> uint32x4_t { vcltq_f32(self.0, other.0) }
        fn equal(self, other: Self) -> uint32x4_t { vceqq_f32(self.0, other.0) }
        fn blend(self, mask: uint32x4_t, otherwise: Self) -> Self {
            Self(vbslq_f32(mask, self.0, otherwise.0))
        }
        fn shuffle_xor(self, distance: usize) -> Self {
            let bytes = vld1q_u8([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15].as_ptr());
            let partners = veorq_u8(bytes, vdupq_n_u8(4 * distance as u8));
            Self(vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(self.0), partners)))
        }
    }
}
