//! Transcendental functions on vectors.
//!
//! The polynomials are weighted minimax fits, lowest power first. Each function states the error
//! that the tests hold it to, and passes NaN through.

use std::f32::consts::{FRAC_1_PI, FRAC_PI_2, LOG2_E, SQRT_2};

use super::Vector;

#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.splat_like(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.splat_like(coefficients[power]));
    }
    sum
}

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// Adding this rounds a number under `2^22` to an integer, which it leaves in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// The integer nearest to `x`, and two to that power. -127 gives zero, and 128 infinity.
#[inline(always)]
pub(super) fn nearest_power<V: Vector>(x: V) -> (V, V) {
    let biased = x + x.splat_like(ROUNDER + 127.0);
    (
        biased - x.splat_like(ROUNDER + 127.0),
        biased.shift_left(FRACTION_BITS),
    )
}

/// `e^x`, within 2e-7 relative where the result is a normal number.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    const SERIES: [f32; 7] = [
        1.0,
        1.0,
        0.499_999_94,
        0.166_664_32,
        0.041_668,
        0.008_374_155_5,
        0.001_384_365_4,
    ];

    // Beyond these bounds the result is zero or infinite anyway.
    let x = x
        .clamp_min(x.splat_like(-105.0))
        .clamp_max(x.splat_like(89.0));
    let twos = nearest_power(x * x.splat_like(LOG2_E)).0;
    let rest = twos.mul_add(
        x.splat_like(-LN_2_LOW),
        twos.mul_add(x.splat_like(-LN_2_HIGH), x),
    );
    polynomial(rest, SERIES).scale(twos)
}

/// `2^x` for `x <= 128`, within 3e-7 relative. Results under `2^-126.5` are zero.
#[inline(always)]
pub fn exp2<V: Vector>(x: V) -> V {
    #[expect(clippy::approx_constant, reason = "fitted, and so only close to ln 2")]
    const SERIES: [f32; 6] = [
        1.0,
        0.693_147,
        0.240_222_42,
        0.055_507_336,
        0.009_671_513,
        0.001_326_472_7,
    ];

    let x = x.clamp_min(x.splat_like(-127.0));
    let (twos, power) = nearest_power(x);
    polynomial(x - twos, SERIES) * power
}

/// `1 / (1 + e^-x)`, within 3e-7 relative where the result is a normal number.
#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let one = x.splat_like(1.0);
    one / (one + exp(x.negate()))
}

/// `x / (1 + 2^y)`.
#[inline(always)]
pub fn gated<V: Vector>(x: V, y: V) -> V {
    x / (x.splat_like(1.0) + exp2(y.clamp_max(x.splat_like(128.0))))
}

/// `x sigmoid(x)`, within 3e-7 of `min(|x|, 1)` or of the result.
#[inline(always)]
pub fn silu<V: Vector>(x: V) -> V {
    gated(x, x * x.splat_like(-LOG2_E))
}

/// The natural logarithm, within 3e-7 relative.
#[inline(always)]
pub fn log<V: Vector>(x: V) -> V {
    const FRACTION: f32 = f32::from_bits((1 << FRACTION_BITS) - 1);
    // ln((1 + s) / (1 - s)) / s in powers of s².
    const SERIES: [f32; 5] = [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0];

    let (zero, one) = (x.splat_like(0.0), x.splat_like(1.0));
    let is_subnormal = x.less(x.splat_like(f32::MIN_POSITIVE));
    let normal = (x * x.splat_like(16_777_216.0)).blend(is_subnormal, x);
    let twos = normal.shift_right(FRACTION_BITS).integer_to_float()
        - x.splat_like(127.0 + 24.0)
            .blend(is_subnormal, x.splat_like(127.0));
    // The significand is brought between √½ and √2, so that nothing cancels near one.
    let significand = normal.and(x.splat_like(FRACTION)).xor(one);
    let is_high = x.splat_like(SQRT_2).less(significand);
    let significand = (significand * x.splat_like(0.5)).blend(is_high, significand);
    let twos = (twos + one).blend(is_high, twos);
    let ratio = (significand - one) / (significand + one);
    let rest = ratio.mul_add(
        polynomial(ratio * ratio, SERIES),
        twos * x.splat_like(LN_2_LOW),
    );
    let finite = twos
        .mul_add(x.splat_like(LN_2_HIGH), rest)
        .blend(x.less(x.splat_like(f32::INFINITY)), x);
    let not_positive = x
        .splat_like(f32::NEG_INFINITY)
        .blend(x.equal(zero), x.splat_like(f32::NAN));
    finite.blend(zero.less(x), not_positive)
}

/// The arctangent, within 3e-7 relative.
#[inline(always)]
pub fn atan<V: Vector>(x: V) -> V {
    // atan(t) / t in powers of t², up to one.
    const RATIO: [f32; 9] = [
        1.0,
        -0.333_331_53,
        0.199_937_73,
        -0.142_110_54,
        0.106_66,
        -0.075_522_04,
        0.043_211_732,
        -0.016_367_843,
        0.002_920_669_7,
    ];

    let (one, magnitude) = (x.splat_like(1.0), x.abs());
    let is_steep = one.less(magnitude);
    let slope = (one / magnitude).blend(is_steep, magnitude);
    let angle = slope * polynomial(slope * slope, RATIO);
    (x.splat_like(FRAC_PI_2) - angle)
        .blend(is_steep, angle)
        .copysign(x)
}

/// The greatest magnitude that [`sine`] takes.
pub const MAX_ANGLE: f32 = 6000.0;

/// The sine, or else the cosine, within 2e-7.
#[inline(always)]
pub fn sine<V: Vector, const COSINE: bool>(x: V) -> V {
    // π in three parts, the first two so short that their products with the turns are exact.
    const PI: [f32; 3] = [3217.0 / 1024.0, -2391.0 / 268_435_456.0, -1.741_103_3e-9];
    const SERIES: [f32; 6] = [
        -1.0 / 6.0,
        1.0 / 120.0,
        -1.0 / 5040.0,
        1.0 / 362_880.0,
        -1.0 / 39_916_800.0,
        1.0 / 6_227_020_800.0,
    ];

    // cos x = sin(x + π/2). Each half turn that is taken off the angle flips the sign.
    let shift = x.splat_like(if COSINE { 0.5 } else { 0.0 });
    let half_turns =
        x.mul_add(x.splat_like(FRAC_1_PI), shift) + x.splat_like(ROUNDER) - x.splat_like(ROUNDER);
    let sign = half_turns
        .mul_add(x.splat_like(256.0), x.splat_like(ROUNDER))
        .shift_left(FRACTION_BITS);
    let mut rest = x;
    for part in PI {
        rest = (shift - half_turns).mul_add(x.splat_like(part), rest);
    }
    let square = rest * rest;
    (rest * square)
        .mul_add(polynomial(square, SERIES), rest)
        .xor(sign)
}

/// The hyperbolic tangent, within 3e-7 relative.
#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    // Under this magnitude the quotient would lose its leading digits to cancellation.
    const SMALL: f32 = 0.625;
    const SERIES: [f32; 6] = [
        1.0,
        -0.333_332_84,
        0.133_314_91,
        -0.053_743_497,
        0.020_650_586,
        -0.005_717_043,
    ];

    let one = x.splat_like(1.0);
    let decay = exp2(x.abs() * x.splat_like(-2.0 * LOG2_E));
    let large = ((one - decay) / (one + decay)).copysign(x);
    (x * polynomial(x * x, SERIES)).blend(x.abs().less(x.splat_like(SMALL)), large)
}

/// The error function, within 3e-7 relative.
#[inline(always)]
pub fn erf<V: Vector>(x: V) -> V {
    // erf(x) / x in powers of x², up to 1.
    const SERIES: [f32; 7] = [
        std::f32::consts::FRAC_2_SQRT_PI,
        -0.376_126_26,
        0.112_836,
        -0.026_854_444,
        0.005_189_535_7,
        -0.000_802_084_3,
        7.889_123e-5,
    ];
    // log2(1 - erf(x)) from 1 to 4, where erf rounds to one.
    const TAIL: [f32; 7] = [
        -0.001_058_363_5,
        -1.623_694_7,
        -0.924_646_2,
        -0.145_196_97,
        0.029_764_226,
        -0.003_807_318_6,
        0.000_222_513_3,
    ];

    let one = x.splat_like(1.0);
    let magnitude = x.abs().clamp_max(x.splat_like(4.0));
    let large = (one - exp2(polynomial(magnitude, TAIL))).copysign(x);
    (x * polynomial(x * x, SERIES)).blend(magnitude.less(one), large)
}

/// GELU approximated with tanh, as `x sigmoid(2 √(2/π) (x + 0.044715 x³))`. The error is within
/// 3e-7 of `min(|x|, 1)` or of the result.
#[inline(always)]
pub fn gelu_tanh<V: Vector>(x: V) -> V {
    const SCALE: f32 = -std::f32::consts::FRAC_2_SQRT_PI * SQRT_2 * LOG2_E;

    gated(x, x * polynomial(x * x, [SCALE, SCALE * 0.044_715]))
}

/// `x Φ(x)`, the exact form of GELU, within 3e-7 of `min(|x|, 1)` or of the result.
#[inline(always)]
pub fn gelu<V: Vector>(x: V) -> V {
    // log2 Φ(-x), fitted from 0 to 6 and falling ever faster beyond.
    const TAIL: [f32; 9] = [
        -0.999_999_94,
        -1.151_109_7,
        -0.459_167_96,
        -0.052_630_63,
        0.007_274_831,
        -0.000_310_265_78,
        -0.000_110_349_84,
        2.268_954e-5,
        -1.390_138e-6,
    ];

    // Φ(-|x|) needs one polynomial where erf needs two. It is zero long before the bound.
    let tail = exp2(polynomial(x.abs().clamp_max(x.splat_like(16.0)), TAIL));
    x * tail.blend(x.less(x.splat_like(0.0)), x.splat_like(1.0) - tail)
}
