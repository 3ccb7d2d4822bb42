#version 460

// The GEMM of `gemm_packed.glsl`, on int8.

#include "kernel.glsl"
#include "coopmat.glsl"
#include "coopmat_int8.glsl"

#undef LeftFragment
#undef RightFragment
#undef AccumulatorFragment
#define LeftFragment LeftInt8
#define RightFragment RightInt8
#define AccumulatorFragment AccumulatorInt32
#define SET_ELEMENT SET_PAIR

uint sum_bits(const int sum) {
    return uint(sum);
}

void add_to(inout uvec4 total, const uvec4 words) {
    total += words;
}

#include "gemm_packed.glsl"
