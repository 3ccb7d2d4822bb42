// Correctly rounded IEEE 754 operations, which Vulkan's built-ins need not be. They rely only
// on integer arithmetic, on correctly rounded sums and products, and on Vulkan's bounds for the
// rest. So `fma` may be fused or not, and subnormals survive a device that flushes them.

const uint SIGN_BIT = 0x80000000u;
const uint INFINITY_BITS = 0x7f800000u;
const uint NAN_BITS = 0x7fc00000u;
const float INFINITY = uintBitsToFloat(INFINITY_BITS);
const float NOT_A_NUMBER = uintBitsToFloat(NAN_BITS);

// Grids have two axes, so this is 0. No driver can know that, and so none optimises through it.
uint math_unknown_zero() {
    return gl_WorkGroupID.z;
}

uint abs_bits(const float x) {
    return floatBitsToUint(x) & ~SIGN_BIT;
}

float with_sign_of(const uint magnitude, const float x) {
    return uintBitsToFloat(magnitude | (floatBitsToUint(x) & SIGN_BIT));
}

// A positive number: 24 bits that begin with a one, and a biased exponent that may be 0 or less.
struct Unpacked {
    uint significand;
    int exponent;
};

Unpacked unpack_float(const uint magnitude) {
    const int shift = max(23 - findMSB(magnitude), 0);
    return Unpacked(
        (magnitude << shift) & 0x7fffffu | 0x800000u, max(int(magnitude >> 23), 1) - shift);
}

// The bits of the nearest float, ties to even. The significand has two more bits than a float's, of
// which the last says whether anything is below it.
uint round_to_float(const uint significand, const int exponent) {
    const int dropped = clamp(3 - exponent, 2, 27);
    const uint below_half = (1u << (dropped - 1)) - 1;
    const uint kept = (significand + below_half + ((significand >> dropped) & 1)) >> dropped;
    return min((uint(clamp(exponent, 1, 255) - 1) << 23) + kept, INFINITY_BITS);
}

// The quotient of any two magnitudes, by long division.
uint divide_bits(const uint dividend, const uint divisor) {
    const bool is_infinite = dividend == INFINITY_BITS || divisor == 0;
    const bool is_zero = dividend == 0 || divisor == INFINITY_BITS;
    const bool is_nan = max(dividend, divisor) > INFINITY_BITS || (is_infinite && is_zero);
    if (is_nan || is_infinite || is_zero) {
        return is_nan ? NAN_BITS : (is_zero ? 0 : INFINITY_BITS);
    }
    const Unpacked x = unpack_float(dividend);
    const Unpacked y = unpack_float(divisor);
    const int shift = int(x.significand < y.significand);
    uint rest = x.significand << shift;
    uint quotient = 0;
    [[dont_unroll]] while (quotient < 1u << 24) {
        const uint digit = uint(rest >= y.significand);
        quotient = 2 * quotient + digit;
        rest = 2 * (rest - digit * y.significand);
    }
    return round_to_float(2 * quotient + min(rest, 1), x.exponent - y.exponent - shift + 127);
}

// The nearest number of 12 bits, and the rest. The products of such parts are exact.
vec2 dekker_split(const float x) {
    const float high = uintBitsToFloat((floatBitsToUint(x) + 0x800u) & 0xfffff000u);
    precise const float low = x - high;
    return vec2(high, low);
}

// Whether a magnitude is between 2^-50 and 2^50, where no step of a division overflows or
// underflows.
bool is_moderate(const uint magnitude) {
    return magnitude - ((127u - 50) << 23) < 100u << 23;
}

// An estimate of a quotient, and a correction that is good to 2^-21 of itself. The built-in alone
// may be 2.5 units out, so that 6 / 3 floors to 1. Dekker's product gives its remainder.
vec2 corrected_quotient(const float dividend, const float divisor) {
    const float inverse = 1.0 / divisor;
    precise const float estimate = dividend * inverse;
    const vec2 first = dekker_split(estimate);
    const vec2 second = dekker_split(divisor);
    precise float remainder = fma(-first.x, second.x, dividend);
    remainder = fma(-first.x, second.y, remainder);
    remainder = fma(-first.y, second.x, remainder);
    remainder = fma(-first.y, second.y, remainder);
    precise const float correction = remainder * inverse;
    return vec2(estimate, correction);
}

// A total's last bit is not certain, so a mean is spared the branch that settles near ties.
float math_mean(const float total, const float count) {
    const vec2 parts = corrected_quotient(total, count);
    precise const float mean = parts.x + parts.y;
    return abs_bits(mean) < INFINITY_BITS ? mean : parts.x;
}

// If the least and the greatest correction round alike, as for all but a few quotients in a
// million, the result is certain (Ziv's test).
float math_divide(const float dividend, const float divisor) {
    const float ERROR_BOUND = 1.0 / (1 << 19);
    const uvec2 magnitudes = uvec2(abs_bits(dividend), abs_bits(divisor));
    const vec2 parts = corrected_quotient(abs(dividend), abs(divisor));
    precise const float least = fma(parts.y, 1.0 - ERROR_BOUND, parts.x);
    precise const float most = fma(parts.y, 1.0 + ERROR_BOUND, parts.x);
    const bool is_in_range =
        (is_moderate(magnitudes.x) || magnitudes.x == 0) && is_moderate(magnitudes.y);
    uint quotient = abs_bits(least);
    [[dont_flatten]] if (!is_in_range || least != most) {
        quotient = divide_bits(magnitudes.x, magnitudes.y);
    }
    const uint sign = (floatBitsToUint(dividend) ^ floatBitsToUint(divisor)) & SIGN_BIT;
    return uintBitsToFloat(quotient | sign);
}

// As C's `fmodf`, by long division.
float math_remainder(const float dividend, const float divisor) {
    const uvec2 magnitudes = uvec2(abs_bits(dividend), abs_bits(divisor));
    if (magnitudes.x >= INFINITY_BITS || magnitudes.y > INFINITY_BITS || magnitudes.y == 0) {
        return NOT_A_NUMBER;
    }
    if (magnitudes.x < magnitudes.y) {
        return dividend;
    }
    const Unpacked x = unpack_float(magnitudes.x);
    const Unpacked y = unpack_float(magnitudes.y);
    uint rest = x.significand;
    for (int exponent = x.exponent; exponent >= y.exponent; exponent--) {
        rest = 2 * (rest >= y.significand ? rest - y.significand : rest);
    }
    const int shift = 25 - findMSB(rest);
    const uint magnitude = rest == 0 ? 0 : round_to_float(rest << shift, y.exponent + 1 - shift);
    return with_sign_of(magnitude, dividend);
}

// The built-in is within 16 units. Among those, a binary search finds the greatest whole root with
// root * (root - 1) below the square, which is the nearest. The two differ by less than 2^31, so
// their low words are enough.
float math_sqrt(const float x) {
    const uint magnitude = abs_bits(x);
    const Unpacked parts = unpack_float(magnitude);
    const int exponent = parts.exponent - 127;
    const uint significand = parts.significand << (exponent & 1);
    uint root = uint(sqrt(float(significand) * 8388608.0)) - 16;
    [[unroll]] for (int bit = 4; bit >= 0; bit--) {
        const uint next = root + (1u << bit);
        root = int((significand << 23) - next * (next - 1)) > 0 ? next : root;
    }
    const uint bits = floatBitsToUint(x);
    const uint positive = (uint((exponent >> 1) + 126) << 23) + root;
    const bool is_own_root = magnitude == 0 || bits == INFINITY_BITS;
    return uintBitsToFloat(is_own_root ? bits : (bits > INFINITY_BITS ? NAN_BITS : positive));
}

// The nearest f16, ties to even, for devices that cannot be told to convert so.
float math_round_to_f16(const float x) {
    const uint magnitude = abs_bits(x);
    const uint normal = (magnitude + 0xfffu + ((magnitude >> 13) & 1u)) & 0xffffe000u;
    precise const float subnormal = roundEven(abs(x) * 16777216.0) * (1.0 / 16777216.0);
    const uint finite = abs(x) < 6.103515625e-5 ? floatBitsToUint(subnormal) : normal;
    const uint number = abs(x) < 65520.0 ? finite : INFINITY_BITS;
    return with_sign_of(magnitude > INFINITY_BITS ? NAN_BITS : number, x);
}

// The nearest bf16, ties to even.
float math_round_to_bf16(const float x) {
    const uint bits = floatBitsToUint(x);
    const uint rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u;
    return isnan(x) ? NOT_A_NUMBER : uintBitsToFloat(rounded);
}
