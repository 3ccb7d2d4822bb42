// Scalar functions that GLSL lacks, or defines too loosely to match the reference evaluator.
// Emitted code calls them by name.

#include "rounding.glsl"

// 1 - erf(|x|), to within 2e-7: formula 7.1.26 of Abramowitz and Stegun.
float erf_tail(const float x) {
    const float t = 1.0 / (1.0 + 0.3275911 * abs(x));
    float tail = 1.061405429;
    tail = tail * t - 1.453152027;
    tail = tail * t + 1.421413741;
    tail = tail * t - 0.284496736;
    tail = tail * t + 0.254829592;
    return tail * t * exp2(x * x * -1.4426950409);
}

// Near zero the tail's error would be a large part of the result, so the Taylor series takes over.
float math_erf(const float x) {
    const float square = x * x;
    float series = -1.0 / 42.0;
    series = series * square + 1.0 / 10.0;
    series = series * square - 1.0 / 3.0;
    series = (series * square + 1.0) * x * 1.1283791671;

    const float magnitude = 1.0 - erf_tail(x);
    return square < 0.0625 ? series : (x < 0.0 ? -magnitude : magnitude);
}

float math_gelu(const float x) {
    const float below = 0.5 * erf_tail(x * 0.7071067812);
    return x * (x < 0.0 ? below : 1.0 - below);
}

// Within a sixth of the rounding error of f16, at half the cost. The polynomial is a minimax fit to
// the binary logarithm of the normal distribution's tail.
float math_gelu_f16(const float x) {
    const float magnitude = min(abs(x), 6.0);
    float exponent = -3.2023337e-4;
    exponent = exponent * magnitude + 5.8246242e-3;
    exponent = exponent * magnitude - 4.8228586e-2;
    exponent = exponent * magnitude - 0.46413177;
    exponent = exponent * magnitude - 1.1491718;
    exponent = exponent * magnitude - 1.0001207;
    return x * float(x >= 0.0) - magnitude * exp2(exponent);
}

float math_sigmoid(const float x) {
    return 1.0 / (1.0 + exp(-x));
}

// (1 + tanh(y)) / 2 is the sigmoid of 2y.
float math_gelu_tanh(const float x) {
    return x * math_sigmoid(1.5957691216 * (x + 0.044715 * x * x * x));
}

// The built-in may be 4096 units out. The argument is brought below tan(pi / 8), where eight terms
// of the Taylor series are enough.
float math_atan(const float x) {
    const float magnitude = abs(x);
    const bool steep = magnitude > 2.4142135624;
    const bool shallow = magnitude < 0.4142135624;
    const float reduced = shallow
        ? magnitude
        : (steep ? -1.0 / magnitude : (magnitude - 1.0) / (magnitude + 1.0));
    float series = 0.0;
    [[unroll]] for (int power = 15; power > 0; power -= 2) {
        series = 1.0 / float(power) - series * reduced * reduced;
    }
    const float angle = series * reduced + (shallow ? 0.0 : (steep ? 1.5707963268 : 0.7853981634));
    return with_sign_of(floatBitsToUint(angle), x);
}

// The built-in divides two exponentials on some drivers, which is NaN for a large argument.
float math_tanh(const float x) {
    const float square = x * x;
    float series = -17.0 / 315.0;
    series = series * square + 2.0 / 15.0;
    series = series * square - 1.0 / 3.0;
    series = (series * square + 1.0) * x;

    const float decay = exp(-2.0 * abs(x));
    const float magnitude = (1.0 - decay) / (1.0 + decay);
    return square < 0.03 ? series : (x < 0.0 ? -magnitude : magnitude);
}

// The built-in is undefined at zero and below, and has only an absolute error bound near one.
float math_log(const float x) {
    const float ratio = (x - 1.0) / (x + 1.0);
    const float square = ratio * ratio;
    const float series = 2.0 * ratio * (1.0 + square * (1.0 / 3.0 + square * (0.2 + square / 7.0)));
    const float positive = abs(x - 1.0) < 0.25 ? series : log(x);
    const float finite = x > 0.0 ? positive : (x == 0.0 ? -INFINITY : NOT_A_NUMBER);
    return x == INFINITY ? x : finite;
}

// As C's `powf`. The built-in is undefined for a base of zero or less.
float math_pow(const float base, const float exponent) {
    const bool whole = floor(exponent) == exponent;
    const bool odd = whole && fract(exponent * 0.5) == 0.5;
    const float magnitude = abs(base);
    float abs_result =
        magnitude == 1.0 && !isnan(exponent) ? 1.0 : exp(exponent * math_log(magnitude));
    // Small whole powers are multiplied out, so that 3 squared is exactly 9.
    if (whole && abs(exponent) < 32.0) {
        float power = magnitude;
        abs_result = 1.0;
        [[unroll]] for (uint bit = 1; bit < 32; bit *= 2) {
            abs_result *= (uint(abs(exponent)) & bit) == 0 ? 1.0 : power;
            power *= power;
        }
        abs_result = exponent < 0.0 ? 1.0 / abs_result : abs_result;
    }
    const float result = odd && floatBitsToInt(base) < 0 ? -abs_result : abs_result;
    const bool undefined = base < 0.0 && !whole && !isinf(base);
    return exponent == 0.0 || base == 1.0 ? 1.0 : (undefined ? NOT_A_NUMBER : result);
}

// The part of a turn that is left of an angle of 2^16 or more, in units of 2^-32. Of the bits of
// 2 / pi, the earlier ones only add whole turns and the later ones too little (Payne and Hanek).
uint fraction_of_turn(const float x) {
    const uint TWO_OVER_PI[7] =
        {0, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041};
    const Unpacked parts = unpack_float(abs_bits(x));
    const int first = max(parts.exponent - 120, 0);
    const int word = first / 32;
    const uvec2 upper = uvec2(TWO_OVER_PI[word], TWO_OVER_PI[word + 1]);
    const uvec2 lower = uvec2(upper.y, TWO_OVER_PI[word + 2]);
    const uvec2 window = upper << first % 32 | lower >> 1 >> 31 - first % 32;
    uint carried, dropped;
    umulExtended(parts.significand, window.y, carried, dropped);
    const uint fraction = parts.significand * window.x + carried;
    return x < 0.0 ? -fraction : fraction;
}

// The sine of `x` plus some quarter turns. The built-in is accurate only within one turn of zero,
// and then only to 2^-11. Pi / 2 is subtracted in pieces of few bits, so that each product is
// exact for up to 2^16 quarter turns even where multiply-add is not fused.
float shifted_sine(const float x, const int quarter_turns) {
    const float turns = roundEven(x * 0.6366197724);
    precise float angle = fma(turns, -1.5703125, x);
    angle = fma(turns, -4.825592041015625e-4, angle);
    angle = fma(turns, -1.2665987014770508e-6, angle);
    angle = fma(turns, -9.920936294705029e-10, angle);
    int quadrant = int(turns) + quarter_turns;
    [[dont_flatten]] if (abs(x) >= 65536.0 && !isinf(x)) {
        const uint fraction = fraction_of_turn(x);
        angle = float(int(fraction << 2)) * (1.5707963268 / 4294967296.0);
        quadrant = int((fraction + (1u << 29)) >> 30) + quarter_turns;
    }

    const float square = angle * angle;
    float sine = 1.0 / 362880.0;
    sine = sine * square - 1.0 / 5040.0;
    sine = sine * square + 1.0 / 120.0;
    sine = sine * square - 1.0 / 6.0;
    sine = (sine * square + 1.0) * angle;
    float cosine = 1.0 / 40320.0;
    cosine = cosine * square - 1.0 / 720.0;
    cosine = cosine * square + 1.0 / 24.0;
    cosine = cosine * square - 0.5;
    cosine = cosine * square + 1.0;

    const float value = (quadrant & 1) == 0 ? sine : cosine;
    return (quadrant & 2) == 0 ? value : -value;
}

// The smallest arguments are their own sines, and keep their sign if they are 0.
float math_sin(const float x) { return abs(x) < 1e-4 ? x : shifted_sine(x, 0); }

float math_cos(const float x) { return shifted_sine(x, 1); }

// The quotient of unsigned 64-bit integers, each as its low and high word. The divisor is not 0.
// NVIDIA's driver has miscompiled the built-in, so this is long division.
uvec2 math_divide_wide(const uvec2 dividend, const uvec2 divisor) {
    if (dividend.y == 0) {
        return uvec2(divisor.y == 0 ? dividend.x / divisor.x : 0, 0);
    }
    uvec2 quotient = uvec2(0, divisor.y == 0 ? dividend.y / divisor.x : 0);
    uvec2 rest = uvec2(dividend.y - quotient.y * divisor.x, 0);
    for (int bit = 31; bit >= 0; bit--) {
        rest = uvec2(rest.x << 1 | dividend.x >> bit & 1, rest.y << 1 | rest.x >> 31);
        if (rest.y > divisor.y || (rest.y == divisor.y && rest.x >= divisor.x)) {
            rest -= uvec2(divisor.x, divisor.y + uint(rest.x < divisor.x));
            quotient.x |= 1u << bit;
        }
    }
    return quotient;
}

void retain_math_library() {
    math_divide_wide(uvec2(0), uvec2(1));
    math_gelu_f16(0.0);
    math_divide(0.0, 0.0);
    math_remainder(0.0, 0.0);
    math_mean(0.0, 0.0);
    math_sqrt(0.0);
    math_unknown_zero();
    math_gelu(0.0);
    math_gelu_tanh(0.0);
    math_atan(0.0);
    math_erf(0.0);
    math_tanh(0.0);
    math_pow(0.0, 0.0);
    math_sin(0.0);
    math_cos(0.0);
    math_round_to_f16(0.0);
    math_round_to_bf16(0.0);
}
