#version 460

// GEMM of 16-bit floats on cooperative matrices, with both operands staged in shared memory.
//
// Tiles are prefetched into registers one step ahead so that loads overlap arithmetic. Subgroups
// divide the tile's rows and columns. A small tile also uses sliced-K, since a small GEMM waits on
// memory and more threads keep more loads in flight. Accumulators reach the store hook through the
// same shared memory, a band of fragments at a time.

#include "kernel.glsl"
#include "coopmat.glsl"
#include "gemm.glsl"
#include "merged_groups.glsl"

// Whether the right hook's vectors run along the depth. If not, they run along the columns.
layout(constant_id = 5) const bool RIGHT_ALONG_DEPTH = true;
layout(constant_id = 7) const uint SUBGROUPS_M = 1;
layout(constant_id = 8) const uint SUBGROUPS_N = 1;
layout(constant_id = 9) const uint K_SLICES = 1;
// Two copies of the operand tiles save one of the two barriers of a step.
layout(constant_id = 10) const uint STAGES = 1;
// Rows of fragments that each subgroup hands to the store hook at once.
layout(constant_id = 11) const uint BAND_FRAGMENTS = 1;

uvec4 hook_load_left(const uint batch, const uint row, const uint depth) { return uvec4(0); }
// At (column, depth) if RIGHT_ALONG_DEPTH, else at (depth, column).
uvec4 hook_load_right(const uint batch, const uint outer, const uint inner) { return uvec4(0); }
EpilogueInputs hook_load_epilogue_inputs(const uint batch, const uint row, const uint column) {
    EpilogueInputs unset;
    return unset;
}
void hook_store(
    const vec8 values, const EpilogueInputs inputs,
    const uint batch, const uint row, const uint column
) {}

const uint SUBGROUP_M = TILE_M / SUBGROUPS_M;
const uint SUBGROUP_N = TILE_N / SUBGROUPS_N;
const uint SLICE_K = TILE_K / K_SLICES;
const uint FRAGMENTS_M = SUBGROUP_M / FRAGMENT_M;
const uint FRAGMENTS_N = SUBGROUP_N / FRAGMENT_N;

// An operand tile is `lines` of `vectors`, eight f16 each.
const uint LEFT_VECTORS = TILE_K / 8;
const uint RIGHT_VECTORS = (RIGHT_ALONG_DEPTH ? TILE_K : TILE_N) / 8;
const uint RIGHT_LINES = RIGHT_ALONG_DEPTH ? TILE_N : TILE_K;
const uint LEFT_PITCH = LEFT_VECTORS + 1;
const uint RIGHT_PITCH = RIGHT_VECTORS + 1;
const uint RIGHT_START = TILE_M * LEFT_PITCH;
const uint STAGE_VECTORS = RIGHT_START + RIGHT_LINES * RIGHT_PITCH;
// A thread keeps its place along a line, and loads from every so many lines.
const uint LEFT_SPACING = THREADS / LEFT_VECTORS;
const uint RIGHT_SPACING = THREADS / RIGHT_VECTORS;
const uint LEFT_LOADS = (TILE_M + LEFT_SPACING - 1) / LEFT_SPACING;
const uint RIGHT_LOADS = (RIGHT_LINES + RIGHT_SPACING - 1) / RIGHT_SPACING;

const uint BANDS = FRAGMENTS_M / BAND_FRAGMENTS;
const uint SUBGROUP_BAND_ROWS = BAND_FRAGMENTS * FRAGMENT_M;
const uint BAND_ROWS = SUBGROUPS_M * SUBGROUP_BAND_ROWS;
const uint BAND_PITCH = TILE_N / 4 + 1;
const uint ROW_VECTORS = TILE_N / 8;
const uint BAND_SPACING = THREADS / ROW_VECTORS;
const uint BAND_STORES = (BAND_ROWS + BAND_SPACING - 1) / BAND_SPACING;

uvec4 next_left[LEFT_LOADS];
uvec4 next_right[RIGHT_LOADS];
AccumulatorFragment sums[FRAGMENTS_M][FRAGMENTS_N];
EpilogueInputs epilogue_inputs[BAND_STORES];

// This subgroup's share of the tile.
uint subgroup_m;
uint subgroup_n;
uint slice;

// Whether a thread's `line` is one of `lines`, when threads take every `spacing`-th.
bool within(const uint line, const uint lines, const uint spacing) {
    return lines % spacing == 0 || line < lines;
}

void load_to_registers(const Tile tile, const uint first_depth) {
    const uint thread = gl_LocalInvocationIndex;
    [[unroll]] for (uint load = 0; load < RIGHT_LOADS; load++) {
        const uint line = load * RIGHT_SPACING + thread / RIGHT_VECTORS;
        const uint offset = thread % RIGHT_VECTORS * 8;
        const uvec2 at = RIGHT_ALONG_DEPTH
            ? uvec2(clamp_column(tile.column + line), first_depth + offset)
            : uvec2(first_depth + line, tile.column + offset);
        if (within(line, RIGHT_LINES, RIGHT_SPACING)) {
            next_right[load] = hook_load_right(tile.matrix, at.x, at.y);
        }
    }
    [[unroll]] for (uint load = 0; load < LEFT_LOADS; load++) {
        const uint line = load * LEFT_SPACING + thread / LEFT_VECTORS;
        const uint row = clamp_row(tile.row + line);
        const uint depth = first_depth + thread % LEFT_VECTORS * 8;
        if (within(line, TILE_M, LEFT_SPACING)) {
            next_left[load] = hook_load_left(tile.batch, row, depth);
        }
    }
}

void store_to_shared(const uint stage) {
    const uint thread = gl_LocalInvocationIndex;
    [[unroll]] for (uint load = 0; load < RIGHT_LOADS; load++) {
        const uint line = load * RIGHT_SPACING + thread / RIGHT_VECTORS;
        if (within(line, RIGHT_LINES, RIGHT_SPACING)) {
            const uint place = RIGHT_START + line * RIGHT_PITCH + thread % RIGHT_VECTORS;
            shared_tiles[stage + place] = next_right[load];
        }
    }
    [[unroll]] for (uint load = 0; load < LEFT_LOADS; load++) {
        const uint line = load * LEFT_SPACING + thread / LEFT_VECTORS;
        if (within(line, TILE_M, LEFT_SPACING)) {
            shared_tiles[stage + line * LEFT_PITCH + thread % LEFT_VECTORS] = next_left[load];
        }
    }
}

void multiply(const uint stage) {
    const uint first_column = subgroup_n * SUBGROUP_N;
    const uint first_depth = slice * SLICE_K;
    const uint left_start = stage + subgroup_m * SUBGROUP_M * LEFT_PITCH + first_depth / 8;
    const uint right_start = stage + RIGHT_START + (RIGHT_ALONG_DEPTH
        ? first_column * RIGHT_PITCH + first_depth / 8
        : first_depth * RIGHT_PITCH + first_column / 8);

    [[unroll]] for (uint depth = 0; depth < SLICE_K; depth += FRAGMENT_K) {
        RightFragment right[FRAGMENTS_N];
        [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
            const uint column = j * FRAGMENT_N;
            if (RIGHT_ALONG_DEPTH) {
                const uint start = right_start + column * RIGHT_PITCH + depth / 8;
                coopMatLoad(right[j], shared_tiles, start, RIGHT_PITCH, COLUMN_MAJOR);
            } else {
                const uint start = right_start + depth * RIGHT_PITCH + column / 8;
                coopMatLoad(right[j], shared_tiles, start, RIGHT_PITCH, ROW_MAJOR);
            }
        }
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
            LeftFragment left;
            const uint start = left_start + i * FRAGMENT_M * LEFT_PITCH + depth / 8;
            coopMatLoad(left, shared_tiles, start, LEFT_PITCH, ROW_MAJOR);
            [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
                sums[i][j] = coopMatMulAdd(left, right[j], sums[i][j]);
            }
        }
    }
}

// The row of a band that one of this thread's results is in, and where that row is in the tile.
uint band_row(const uint result) {
    return result * BAND_SPACING + gl_LocalInvocationIndex / ROW_VECTORS;
}

uint tile_row(const uint band, const uint result) {
    const uint row = band_row(result);
    return BANDS == 1
        ? row
        : row / SUBGROUP_BAND_ROWS * SUBGROUP_M + band * SUBGROUP_BAND_ROWS
            + row % SUBGROUP_BAND_ROWS;
}

uint tile_column() {
    return gl_LocalInvocationIndex % ROW_VECTORS * 8;
}

bool has_result(const uint result) {
    return within(band_row(result), BAND_ROWS, BAND_SPACING);
}

// Where half `part` of this thread's vector is among the tile's partial sums.
uint partial_sum_place(const uint band, const uint result, const uint part) {
    return (tile_row(band, result) * 2 + part) * ROW_VECTORS + tile_column() / 8;
}

void store_partial_sum(const Tile tile, const uint vector, const vec4 sum) {
    store_partial(tile.index, tile.split, vector, floatBitsToUint(sum));
}

vec4 total_of_partial_sums(const Tile tile, const uint vector) {
    vec4 total = vec4(0.0);
    [[unroll]] for (uint split = 0; split < SPLIT_K; split++) {
        total += uintBitsToFloat(load_partial(tile.index, split, vector));
    }
    return total;
}

void load_epilogue_inputs(const Tile tile, const uint band) {
    const uint column = tile.column + tile_column();
    [[unroll]] for (uint result = 0; result < BAND_STORES; result++) {
        const uint row = clamp_row(tile.row + tile_row(band, result));
        epilogue_inputs[result] = hook_load_epilogue_inputs(tile.batch, row, column);
    }
}

void store(const Tile tile, const uint band, const uint result, const vec8 values) {
    const uint row = tile.row + tile_row(band, result);
    const uint column = tile.column + tile_column();
    if (row < hook_rows()) {
        hook_store(values, epilogue_inputs[result], tile.batch, row, column);
        note_nan(band * BAND_STORES + result, values);
    }
}

void recompute_nan_results(const Tile tile) {
    const uint column = tile.column + tile_column();
    [[dont_unroll]] for (uint place = 0; place < BANDS * BAND_STORES; place++) {
        const uint result = place % BAND_STORES;
        const uint row = tile.row + tile_row(place / BAND_STORES, result);
        if (has_result(result) && row < hook_rows() && is_nan_result(place)) {
            const vec8 values = sum_unmerged(tile.batch, row, column);
            hook_store(
                values, hook_load_epilogue_inputs(tile.batch, row, column),
                tile.batch, row, column);
        }
    }
}

// Reduces the slices of one band, and stores the result or, with split-K, a partial sum.
void finish_band(const Tile tile, const uint band) {
    barrier();
    const uint first_row = slice * BAND_ROWS + subgroup_m * SUBGROUP_BAND_ROWS;
    [[unroll]] for (uint i = 0; i < BAND_FRAGMENTS; i++) {
        [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
            const uint column = subgroup_n * SUBGROUP_N + j * FRAGMENT_N;
            const uint start = (first_row + i * FRAGMENT_M) * BAND_PITCH + column / 4;
            coopMatStore(
                sums[band * BAND_FRAGMENTS + i][j], shared_tiles, start, BAND_PITCH, ROW_MAJOR);
        }
    }
    barrier();
    [[unroll]] for (uint result = 0; result < BAND_STORES; result++) {
        if (has_result(result)) {
            const uint start = band_row(result) * BAND_PITCH + tile_column() / 4;
            vec8 values = read_vec8(start);
            [[unroll]] for (uint other = 1; other < K_SLICES; other++) {
                values += read_vec8(start + other * BAND_ROWS * BAND_PITCH);
            }
            if (SPLIT_K == 1) {
                store(tile, band, result, values);
            } else {
                store_partial_sum(tile, partial_sum_place(band, result, 0), values[0]);
                store_partial_sum(tile, partial_sum_place(band, result, 1), values[1]);
            }
        }
    }
}

void reduce_split_k(const Tile tile, const uint band) {
    vec8 totals[BAND_STORES];
    [[unroll]] for (uint result = 0; result < BAND_STORES; result++) {
        if (has_result(result)) {
            totals[result][0] = total_of_partial_sums(tile, partial_sum_place(band, result, 0));
            totals[result][1] = total_of_partial_sums(tile, partial_sum_place(band, result, 1));
        }
    }
    [[unroll]] for (uint result = 0; result < BAND_STORES; result++) {
        if (has_result(result)) {
            store(tile, band, result, totals[result]);
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const Tile tile = locate_tile(workgroup);
    if (tile.is_padding) {
        return;
    }
    subgroup_n = gl_SubgroupID % SUBGROUPS_N;
    subgroup_m = gl_SubgroupID / SUBGROUPS_N % SUBGROUPS_M;
    slice = K_SLICES == 1 ? 0 : gl_SubgroupID / (SUBGROUPS_N * SUBGROUPS_M);
    [[unroll]] for (uint sum = 0; sum < FRAGMENTS_M * FRAGMENTS_N; sum++) {
        sums[sum / FRAGMENTS_N][sum % FRAGMENTS_N] = AccumulatorFragment(0.0);
    }

    load_to_registers(tile, tile.depth);
    // A tile of one band is small enough to spare the registers for the whole loop.
    if (BANDS == 1) {
        load_epilogue_inputs(tile, 0);
    }
    [[dont_unroll]] for (uint step = 1; step <= tile.steps; step++) {
        const uint stage = step % STAGES * STAGE_VECTORS;
        store_to_shared(stage);
        barrier();
        if (step < tile.steps) {
            load_to_registers(tile, tile.depth + step * TILE_K);
        }
        multiply(stage);
        if (STAGES == 1 && step < tile.steps) {
            barrier();
        }
    }

    [[unroll]] for (uint band = 0; band < BANDS; band++) {
        if (BANDS > 1 && SPLIT_K == 1) {
            load_epilogue_inputs(tile, band);
        }
        finish_band(tile, band);
    }
    if (SPLIT_K > 1 && arrives_last(tile.index)) {
        [[unroll]] for (uint band = 0; band < BANDS; band++) {
            if (BANDS > 1) {
                load_epilogue_inputs(tile, band);
            }
            reduce_split_k(tile, band);
        }
    }
    if (has_nan_results()) {
        recompute_nan_results(tile);
    }
}
