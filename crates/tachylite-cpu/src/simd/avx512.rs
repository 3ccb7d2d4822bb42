//! AVX-512: thirty-two registers of sixteen lanes, and masks for ragged edges.

use std::arch::asm;
use std::arch::x86_64::*;

use super::autovectorizer::Autovectorizer;
use super::avx2::Avx2;
use super::{MAX_LANES, Simd, Vector};

/// Proof that the processor has AVX-512F, BW, DQ and VL, and with it AVX2.
#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

/// Sixteen `f32`.
#[derive(Clone, Copy)]
pub struct F32x16(__m512);

impl Avx512 {
    /// The token, if this processor has the instructions.
    pub fn detect() -> Option<Self> {
        Avx2::detect()
            .filter(|_| is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw"))
            .filter(|_| {
                is_x86_feature_detected!("avx512dq") && is_x86_feature_detected!("avx512vl")
            })
            .map(Self)
    }
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1_u32 << count) - 1) as __mmask16
}

/// In assembly, for the same reason as with AVX2.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn dot_i16(mut sums: __m512, left: __m512, right: __m512) -> __m512 {
    // SAFETY: the instructions are enabled, and touch only these registers.
    unsafe {
        asm!(
            "vpmaddwd {products}, {left}, {right}",
            "vpaddd {sums}, {sums}, {products}",
            sums = inout(zmm_reg) sums,
            left = in(zmm_reg) left,
            right = in(zmm_reg) right,
            products = out(zmm_reg) _,
            options(nostack, preserves_flags),
        );
    }
    sums
}

/// In assembly too. Here a tile has a register to spare for the ones.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn saturating_dot_u8i8(mut sums: __m512, unsigned: __m512, signed: __m512) -> __m512 {
    // SAFETY: the instructions are enabled, and touch only these registers.
    unsafe {
        asm!(
            "vpmaddubsw {products}, {unsigned}, {signed}",
            "vpmaddwd {products}, {products}, {ones}",
            "vpaddd {sums}, {sums}, {products}",
            sums = inout(zmm_reg) sums,
            unsigned = in(zmm_reg) unsigned,
            signed = in(zmm_reg) signed,
            ones = in(zmm_reg) _mm512_set1_epi16(1),
            products = out(zmm_reg) _,
            options(nostack, preserves_flags),
        );
    }
    sums
}

impl Simd for Avx512 {
    type Vector = F32x16;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const HAS_SATURATING_DOT: bool = true;
    const HAS_MADD_U8I8: bool = true;
    const MAY_HAVE_DOT_U8I8: bool = true;
    const MAY_HAVE_DOT_BF16: bool = true;

    #[inline(always)]
    fn vectorize<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the features are present.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn autovectorizer(self) -> Autovectorizer {
        Autovectorizer::Avx512(self)
    }

    #[inline(always)]
    fn has_dot_u8i8(self) -> bool {
        is_x86_feature_detected!("avx512vnni")
    }

    #[inline(always)]
    unsafe fn vectorize_dot_u8i8(self, body: impl FnOnce()) {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn enabled(body: impl FnOnce()) {
            body()
        }
        // SAFETY: the token proves the first two features, and the caller vouches for VNNI.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    unsafe fn dot_u8i8(self, sums: F32x16, unsigned: F32x16, signed: F32x16) -> F32x16 {
        // SAFETY: the caller vouches for VNNI.
        F32x16::from_bits(unsafe {
            _mm512_dpbusd_epi32(sums.bits(), unsigned.bits(), signed.bits())
        })
    }

    /// AMD's cores issue `vdpbf16ps` as often as a multiply-add. On Intel's, a GEMM with it takes
    /// about twice as long as one in `f32`.
    fn has_dot_bf16(self) -> bool {
        let vendor = __cpuid(0);
        let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
        is_x86_feature_detected!("avx512bf16") && name.as_flattened() == b"AuthenticAMD"
    }

    #[inline(always)]
    unsafe fn vectorize_dot_bf16(self, body: impl FnOnce()) {
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
        fn enabled(body: impl FnOnce()) {
            body()
        }
        // SAFETY: the token proves the first two features, and the caller vouches for BF16.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, sums: F32x16, left: F32x16, right: F32x16) -> F32x16 {
        use std::mem::transmute;
        // SAFETY: the caller vouches for BF16, and both types are 64 bytes of any value.
        F32x16(unsafe {
            let [left, right] = transmute::<[__m512; 2], [__m512bh; 2]>([left.0, right.0]);
            _mm512_dpbf16_ps(sums.0, left, right)
        })
    }

    intrinsics! {
        fn saturating_dot_u8i8(self, sums: F32x16, unsigned: F32x16, signed: F32x16) -> F32x16 {
            F32x16(saturating_dot_u8i8(sums.0, unsigned.0, signed.0))
        }
        fn split_bytes(self, words: F32x16, are_signed: bool) -> [F32x16; 2] {
            let words = words.bits();
            let (even, odd) = match are_signed {
                true => (_mm512_srai_epi16::<8>(_mm512_slli_epi16::<8>(words)), _mm512_srai_epi16::<8>(words)),
                false => (_mm512_and_si512(words, _mm512_set1_epi16(0xff)), _mm512_srli_epi16::<8>(words)),
            };
            [F32x16::from_bits(even), F32x16::from_bits(odd)]
        }
        fn add_saturation_error(self, sums: F32x16, unsigned: F32x16, signed: F32x16) -> F32x16 {
            let (input, weights) = (unsigned.bits(), signed.bits());
            let low = _mm512_and_si512(weights, _mm512_set1_epi16(0xff));
            let first = _mm512_maddubs_epi16(input, low);
            let second = _mm512_maddubs_epi16(input, _mm512_xor_si512(weights, low));
            let error =
                _mm512_sub_epi16(_mm512_adds_epi16(first, second), _mm512_add_epi16(first, second));
            sums.dot_i16(F32x16::from_bits(error), F32x16::from_bits(_mm512_set1_epi16(1)))
        }
        fn madd_u8i8(self, sums: F32x16, unsigned: F32x16, signed: F32x16) -> F32x16 {
            let products = _mm512_maddubs_epi16(unsigned.bits(), signed.bits());
            F32x16::from_bits(_mm512_add_epi16(sums.bits(), products))
        }
        fn widen_bytes(self, bytes: [u8; MAX_LANES]) -> F32x16 {
            F32x16::from_bits(_mm512_cvtepu8_epi32(bytemuck::cast(bytes)))
        }
        fn low_bytes(self, words: F32x16) -> [u8; MAX_LANES] {
            bytemuck::cast(_mm512_cvtepi32_epi8(words.bits()))
        }
        fn to_halves(self, value: F32x16) -> [u16; MAX_LANES] {
            bytemuck::cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value.0))
        }
        fn look_up(self, table: &[u8; 256], words: F32x16) -> F32x16 {
            // Without VBMI only words can be permuted, so the entry is then cut out of its word.
            let quarter = table.as_ptr().cast::<__m512i>();
            let (bytes, word) = (words.bits(), _mm512_srli_epi32::<2>(words.bits()));
            let entries = _mm512_mask_blend_epi32(
                _mm512_test_epi32_mask(bytes, _mm512_set1_epi32(0x80)),
                _mm512_permutex2var_epi32(quarter.read_unaligned(), word, quarter.add(1).read_unaligned()),
                _mm512_permutex2var_epi32(quarter.add(2).read_unaligned(), word, quarter.add(3).read_unaligned()),
            );
            let entry = _mm512_rorv_epi32(entries, _mm512_slli_epi32::<3>(bytes));
            F32x16::from_bits(_mm512_and_si512(entry, _mm512_set1_epi32(0xff)))
        }
        fn splat_f64(self, value: f64) -> F32x16 { F32x16(_mm512_castpd_ps(_mm512_set1_pd(value))) }
        fn mul_add_f64(self, left: F32x16, right: F32x16, addend: F32x16) -> F32x16 {
            let (left, right) = (_mm512_castps_pd(left.0), _mm512_castps_pd(right.0));
            F32x16(_mm512_castpd_ps(_mm512_fmadd_pd(left, right, _mm512_castps_pd(addend.0))))
        }
        fn splat(self, value: f32) -> F32x16 { F32x16(_mm512_set1_ps(value)) }
    }

    #[inline(always)]
    unsafe fn load_bytes(self, source: *const u8, count: usize) -> F32x16 {
        // SAFETY: the caller vouches for `count` bytes, and the mask keeps the load to those.
        F32x16::from_bits(unsafe {
            _mm512_cvtepu8_epi32(match count {
                Self::LANES => _mm_loadu_si128(source.cast()),
                _ => _mm512_castsi512_si128(_mm512_maskz_loadu_epi8(
                    first_lanes(count).into(),
                    source.cast(),
                )),
            })
        })
    }

    #[inline(always)]
    unsafe fn store_bytes(self, destination: *mut u8, count: usize, words: F32x16) {
        // SAFETY: the caller vouches for `count` bytes, and the mask keeps the store to those.
        unsafe {
            match count {
                Self::LANES => destination.cast::<[u8; 16]>().write(self.low_bytes(words)),
                _ => _mm512_mask_cvtepi32_storeu_epi8(
                    destination.cast(),
                    first_lanes(count),
                    words.bits(),
                ),
            }
        }
    }

    #[inline(always)]
    unsafe fn load(self, source: *const f32) -> F32x16 {
        // SAFETY: the caller vouches for `source`.
        F32x16(unsafe { _mm512_loadu_ps(source) })
    }

    #[inline(always)]
    unsafe fn load_halves(self, source: *const u16) -> F32x16 {
        // SAFETY: the caller vouches for `source`.
        F32x16(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(source.cast())) })
    }

    #[inline(always)]
    unsafe fn load_bf16(self, source: *const u16, count: usize) -> F32x16 {
        // SAFETY: the caller vouches for `count` elements, and masked lanes are not read.
        let words = unsafe {
            _mm512_cvtepu16_epi32(match count {
                16 => _mm256_loadu_si256(source.cast()),
                _ => _mm512_castsi512_si256(_mm512_maskz_loadu_epi16(
                    first_lanes(count).into(),
                    source.cast(),
                )),
            })
        };
        F32x16::from_bits(words).shift_left(16)
    }

    #[inline(always)]
    unsafe fn store_bf16(self, destination: *mut u16, count: usize, value: F32x16) {
        let words = value.round_to_bf16().shift_right(16).bits();
        // SAFETY: the caller vouches for `count` elements, and masked lanes are not written.
        unsafe {
            match count {
                16 => _mm256_storeu_si256(destination.cast(), _mm512_cvtepi32_epi16(words)),
                _ => {
                    _mm512_mask_cvtepi32_storeu_epi16(destination.cast(), first_lanes(count), words)
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn load_first(self, source: *const f32, count: usize) -> F32x16 {
        // SAFETY: the caller vouches for `count` elements, and masked lanes are not read.
        F32x16(unsafe { _mm512_maskz_loadu_ps(first_lanes(count), source) })
    }

    #[inline(always)]
    unsafe fn store(self, destination: *mut f32, value: F32x16) {
        // SAFETY: the caller vouches for `destination`.
        unsafe { _mm512_storeu_ps(destination, value.0) }
    }

    #[inline(always)]
    unsafe fn store_first(self, destination: *mut f32, count: usize, value: F32x16) {
        // SAFETY: the caller vouches for `count` elements, and masked lanes are not written.
        unsafe { _mm512_mask_storeu_ps(destination, first_lanes(count), value.0) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    unsafe fn transpose_square(
        self,
        source: *const f32,
        source_stride: isize,
        destination: *mut f32,
        destination_stride: isize,
    ) {
        // SAFETY: the contract is the same.
        unsafe {
            self.0
                .transpose_square(source, source_stride, destination, destination_stride)
        }
    }
}

operators!(F32x16: Add::add = _mm512_add_ps, Sub::sub = _mm512_sub_ps);
operators!(F32x16: Mul::mul = _mm512_mul_ps, Div::div = _mm512_div_ps);

impl F32x16 {
    #[inline(always)]
    fn from_bits(bits: __m512i) -> Self {
        // SAFETY: both types are 64 bytes, of any value.
        Self(unsafe { std::mem::transmute::<__m512i, __m512>(bits) })
    }

    intrinsics! {
        fn bits(self) -> __m512i { _mm512_castps_si512(self.0) }
    }
}

impl Vector for F32x16 {
    type Mask = __mmask16;

    intrinsics! {
        fn splat_like(self, value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(_mm512_fmadd_ps(self.0, factor.0, addend.0))
        }
        // These two instructions return their second operand when either is NaN.
        fn clamp_min(self, bound: Self) -> Self { Self(_mm512_max_ps(bound.0, self.0)) }
        fn clamp_max(self, bound: Self) -> Self { Self(_mm512_min_ps(bound.0, self.0)) }
        fn and(self, other: Self) -> Self {
            Self::from_bits(_mm512_and_si512(self.bits(), other.bits()))
        }
        fn xor(self, other: Self) -> Self {
            Self::from_bits(_mm512_xor_si512(self.bits(), other.bits()))
        }
        fn scale(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn round(self) -> Self {
            Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0))
        }
        fn floor(self) -> Self {
            Self(_mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(self.0))
        }
        fn shift_left(self, count: u32) -> Self {
            Self::from_bits(_mm512_sll_epi32(self.bits(), _mm_cvtsi32_si128(count as i32)))
        }
        fn shift_right(self, count: u32) -> Self {
            Self::from_bits(_mm512_sra_epi32(self.bits(), _mm_cvtsi32_si128(count as i32)))
        }
        fn integer_to_float(self) -> Self { Self(_mm512_cvtepi32_ps(self.bits())) }
        fn float_to_integer(self) -> Self { Self::from_bits(_mm512_cvttps_epi32(self.0)) }
        fn integer_sub(self, other: Self) -> Self {
            Self::from_bits(_mm512_sub_epi32(self.bits(), other.bits()))
        }
        fn dot_i16(self, left: Self, right: Self) -> Self {
            Self(dot_i16(self.0, left.0, right.0))
        }
        fn less(self, other: Self) -> __mmask16 {
            _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0)
        }
        fn equal(self, other: Self) -> __mmask16 {
            _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0)
        }
        fn blend(self, mask: __mmask16, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(mask, otherwise.0, self.0))
        }
        fn shuffle_xor(self, distance: usize) -> Self {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let partners = _mm512_xor_si512(lanes, _mm512_set1_epi32(distance as i32));
            Self(_mm512_permutexvar_ps(partners, self.0))
        }
    }
}
