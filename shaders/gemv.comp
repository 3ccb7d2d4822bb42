#version 460

// The GEMV of `gemv.glsl`, by multiply-adds in f32. It serves quantised weights on any device.

#include "kernel.glsl"
#include "unit.glsl"

layout(constant_id = 1) const uint TILE_M = 1;

// A unit's weights are these times the scale of their column.
struct Widened {
    vec8 columns[4];
    vec4 scales;
};

vec8 hook_widen_left(const Octet octet) { return vec8(0.0); }
Widened hook_widen_unit(const Unit unit) {
    Widened unset;
    return unset;
}

vec4 row_sums[TILE_M];

void clear_sums() {
    [[unroll]] for (uint row = 0; row < TILE_M; row++) {
        row_sums[row] = vec4(0.0);
    }
}

void accumulate(const Octet left[TILE_M], const Unit unit, const bool counts) {
    const Widened weights = hook_widen_unit(unit);
    [[unroll]] for (uint row = 0; row < TILE_M; row++) {
        const vec8 values = hook_widen_left(left[row]);
        [[unroll]] for (uint column = 0; column < 4; column++) {
            float sum = values[0][0] * weights.columns[column][0][0];
            [[unroll]] for (uint at = 1; at < 8; at++) {
                sum += values[at / 4][at % 4] * weights.columns[column][at / 4][at % 4];
            }
            if (counts) {
                row_sums[row][column] += sum * weights.scales[column];
            }
        }
    }
}

vec4 sums_of(const uint row) {
    return row_sums[row];
}

#include "gemv.glsl"
