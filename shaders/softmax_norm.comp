#version 460

// Softmax, layer norm and RMS norm: statistics of a row, then a pass that applies them.
//
// A cooperative group shares a row. As much of it as fits in the group's registers is read once,
// and the rest again for each pass.

#include "kernel.glsl"
#include "cooperative_group.glsl"

const uint SOFTMAX = 0;
const uint LAYER_NORM = 1;
const uint RMS_NORM = 2;

layout(constant_id = 1) const uint OPERATION = 0;
layout(constant_id = 2) const uint GROUP_SIZE = 1;
// The vectors of the row that each thread keeps in registers.
layout(constant_id = 3) const uint CACHED_VECTORS = 1;
// The distance between the components of a vector: 1, or GROUP_SIZE for rows that are not whole
// vectors, so that neighbouring threads still read neighbouring elements.
layout(constant_id = 4) const uint SPACING = 1;

uint hook_rows() { return 0; }
uint hook_columns() { return 0; }
float hook_epsilon() { return 0.0; }
vec8 hook_load(const uint row, const uint column) { return vec8(0.0); }
EpilogueInputs hook_load_epilogue_inputs(const uint row, const uint column) {
    EpilogueInputs unset;
    return unset;
}
void hook_store(
    const vec8 values, const EpilogueInputs inputs, const uint row, const uint column) {}

// With so little in registers, the epilogue's loads need not wait for the statistics.
const bool PRELOAD_EPILOGUE = CACHED_VECTORS == 1;

vec8 cached[CACHED_VECTORS];
EpilogueInputs epilogue_inputs;
uint row;

// The sum or maximum over all components of the group.
float reduce_row(const vec4 components, const bool maximum) {
    const vec2 pair = maximum ? max(components.xy, components.zw) : components.xy + components.zw;
    const float own = maximum ? max(pair.x, pair.y) : pair.x + pair.y;
    const uint operation = maximum ? FLOAT_MAX : FLOAT_SUM;
    return uintBitsToFloat(
        group_reduce(accumulator_of(floatBitsToUint(own)), operation, GROUP_SIZE).words[0]);
}

uint column_of(const uint vector) {
    return vector * GROUP_SIZE * 8 + group_rank(GROUP_SIZE) * (SPACING == 1 ? 8 : 1);
}

// Half a vector, with `filler` in the components that are past the end of the row.
vec4 masked(const vec4 values, const uint column, const float filler) {
    const uvec4 columns = column + uvec4(0, SPACING, 2 * SPACING, 3 * SPACING);
    const bvec4 inside = SPACING == 1 && hook_columns() % 4 == 0
        ? bvec4(column < hook_columns())
        : lessThan(columns, uvec4(hook_columns()));
    return mix(vec4(filler), values, inside);
}

// The three passes. `center` is the row's maximum or mean, and `factor` scales the result.
const uint FIND_CENTER = 0;
const uint FIND_SPREAD = 1;
const uint APPLY = 2;

vec4 statistic;
float center;
float factor;

vec4 centered(const vec4 values) {
    return OPERATION == SOFTMAX ? exp(values - center) : values - center;
}

void visit(const uint pass, const vec8 values, const uint vector) {
    const uint column = column_of(vector);
    if (pass == APPLY) {
        if (!PRELOAD_EPILOGUE || vector > 0) {
            epilogue_inputs = hook_load_epilogue_inputs(row, column);
        }
        hook_store(
            vec8(centered(values[0]), centered(values[1])) * factor, epilogue_inputs, row, column);
        return;
    }
    [[unroll]] for (uint part = 0; part < 2; part++) {
        const uint first = column + 4 * part * SPACING;
        if (pass == FIND_SPREAD) {
            const vec4 terms = masked(centered(values[part]), first, 0.0);
            statistic += OPERATION == SOFTMAX ? terms : terms * terms;
        } else if (OPERATION == SOFTMAX) {
            statistic = max(statistic, masked(values[part], first, LOWEST_FLOAT));
        } else {
            statistic += values[part];
        }
    }
}

void run_pass(const uint pass) {
    [[unroll]] for (uint vector = 0; vector < CACHED_VECTORS; vector++) {
        visit(pass, cached[vector], vector);
    }
    if (hook_columns() > CACHED_VECTORS * GROUP_SIZE * 8) {
        for (uint vector = CACHED_VECTORS; column_of(vector) < hook_columns(); vector++) {
            visit(pass, hook_load(row, column_of(vector)), vector);
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    // Groups past the last row repeat it, so that all threads reach the barriers.
    const uint own_row = workgroup * (THREADS / GROUP_SIZE) + gl_LocalInvocationIndex / GROUP_SIZE;
    row = min(own_row, hook_rows() - 1);
    [[unroll]] for (uint vector = 0; vector < CACHED_VECTORS; vector++) {
        cached[vector] = hook_load(row, column_of(vector));
    }
    if (PRELOAD_EPILOGUE) {
        epilogue_inputs = hook_load_epilogue_inputs(row, column_of(0));
    }

    center = 0.0;
    if (OPERATION != RMS_NORM) {
        statistic = vec4(OPERATION == SOFTMAX ? LOWEST_FLOAT : 0.0);
        run_pass(FIND_CENTER);
        center = reduce_row(statistic, OPERATION == SOFTMAX);
        center = OPERATION == SOFTMAX ? center : center / float(hook_columns());
    }

    statistic = vec4(0.0);
    run_pass(FIND_SPREAD);
    const float total = reduce_row(statistic, false);
    factor = OPERATION == SOFTMAX
        ? 1.0 / total
        : inversesqrt(total / float(hook_columns()) + hook_epsilon());

    if (own_row == row) {
        run_pass(APPLY);
    }
}
