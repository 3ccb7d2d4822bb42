//! Transcendental functions in `f64`, without branches or tables so that their loops vectorise.
//!
//! The polynomials are Taylor series, lowest power first. Each function passes NaN through.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// Adding this rounds a number under `2^51` to an integer, which it leaves in the lowest bits.
const ROUNDER: f64 = (3_u64 << 51) as f64;

/// The even and the odd powers are separate chains, each half as long.
#[inline(always)]
fn polynomial<const N: usize>(x: f64, pairs: [[f64; 2]; N]) -> f64 {
    let [mut even, mut odd] = pairs[N - 1];
    for power in (0..N - 1).rev() {
        even = even * (x * x) + pairs[power][0];
        odd = odd * (x * x) + pairs[power][1];
    }
    even + odd * x
}

/// Two to the power of an integer from -1022 to 1023.
#[inline(always)]
fn power_of_two(exponent: f64) -> f64 {
    f64::from_bits((exponent + (ROUNDER + 1023.0)).to_bits() << FRACTION_BITS)
}

/// The integer `n` and the small `y` for which `e^x = 2^n (1 + y)`.
#[inline(always)]
fn split_exp(x: f64) -> (f64, f64) {
    // ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
    const LN_2_HIGH: f64 = 2_977_044_471.0 / (1_u64 << 32) as f64;
    const LN_2_LOW: f64 = 1.908_214_929_270_587_7e-10;
    // (e^r - 1 - r) / r².
    const SERIES: [[f64; 2]; 6] = [
        [1.0 / 2.0, 1.0 / 6.0],
        [1.0 / 24.0, 1.0 / 120.0],
        [1.0 / 720.0, 1.0 / 5040.0],
        [1.0 / 40_320.0, 1.0 / 362_880.0],
        [1.0 / 3_628_800.0, 1.0 / 39_916_800.0],
        [1.0 / 479_001_600.0, 1.0 / 6_227_020_800.0],
    ];

    let twos = (x * LOG2_E + ROUNDER) - ROUNDER;
    let (high, low) = (x - twos * LN_2_HIGH, twos * LN_2_LOW);
    let rest = high - low;
    (twos, high + (rest * rest * polynomial(rest, SERIES) - low))
}

/// `e^x`, within 3e-16 relative where the result is a normal number.
#[inline(always)]
pub fn exp(x: f64) -> f64 {
    // Beyond these bounds the result is zero or infinite anyway.
    let (twos, fraction) = split_exp(x.clamp(-746.0, 710.0));
    // Scaling in two halves reaches infinity and the subnormal numbers, which one power cannot.
    let half = (twos * 0.5 + ROUNDER) - ROUNDER;
    (1.0 + fraction) * power_of_two(half) * power_of_two(twos - half)
}

/// `1 / (1 + e^-x)`, within 6e-16 relative where the result is a normal number.
#[inline(always)]
pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + exp(-x))
}

/// The hyperbolic tangent, within 6e-16 relative.
#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    // From 20 on it rounds to one.
    let (twos, fraction) = split_exp(2.0 * x.abs().clamp(0.0, 20.0));
    let exp_less_one = fraction * power_of_two(twos) + (power_of_two(twos) - 1.0);
    (exp_less_one / (exp_less_one + 2.0)).copysign(x)
}

/// The natural logarithm of an `f32` that is not negative, within 1e-13 relative.
#[inline(always)]
fn log(x: f32) -> f64 {
    // ln((1 + s) / (1 - s)) / 2s in powers of s².
    const SERIES: [[f64; 2]; 4] = [
        [1.0, 1.0 / 3.0],
        [1.0 / 5.0, 1.0 / 7.0],
        [1.0 / 9.0, 1.0 / 11.0],
        [1.0 / 13.0, 1.0 / 15.0],
    ];
    const ONE: u64 = 1_f64.to_bits();

    // The significand is brought between √½ and √2, so that nothing cancels near one.
    let bits = f64::from(x).to_bits();
    let biased = bits.wrapping_add(ONE - FRAC_1_SQRT_2.to_bits()) >> FRACTION_BITS;
    let significand = f64::from_bits(bits.wrapping_sub(biased << FRACTION_BITS).wrapping_add(ONE));
    let twos = f64::from_bits(ROUNDER.to_bits() | biased) - (ROUNDER + 1023.0);
    let ratio = (significand - 1.0) / (significand + 1.0);
    let finite = twos * LN_2 + 2.0 * ratio * polynomial(ratio * ratio, SERIES);
    let positive = if x < f32::INFINITY { finite } else { x.into() };
    if x == 0.0 {
        f64::NEG_INFINITY
    } else {
        positive
    }
}

/// C's `powf`. The logarithm has digits to spare, so only the final rounding shows.
#[inline(always)]
pub fn pow(base: f32, exponent: f32) -> f32 {
    const NO_FRACTION: f32 = (1 << (f32::MANTISSA_DIGITS - 1)) as f32;

    let is_integer = |x: f32| (x >= NO_FRACTION) | ((x + NO_FRACTION) - NO_FRACTION == x);
    let is_whole = is_integer(exponent.abs());
    let is_odd = is_whole & !is_integer(exponent.abs() * 0.5);
    let power = exp(f64::from(exponent) * log(base.abs())) as f32;
    let is_one = (base.abs() == 1.0) | (exponent == 0.0);
    let magnitude = if is_one { 1.0 } else { power };
    let signed = magnitude.copysign(if is_odd { base } else { 1.0 });
    let is_complex = (base < 0.0) & (base > f32::NEG_INFINITY) & !is_whole;
    if is_complex { f32::NAN } else { signed }
}
