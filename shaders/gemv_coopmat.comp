#version 460

// The GEMV of `gemv.glsl` on cooperative matrices, for one row. Multiply-adds take nearly four
// instructions for each 4-bit code, too many to keep up with memory; this takes two.
//
// A subgroup's units are the right fragments of a block. Each invocation puts its own octet in its
// first row of the left fragments, so the sums of a unit's columns lie on a diagonal. It does not
// matter, then, whether the invocations of a subgroup take the same depths.

#include "kernel.glsl"
#include "coopmat.glsl"
#include "fragment_layout.glsl"
#include "unit.glsl"

const uint TILE_M = 1;

// The weights of a unit, as this invocation's part of each right fragment.
Unit hook_dequantize(const Unit codes) { return codes; }

AccumulatorFragment fragment_sums[2];

void clear_sums() {
    fragment_sums[0] = AccumulatorFragment(0);
    fragment_sums[1] = AccumulatorFragment(0);
}

void accumulate(const Octet left[TILE_M], const Unit unit, const bool counts) {
    const Unit weights = hook_dequantize(unit);
    const uvec4 halves = counts ? left[0].vectors[0] : uvec4(0);
    [[unroll]] for (uint fragment_k = 0; fragment_k < 2; fragment_k++) {
        LeftFragment operand = LeftFragment(0);
        [[unroll]] for (uint slot = 0; slot < 4; slot++) {
            operand[element_at(0, slot)] = half_of(halves, fragment_k * 4 + slot);
        }
        [[unroll]] for (uint j = 0; j < 2; j++) {
            RightFragment weight = RightFragment(0);
            [[unroll]] for (uint element = 0; element < 8; element++) {
                weight[element] = half_of(weights.vectors[fragment_k * 2 + j], element);
            }
            fragment_sums[j] = coopMatMulAdd(operand, weight, fragment_sums[j]);
        }
    }
}

// One of the four invocations that share a unit's columns holds their sums.
vec4 sums_of(const uint row) {
    const uint group = gl_SubgroupInvocationID / 4;
    vec4 sums;
    [[unroll]] for (uint column = 0; column < 4; column++) {
        const float even = fragment_sums[column / 2][element_at(0, column % 2 * 2)];
        const float odd = fragment_sums[column / 2][element_at(0, column % 2 * 2 + 1)];
        sums[column] = group % 2 == 0 ? even : odd;
    }
    return gl_SubgroupInvocationID % 4 == group / 2 ? sums : vec4(0.0);
}

#include "gemv.glsl"
