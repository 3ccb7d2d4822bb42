// GEMV by constant weights, for so few rows that reading the weights is all the work.
//
// A workgroup takes TILE_N columns over the whole depth, so no sum crosses workgroups. Its threads
// form slices that each take a block of 32 depths at a time, a unit for each thread. A thread keeps
// the units of STAGES steps in registers, and asks for a new one as soon as it has used one. So a
// small matrix is all in flight at once. Deeper unrolling is slower: so short a kernel pays for
// fetching each of its instructions.
//
// With a NORM, each workgroup normalises the one row into shared memory while its first weights are
// on their way.
//
// The shader that includes this defines TILE_M, `clear_sums`, `accumulate` and `sums_of`.

#include "batch.glsl"
#include "cooperative_group.glsl"

const uint NO_NORM = 0;
const uint LAYER_NORM = 1;
const uint RMS_NORM = 2;

// Any multiple of four, so that each compute unit can get an equal share of the columns.
layout(constant_id = 2) const uint TILE_N = 32;
// At most the steps that the depth takes.
layout(constant_id = 4) const uint STAGES = 1;
layout(constant_id = 5) const uint NORM = 0;
// The octets of the normalised row, and the vectors of each.
layout(constant_id = 6) const uint ROW_OCTETS = 1;
layout(constant_id = 7) const uint OCTET_VECTORS = 1;

const uint SLICES = THREADS / TILE_N;
// THREADS is a multiple of this.
const uint GROUP_SIZE = 32;
const uint ROW_LOADS = (ROW_OCTETS + THREADS - 1) / THREADS;

// A norm's scale and shift.
struct Affine {
    Octet octets[2];
};

uint hook_rows() { return 0; }
uint hook_columns() { return 0; }
uint hook_depth() { return 0; }
Octet hook_load_left(const uint batch, const uint row, const uint depth) {
    Octet unset;
    return unset;
}
Unit hook_load_unit(const uint batch, const uint column, const uint block, const uint octet) {
    Unit unset;
    return unset;
}
float hook_epsilon() { return 0.0; }
vec8 hook_widen_row(const Octet octet) { return vec8(0.0); }
Affine hook_load_affine(const uint depth) {
    Affine unset;
    return unset;
}
Octet hook_apply_affine(const vec8 normalized, const Affine affine) {
    Octet unset;
    return unset;
}
EpilogueInputs hook_load_epilogue_inputs(const uint batch, const uint row, const uint column) {
    EpilogueInputs unset;
    return unset;
}
void hook_store(
    const vec2 sums, const EpilogueInputs inputs, const uint batch, const uint row, const uint column
) {}

shared uvec4 shared_row[ROW_OCTETS * OCTET_VECTORS];
// The sums of each group: of the row, and of its squares.
shared float shared_sums[2][THREADS / GROUP_SIZE];

Unit units[STAGES];
Octet left[STAGES][TILE_M];
Octet row_octets[ROW_LOADS];
Affine affines[ROW_LOADS];
EpilogueInputs epilogue_inputs[TILE_M];

uint batch;
uint matrix;
uint first_row;
// The first of this thread's four columns, and which octet of each block it takes.
uint unit_column;
uint unit_octet;

// Rows past the last repeat it, and are not stored.
uint row_of(const uint row) {
    return min(first_row + row, hook_rows() - 1);
}

uint block_of(const uint step) {
    return step * SLICES + gl_LocalInvocationIndex / TILE_N;
}

bool is_within_depth(const uint step) {
    return hook_depth() % (32 * SLICES) == 0 || block_of(step) * 32 + unit_octet * 8 < hook_depth();
}

// A block and an octet of it. Past the depth a load repeats the first unit, which does not count. A
// branch here would make the compiler copy registers, and so wait for them.
uvec2 place_of(const uint step) {
    return is_within_depth(step) ? uvec2(block_of(step), unit_octet) : uvec2(0);
}

void load_step(const uint step, const uint stage) {
    const uvec2 place = place_of(step);
    units[stage] = hook_load_unit(matrix, unit_column, place.x, place.y);
    if (NORM == NO_NORM) {
        [[unroll]] for (uint row = 0; row < TILE_M; row++) {
            left[stage][row] = hook_load_left(batch, row_of(row), place.x * 32 + place.y * 8);
        }
    }
}

void multiply_step(const uint step, const uint stage) {
    if (NORM != NO_NORM) {
        const uvec2 place = place_of(step);
        const uint first = (place.x * 4 + place.y) * OCTET_VECTORS;
        [[unroll]] for (uint vector = 0; vector < OCTET_VECTORS; vector++) {
            left[stage][0].vectors[vector] = shared_row[first + vector];
        }
    }
    accumulate(left[stage], units[stage], is_within_depth(step));
}

uint row_octet(const uint load) {
    return load * THREADS + gl_LocalInvocationIndex;
}

bool has_row_octet(const uint load) {
    return (load + 1) * THREADS <= ROW_OCTETS || row_octet(load) < ROW_OCTETS;
}

void load_row() {
    [[unroll]] for (uint load = 0; load < ROW_LOADS; load++) {
        const uint depth = has_row_octet(load) ? row_octet(load) * 8 : 0;
        row_octets[load] = hook_load_left(0, 0, depth);
        affines[load] = hook_load_affine(depth);
    }
}

// The mean of the row's distances from `center`, or of their squares.
float row_mean(const float center, const bool of_squares) {
    vec4 sums = vec4(0.0);
    [[unroll]] for (uint load = 0; load < ROW_LOADS; load++) {
        const vec8 terms = hook_widen_row(row_octets[load]) - center;
        if (has_row_octet(load)) {
            sums += of_squares ? terms[0] * terms[0] + terms[1] * terms[1] : terms[0] + terms[1];
        }
    }
    const Accumulator own = accumulator_of(floatBitsToUint((sums.x + sums.y) + (sums.z + sums.w)));
    const float of_group = uintBitsToFloat(group_reduce(own, FLOAT_SUM, GROUP_SIZE).words[0]);
    if (group_rank(GROUP_SIZE) == 0) {
        shared_sums[uint(of_squares)][gl_LocalInvocationIndex / GROUP_SIZE] = of_group;
    }
    barrier();
    vec4 totals = vec4(0.0);
    [[unroll]] for (uint group = 0; group < THREADS / GROUP_SIZE; group++) {
        totals[group % 4] += shared_sums[uint(of_squares)][group];
    }
    return ((totals.x + totals.y) + (totals.z + totals.w)) / float(hook_depth());
}

void normalize_row() {
    const float center = NORM == LAYER_NORM ? row_mean(0.0, false) : 0.0;
    const float factor = inversesqrt(row_mean(center, true) + hook_epsilon());
    [[unroll]] for (uint load = 0; load < ROW_LOADS; load++) {
        const vec8 normalized = (hook_widen_row(row_octets[load]) - center) * factor;
        const Octet octet = hook_apply_affine(normalized, affines[load]);
        [[unroll]] for (uint vector = 0; vector < OCTET_VECTORS; vector++) {
            if (has_row_octet(load)) {
                shared_row[row_octet(load) * OCTET_VECTORS + vector] = octet.vectors[vector];
            }
        }
    }
    barrier();
}

// Gives each thread of the first slice the sums of one column. The four threads of a unit's columns
// first trade their sums so that each is left with one.
Accumulator reduce_columns() {
    const bool is_odd = unit_octet % 2 == 1;
    Accumulator kept[2] = Accumulator[2](accumulator_of(0), accumulator_of(0));
    [[unroll]] for (uint pair = 0; pair < 2; pair++) {
        Accumulator given = accumulator_of(0);
        [[unroll]] for (uint row = 0; row < TILE_M; row++) {
            const uvec4 sums = floatBitsToUint(sums_of(row));
            kept[pair].words[row] = is_odd ? sums[2 * pair + 1] : sums[2 * pair];
            given.words[row] = is_odd ? sums[2 * pair] : sums[2 * pair + 1];
        }
        kept[pair] = hook_combine(kept[pair], group_shuffle_xor(given, 1, 4));
    }
    const Accumulator given = unit_octet < 2 ? kept[1] : kept[0];
    const Accumulator own =
        hook_combine(unit_octet < 2 ? kept[0] : kept[1], group_shuffle_xor(given, 2, 4));
    Accumulator total = own;
    if (SLICES > 1) {
        write_shared(own);
        if (gl_LocalInvocationIndex < TILE_N) {
            [[unroll]] for (uint slice = 1; slice < SLICES; slice++) {
                total = hook_combine(total, read_shared(slice * TILE_N + gl_LocalInvocationIndex));
            }
        }
    }
    return total;
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    // Rows vary fastest, so workgroups that run together share their weights in cache.
    const uint thread = gl_LocalInvocationIndex;
    const uint tiles_m = divide_up(hook_rows(), TILE_M);
    const uint tiles_n = divide_up(hook_columns(), TILE_N);
    const uint panel = workgroup / tiles_m;
    batch = hook_batches() == 1 ? 0 : panel / tiles_n;
    first_row = workgroup % tiles_m * TILE_M;
    const Batch own_batch = hook_batch(batch);
    if (first_row >= own_batch.rows) {
        return;
    }
    matrix = own_batch.matrix;
    const uint column = (panel - batch * tiles_n) * TILE_N + thread % TILE_N;
    unit_column = min(column, hook_columns() - 1) / 4 * 4;
    unit_octet = thread % 4;

    if (NORM != NO_NORM) {
        load_row();
    }
    const uint steps = divide_up(hook_depth(), 32 * SLICES);
    [[unroll]] for (uint stage = 0; stage < STAGES; stage++) {
        load_step(stage, stage);
    }
    const bool stores = thread < TILE_N && thread % 2 == 0;
    [[unroll]] for (uint row = 0; row < TILE_M; row++) {
        epilogue_inputs[row] = hook_load_epilogue_inputs(batch, row_of(row), column / 2 * 2);
    }
    if (NORM != NO_NORM) {
        normalize_row();
    }

    clear_sums();
    // Not knowing the count, a compiler cannot flatten the loop and then put off each load.
    const uint rounds = steps / STAGES - 1;
    const uint end = rounds == 0 ? 0 : rounds * STAGES + math_unknown_zero();
    [[dont_unroll]] for (uint step = 0; step < end; step += STAGES) {
        [[unroll]] for (uint stage = 0; stage < STAGES; stage++) {
            multiply_step(step + stage, stage);
            load_step(step + stage + STAGES, stage);
        }
    }
    [[unroll]] for (uint late = 0; late < 2 * STAGES - 1; late++) {
        const uint step = rounds * STAGES + late;
        if (step < steps) {
            multiply_step(step, late % STAGES);
        }
        if (step + STAGES < steps) {
            load_step(step + STAGES, late % STAGES);
        }
    }

    // A gate needs a column and the next.
    const Accumulator own = reduce_columns();
    const Accumulator next = group_shuffle_xor(own, 1, 2);
    [[unroll]] for (uint row = 0; row < TILE_M; row++) {
        if (stores && first_row + row < hook_rows()) {
            const vec2 sums = uintBitsToFloat(uvec2(own.words[row], next.words[row]));
            hook_store(sums, epilogue_inputs[row], batch, first_row + row, column);
        }
    }
}
