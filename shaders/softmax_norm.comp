#version 460

// Softmax, layer norm and RMS norm: statistics of a row, then a pass that applies them.
//
// A team of threads shares a row. As much of it as fits in the team's registers is read once, and
// the rest again for each pass.

#include "kernel.glsl"
#include "cooperative_group.glsl"

const uint SOFTMAX = 0;
const uint LAYER_NORM = 1;
const uint RMS_NORM = 2;

layout(constant_id = 1) const uint PROGRAM = 0;
layout(constant_id = 2) const uint TEAM = 1;
// Octets of the row that each thread keeps in registers.
layout(constant_id = 3) const uint KEPT = 1;
// The distance between the lanes of an octet: 1, or TEAM for rows that are not whole vectors, so that
// neighbouring threads still read neighbouring elements.
layout(constant_id = 4) const uint SPACING = 1;

uint hook_rows() { return 0; }
uint hook_columns() { return 0; }
float hook_epsilon() { return 0.0; }
Octet hook_load(const uint row, const uint column) { return Octet(0.0); }
Addends hook_load_addends(const uint row, const uint column) {
    Addends unset;
    return unset;
}
void hook_store(const Octet values, const Addends addends, const uint row, const uint column) {}

// With so little in registers, the epilogue's loads need not wait for the statistics.
const bool EARLY_ADDENDS = KEPT == 1;

Octet kept[KEPT];
Addends addends;
uint row;

// The sum or maximum over all lanes of the team.
float reduce_team(const vec4 lanes, const bool maximum) {
    const vec2 pair = maximum ? max(lanes.xy, lanes.zw) : lanes.xy + lanes.zw;
    const float own = maximum ? max(pair.x, pair.y) : pair.x + pair.y;
    const uint operation = maximum ? AS_FLOAT_MAX : AS_FLOAT_SUM;
    return uintBitsToFloat(team_reduce(holding(floatBitsToUint(own)), operation, TEAM).words[0]);
}

uint column_of(const uint octet) {
    return octet * TEAM * 8 + team_rank(TEAM) * (SPACING == 1 ? 8 : 1);
}

// Half an octet, with `filler` in the lanes that are past the end of the row.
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
    return PROGRAM == SOFTMAX ? exp(values - center) : values - center;
}

void visit(const uint pass, const Octet values, const uint octet) {
    const uint column = column_of(octet);
    if (pass == APPLY) {
        if (!EARLY_ADDENDS || octet > 0) {
            addends = hook_load_addends(row, column);
        }
        hook_store(Octet(centered(values[0]), centered(values[1])) * factor, addends, row, column);
        return;
    }
    [[unroll]] for (uint part = 0; part < 2; part++) {
        const uint first = column + 4 * part * SPACING;
        if (pass == FIND_SPREAD) {
            const vec4 terms = masked(centered(values[part]), first, 0.0);
            statistic += PROGRAM == SOFTMAX ? terms : terms * terms;
        } else if (PROGRAM == SOFTMAX) {
            statistic = max(statistic, masked(values[part], first, LOWEST_FLOAT));
        } else {
            statistic += values[part];
        }
    }
}

void run(const uint pass) {
    [[unroll]] for (uint octet = 0; octet < KEPT; octet++) {
        visit(pass, kept[octet], octet);
    }
    if (hook_columns() > KEPT * TEAM * 8) {
        for (uint octet = KEPT; column_of(octet) < hook_columns(); octet++) {
            visit(pass, hook_load(row, column_of(octet)), octet);
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    // Teams past the last row repeat it, so that all threads reach the barriers.
    const uint own_row = workgroup * (THREADS / TEAM) + gl_LocalInvocationIndex / TEAM;
    row = min(own_row, hook_rows() - 1);
    [[unroll]] for (uint octet = 0; octet < KEPT; octet++) {
        kept[octet] = hook_load(row, column_of(octet));
    }
    if (EARLY_ADDENDS) {
        addends = hook_load_addends(row, column_of(0));
    }

    center = 0.0;
    if (PROGRAM != RMS_NORM) {
        statistic = vec4(PROGRAM == SOFTMAX ? LOWEST_FLOAT : 0.0);
        run(FIND_CENTER);
        center = reduce_team(statistic, PROGRAM == SOFTMAX);
        center = PROGRAM == SOFTMAX ? center : center / float(hook_columns());
    }

    statistic = vec4(0.0);
    run(FIND_SPREAD);
    const float total = reduce_team(statistic, false);
    factor = PROGRAM == SOFTMAX
        ? 1.0 / total
        : inversesqrt(total / float(hook_columns()) + hook_epsilon());

    if (own_row == row) {
        run(APPLY);
    }
}
