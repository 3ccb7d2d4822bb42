// Multiply-add on vectors of four words, which hold either f32 bits or wrapping 32-bit integers.

layout(constant_id = 30) const bool INTEGERS = false;

// The product of two integers, or the dot product of the four bytes in each.
uint hook_multiply(const uint left, const uint right) { return 0; }

uvec4 add(const uvec4 first, const uvec4 second) {
    return INTEGERS
        ? first + second
        : floatBitsToUint(uintBitsToFloat(first) + uintBitsToFloat(second));
}

uvec4 multiply_add(const uvec4 left, const uvec4 right, const uvec4 sum) {
    if (INTEGERS) {
        return sum + uvec4(
            hook_multiply(left.x, right.x), hook_multiply(left.y, right.y),
            hook_multiply(left.z, right.z), hook_multiply(left.w, right.w));
    }
    return floatBitsToUint(
        fma(uintBitsToFloat(left), uintBitsToFloat(right), uintBitsToFloat(sum)));
}
