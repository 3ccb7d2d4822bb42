#version 460

// Checks that int8 fragments have the layout of f16 ones. One subgroup multiplies the same numbers
// both ways: as bytes, and as the floats of the even and the odd bytes.

#include "kernel.glsl"
#include "coopmat.glsl"
#include "coopmat_int8.glsl"

void hook_report(const bool agrees, const uint invocation) {}

uvec4 scrambled(const uint seed) {
    uvec4 words = (4 * seed + uvec4(1, 2, 3, 4)) * 0x9e3779b1u;
    words = (words ^ words >> 15) * 0x85ebca6bu;
    return words ^ words >> 13;
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint invocation = gl_SubgroupInvocationID;
    const uvec4 right_words = scrambled(2 * invocation);
    // The left operand comes through shared memory, as when it is staged. No pair of it is a NaN.
    shared_tiles[invocation] = scrambled(2 * invocation + 1) & 0xbfffbfffu;
    barrier();
    LeftInt8 left_bytes;
    LeftFragment left_pairs;
    coopMatLoad(left_bytes, shared_tiles, 0, FRAGMENT_K / 8, ROW_MAJOR);
    coopMatLoad(left_pairs, shared_tiles, 0, FRAGMENT_K / 8, ROW_MAJOR);
    uvec4 left_words;
    RightInt8 right_bytes = RightInt8(0);
    for (uint element = 0; element < 8; element += 2) {
        left_words[element / 2] =
            packFloat2x16(f16vec2(left_pairs[element], left_pairs[element + 1]));
        SET_PAIR(right_bytes, element, right_words, element);
        SET_PAIR(right_bytes, element + 1, right_words, element + 1);
    }
    const AccumulatorInt32 of_bytes = coopMatMulAdd(left_bytes, right_bytes, AccumulatorInt32(0));

    bool agrees = true;
    AccumulatorFragment of_floats = AccumulatorFragment(0.0);
    for (uint which = 0; which < 2; which++) {
        LeftFragment left = LeftFragment(0.0);
        RightFragment right = RightFragment(0.0);
        for (uint element = 0; element < 8; element++) {
            const int8_t byte = byte_of(left_words, element, which);
            agrees = agrees && byte == left_bytes[2 * element + which];
            left[element] = float16_t(byte);
            right[element] = float16_t(byte_of(right_words, element, which));
        }
        of_floats = coopMatMulAdd(left, right, of_floats);
    }
    for (uint element = 0; element < 8; element++) {
        agrees = agrees && float(of_bytes[element]) == of_floats[element];
    }
    hook_report(agrees, invocation);
}
