#version 460

// The product of `packed.glsl`, on bytes.

#include "kernel.glsl"
#include "cooperative.glsl"
#include "bytes.glsl"

#undef LeftFragment
#undef RightFragment
#undef SumFragment
#define LeftFragment LeftBytes
#define RightFragment RightBytes
#define SumFragment ByteSums
#define SET_ELEMENT SET_PAIR

uint sum_bits(const int sum) {
    return uint(sum);
}

void add_to(inout uvec4 total, const uvec4 words) {
    total += words;
}

#include "packed.glsl"
