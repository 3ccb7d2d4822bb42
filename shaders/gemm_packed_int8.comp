#version 460

// The product of `gemm_packed.glsl`, on bytes.

#include "kernel.glsl"
#include "coopmat.glsl"
#include "coopmat_int8.glsl"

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

#include "gemm_packed.glsl"
