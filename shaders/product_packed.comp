#version 460

// The product of `packed.glsl`, on 16-bit floats.

#include "kernel.glsl"
#include "cooperative.glsl"

#define SET_ELEMENT(fragment, element, octet, position) fragment[element] = half_of(octet, position)

uint sum_bits(const float sum) {
    return floatBitsToUint(sum);
}

void add_to(inout uvec4 total, const uvec4 words) {
    total = floatBitsToUint(uintBitsToFloat(total) + uintBitsToFloat(words));
}

#include "packed.glsl"
