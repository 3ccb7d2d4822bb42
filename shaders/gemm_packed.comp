#version 460

// The GEMM of `gemm_packed.glsl`, on 16-bit floats.

#include "kernel.glsl"
#include "coopmat.glsl"

#define SET_ELEMENT(fragment, element, halves, position) \
    fragment[element] = half_of(halves, position)

uint sum_bits(const float sum) {
    return floatBitsToUint(sum);
}

void add_to(inout uvec4 total, const uvec4 words) {
    total = floatBitsToUint(uintBitsToFloat(total) + uintBitsToFloat(words));
}

#include "gemm_packed.glsl"
