//! AVX2 with FMA: sixteen registers of eight lanes.

use std::arch::asm;
use std::arch::x86_64::*;

use super::autovectorizer::Autovectorizer;
use super::{MAX_LANES, Simd, Vector};

/// Proof that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub struct Avx2(());

/// Eight `f32`.
#[derive(Clone, Copy)]
pub struct F32x8(__m256);

impl Avx2 {
    /// The token, if this processor has the instructions.
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c"))
        .then_some(Self(()))
    }

    intrinsics! {
        fn first_lanes(self, count: usize) -> __m256i {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lane_numbers())
        }
    }
}

#[inline(always)]
fn lane_numbers() -> __m256i {
    bytemuck::cast([0_i32, 1, 2, 3, 4, 5, 6, 7])
}

/// In assembly, since the compiler regroups a tile's integer sums until they no longer fit the
/// registers.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn dot_i16(mut sums: __m256, left: __m256, right: __m256) -> __m256 {
    // SAFETY: the instructions are enabled, and touch only these registers.
    unsafe {
        asm!(
            "vpmaddwd {products}, {left}, {right}",
            "vpaddd {sums}, {sums}, {products}",
            sums = inout(ymm_reg) sums,
            left = in(ymm_reg) left,
            right = in(ymm_reg) right,
            products = out(ymm_reg) _,
            options(nostack, preserves_flags),
        );
    }
    sums
}

/// In assembly for the same reason. A tile has no register left for the ones.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn saturating_dot_u8i8(mut sums: __m256, unsigned: __m256, signed: __m256) -> __m256 {
    #[repr(align(32))]
    struct Aligned(#[expect(dead_code, reason = "the assembly reads it")] [i16; 16]);
    static ONES: Aligned = Aligned([1; 16]);

    // SAFETY: the instructions are enabled, and touch only these registers and the ones.
    unsafe {
        asm!(
            "vpmaddubsw {products}, {unsigned}, {signed}",
            "vpmaddwd {products}, {products}, [{ones}]",
            "vpaddd {sums}, {sums}, {products}",
            sums = inout(ymm_reg) sums,
            unsigned = in(ymm_reg) unsigned,
            signed = in(ymm_reg) signed,
            ones = in(reg) &raw const ONES,
            products = out(ymm_reg) _,
            options(readonly, nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx2 {
    type Vector = F32x8;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const HAS_SATURATING_DOT: bool = true;
    const HAS_MADD_U8I8: bool = true;
    const MAY_HAVE_DOT_U8I8: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the features are present.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn autovectorizer(self) -> Autovectorizer {
        Autovectorizer::Avx2(self)
    }

    #[inline(always)]
    fn has_dot_u8i8(self) -> bool {
        is_x86_feature_detected!("avxvnni")
    }

    #[inline(always)]
    unsafe fn vectorize_dot_u8i8(self, body: impl FnOnce()) {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn enabled(body: impl FnOnce()) {
            body()
        }
        // SAFETY: the token proves the first three features, and the caller vouches for VNNI.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    unsafe fn dot_u8i8(self, sums: F32x8, unsigned: F32x8, signed: F32x8) -> F32x8 {
        // SAFETY: the caller vouches for VNNI.
        F32x8::from_bits(unsafe {
            _mm256_dpbusd_avx_epi32(sums.bits(), unsigned.bits(), signed.bits())
        })
    }

    intrinsics! {
        fn saturating_dot_u8i8(self, sums: F32x8, unsigned: F32x8, signed: F32x8) -> F32x8 {
            F32x8(saturating_dot_u8i8(sums.0, unsigned.0, signed.0))
        }
        fn split_bytes(self, words: F32x8, are_signed: bool) -> [F32x8; 2] {
            let words = words.bits();
            let (even, odd) = match are_signed {
                true => (_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(words)), _mm256_srai_epi16::<8>(words)),
                false => (_mm256_and_si256(words, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(words)),
            };
            [F32x8::from_bits(even), F32x8::from_bits(odd)]
        }
        fn add_saturation_error(self, sums: F32x8, unsigned: F32x8, signed: F32x8) -> F32x8 {
            let (input, weights) = (unsigned.bits(), signed.bits());
            let low = _mm256_and_si256(weights, _mm256_set1_epi16(0xff));
            let first = _mm256_maddubs_epi16(input, low);
            let second = _mm256_maddubs_epi16(input, _mm256_xor_si256(weights, low));
            // The exact sum wraps, but its distance from the clipped one fits.
            let error =
                _mm256_sub_epi16(_mm256_adds_epi16(first, second), _mm256_add_epi16(first, second));
            sums.dot_i16(F32x8::from_bits(error), F32x8::from_bits(_mm256_set1_epi16(1)))
        }
        fn madd_u8i8(self, sums: F32x8, unsigned: F32x8, signed: F32x8) -> F32x8 {
            let products = _mm256_maddubs_epi16(unsigned.bits(), signed.bits());
            F32x8::from_bits(_mm256_add_epi16(sums.bits(), products))
        }
        fn widen_bytes(self, bytes: [u8; MAX_LANES]) -> F32x8 {
            F32x8::from_bits(_mm256_cvtepu8_epi32(bytemuck::cast(bytes)))
        }
        fn low_bytes(self, words: F32x8) -> [u8; MAX_LANES] {
            let halves = _mm256_shuffle_epi8(words.bits(), _mm256_set1_epi32(0x0c08_0400));
            let upper = _mm256_extracti128_si256::<1>(halves);
            bytemuck::cast(_mm_unpacklo_epi32(_mm256_castsi256_si128(halves), upper))
        }
        fn to_halves(self, value: F32x8) -> [u16; MAX_LANES] {
            bytemuck::cast([_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value.0); 2])
        }
        fn splat_f64(self, value: f64) -> F32x8 { F32x8(_mm256_castpd_ps(_mm256_set1_pd(value))) }
        fn mul_add_f64(self, left: F32x8, right: F32x8, addend: F32x8) -> F32x8 {
            let (left, right) = (_mm256_castps_pd(left.0), _mm256_castps_pd(right.0));
            F32x8(_mm256_castpd_ps(_mm256_fmadd_pd(left, right, _mm256_castps_pd(addend.0))))
        }
        fn splat(self, value: f32) -> F32x8 { F32x8(_mm256_set1_ps(value)) }
        fn prefetch(self, address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> F32x8 {
        // SAFETY: the caller vouches for `source`.
        F32x8(unsafe { _mm256_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn load_halves(self, source: *const u16) -> F32x8 {
        // SAFETY: the caller vouches for `source`.
        F32x8(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(source.cast())) })
    }

    #[inline(always)]
    unsafe fn load_first(self, source: *const f32, count: usize) -> F32x8 {
        // SAFETY: the caller vouches for `count` elements, and masked lanes are not read.
        unsafe {
            if count == Self::LANES {
                return self.load(source);
            }
            F32x8(_mm256_maskload_ps(source, self.first_lanes(count)))
        }
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut f32, value: F32x8) {
        // SAFETY: the caller vouches for `destination`.
        unsafe { _mm256_storeu_ps(destination, value.0) }
    }

    #[inline(always)]
    unsafe fn store_first(self, destination: *mut f32, count: usize, value: F32x8) {
        // SAFETY: the caller vouches for `count` elements, which the pieces add up to.
        unsafe {
            if count == Self::LANES {
                return self.store(destination, value);
            }
            // A masked store takes about twenty times as long as a plain one on AMD processors.
            let mut rest = _mm256_castps256_ps128(value.0);
            if count & 4 != 0 {
                _mm_storeu_ps(destination, rest);
                rest = _mm256_extractf128_ps::<1>(value.0);
            }
            if count & 2 != 0 {
                _mm_storeu_si64(destination.add(count & 4).cast(), _mm_castps_si128(rest));
                rest = _mm_movehl_ps(rest, rest);
            }
            if count & 1 != 0 {
                _mm_store_ss(destination.add(count & 6), rest);
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose_square(
        self,
        source: *const f32,
        source_stride: isize,
        destination: *mut f32,
        destination_stride: isize,
    ) {
        // Loading rows `r` and `r + 4` into the halves of one register leaves a 4×4 transpose
        // within each half, which needs no shuffle across halves.
        for first in [0, 4] {
            // SAFETY: every access lies in the caller's squares.
            unsafe {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (row, halves) in (0..).zip(&mut rows) {
                    let upper = source.offset(row * source_stride + first);
                    *halves = _mm256_loadu2_m128(upper.offset(4 * source_stride), upper);
                }
                let low = [
                    _mm256_unpacklo_ps(rows[0], rows[1]),
                    _mm256_unpacklo_ps(rows[2], rows[3]),
                ];
                let high = [
                    _mm256_unpackhi_ps(rows[0], rows[1]),
                    _mm256_unpackhi_ps(rows[2], rows[3]),
                ];
                let columns = [
                    _mm256_shuffle_ps::<0x44>(low[0], low[1]),
                    _mm256_shuffle_ps::<0xEE>(low[0], low[1]),
                    _mm256_shuffle_ps::<0x44>(high[0], high[1]),
                    _mm256_shuffle_ps::<0xEE>(high[0], high[1]),
                ];
                for (row, column) in (first..).zip(columns) {
                    _mm256_storeu_ps(destination.offset(row * destination_stride), column);
                }
            }
        }
    }
}

operators!(F32x8: Add::add = _mm256_add_ps, Sub::sub = _mm256_sub_ps);
operators!(F32x8: Mul::mul = _mm256_mul_ps, Div::div = _mm256_div_ps);

impl F32x8 {
    #[inline(always)]
    fn from_bits(bits: __m256i) -> Self {
        Self(bytemuck::cast(bits))
    }

    #[inline(always)]
    fn bits(self) -> __m256i {
        bytemuck::cast(self.0)
    }
}

impl Vector for F32x8 {
    type Mask = __m256;

    intrinsics! {
        fn splat_like(self, value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(_mm256_fmadd_ps(self.0, factor.0, addend.0))
        }
        // These two instructions return their second operand when either is NaN.
        fn clamp_min(self, bound: Self) -> Self { Self(_mm256_max_ps(bound.0, self.0)) }
        fn clamp_max(self, bound: Self) -> Self { Self(_mm256_min_ps(bound.0, self.0)) }
        fn and(self, other: Self) -> Self { Self(_mm256_and_ps(self.0, other.0)) }
        fn xor(self, other: Self) -> Self { Self(_mm256_xor_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn round(self) -> Self {
            Self(_mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0))
        }
        fn floor(self) -> Self { Self(_mm256_floor_ps(self.0)) }
        fn shift_left(self, count: u32) -> Self {
            Self::from_bits(_mm256_sll_epi32(self.bits(), _mm_cvtsi32_si128(count as i32)))
        }
        fn shift_right(self, count: u32) -> Self {
            Self::from_bits(_mm256_sra_epi32(self.bits(), _mm_cvtsi32_si128(count as i32)))
        }
        fn integer_to_float(self) -> Self { Self(_mm256_cvtepi32_ps(self.bits())) }
        fn float_to_integer(self) -> Self { Self::from_bits(_mm256_cvttps_epi32(self.0)) }
        fn integer_sub(self, other: Self) -> Self {
            Self::from_bits(_mm256_sub_epi32(self.bits(), other.bits()))
        }
        fn dot_i16(self, left: Self, right: Self) -> Self {
            Self(dot_i16(self.0, left.0, right.0))
        }
        fn less(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0) }
        fn equal(self, other: Self) -> __m256 { _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0) }
        fn blend(self, mask: __m256, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, self.0, mask))
        }
        fn shuffle_xor(self, distance: usize) -> Self {
            let partners = _mm256_xor_si256(lane_numbers(), _mm256_set1_epi32(distance as i32));
            Self(_mm256_permutevar8x32_ps(self.0, partners))
        }
    }
}
