//! Transcendental functions on vectors.
//!
//! The polynomials are weighted minimax fits, lowest power first. Each function states the error
//! that the tests hold it to, and passes NaN through.

use std::f32::consts::LOG2_E;

use super::Vector;

#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = x.filled(coefficients[N - 1]);
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, x.filled(coefficients[power]));
    }
    sum
}

/// `e^x`, within 2e-7 relative where the result is a normal number.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    // ln 2 in two parts. The first has so few bits that its product with `twos` is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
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
    let x = x.at_least(x.filled(-105.0)).at_most(x.filled(89.0));
    let twos = (x * x.filled(LOG2_E)).round();
    let rest = twos.mul_add(x.filled(-LN_2_LOW), twos.mul_add(x.filled(-LN_2_HIGH), x));
    // Scaling in two halves reaches infinity and the subnormal numbers, which one power cannot.
    let half = (twos * x.filled(0.5)).floor();
    polynomial(rest, SERIES) * half.power_of_two() * (twos - half).power_of_two()
}

/// `2^x` for `x <= 0`, within 3e-7 relative. Results under `2^-126.5` are zero.
#[inline(always)]
pub fn exp2_of_negative<V: Vector>(x: V) -> V {
    #[expect(clippy::approx_constant, reason = "fitted, and so only close to ln 2")]
    const SERIES: [f32; 6] = [
        1.0,
        0.693_147,
        0.240_222_42,
        0.055_507_336,
        0.009_671_513,
        0.001_326_472_7,
    ];

    let x = x.at_least(x.filled(-127.0));
    let twos = x.round();
    polynomial(x - twos, SERIES) * twos.power_of_two()
}

/// `1 / (1 + e^-x)`, within 3e-7 relative where the result is a normal number.
#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let one = x.filled(1.0);
    one / (one + exp(x.negate()))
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

    let one = x.filled(1.0);
    let decay = exp2_of_negative(x.abs() * x.filled(-2.0 * LOG2_E));
    let large = ((one - decay) / (one + decay)).copysign(x);
    (x * polynomial(x * x, SERIES)).where_or(x.abs().less(x.filled(SMALL)), large)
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

    let one = x.filled(1.0);
    let magnitude = x.abs().at_most(x.filled(4.0));
    let large = (one - exp2_of_negative(polynomial(magnitude, TAIL))).copysign(x);
    (x * polynomial(x * x, SERIES)).where_or(magnitude.less(one), large)
}

/// GELU approximated with tanh, as `x sigmoid(2 √(2/π) (x + 0.044715 x³))`. The error is within
/// 3e-7 of `min(|x|, 1)` or of the result.
#[inline(always)]
pub fn gelu_tanh<V: Vector>(x: V) -> V {
    const SCALE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;

    x / (x.filled(1.0) + exp(x * polynomial(x * x, [-SCALE, -SCALE * 0.044_715])))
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
    let tail = exp2_of_negative(polynomial(x.abs().at_most(x.filled(16.0)), TAIL));
    x * tail.where_or(x.less(x.filled(0.0)), x.filled(1.0) - tail)
}
