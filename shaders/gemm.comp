#version 460

// GEMM without matrix units (SIMT), in f32 or wrapping 32-bit integers, for any device.
//
// Operand tiles pass through shared memory, and are prefetched into registers one step ahead so
// that loads overlap arithmetic. A thread accumulates THREAD_M rows by THREAD_VECTORS vectors of
// four columns, both interleaved with its neighbours' so that shared reads are broadcast or free of
// bank conflicts. A small tile uses sliced-K: K_SLICES sets of threads divide the K of each step.

#include "kernel.glsl"
#include "gemm.glsl"
#include "multiply_add.glsl"

// Whether the right hook's vectors run along the depth. If not, they run along the columns.
layout(constant_id = 5) const bool RIGHT_ALONG_DEPTH = true;
layout(constant_id = 7) const uint THREAD_M = 4;
layout(constant_id = 8) const uint THREAD_VECTORS = 1;
layout(constant_id = 9) const uint K_SLICES = 1;

// Operands are loaded as memory packs them, and widened to four words only as they are stored to
// shared memory: widening them at once would wait for the loads. With dot products, K counts words
// of four bytes.
uvec4 hook_load_left(const uint batch, const uint row, const uint depth) { return uvec4(0); }
// At (column, depth) if RIGHT_ALONG_DEPTH, else at (depth, column).
uvec4 hook_load_right(const uint batch, const uint outer, const uint inner) { return uvec4(0); }
uvec4 hook_widen_left(const uvec4 loaded) { return loaded; }
uvec4 hook_widen_right(const uvec4 loaded) { return loaded; }
void hook_store(const uvec4 values, const uint batch, const uint row, const uint column) {}

const uint DEPTH_VECTORS = TILE_K / 4;
const uint COLUMN_VECTORS = TILE_N / 4;
const uint THREADS_N = COLUMN_VECTORS / THREAD_VECTORS;
const uint THREADS_M = TILE_M / THREAD_M;

const uint LEFT_VECTORS = TILE_M * DEPTH_VECTORS;
const uint RIGHT_VECTORS = TILE_N * DEPTH_VECTORS;
const uint LEFT_LOADS = (LEFT_VECTORS + THREADS - 1) / THREADS;
const uint RIGHT_LOADS = (RIGHT_VECTORS + THREADS - 1) / THREADS;
// An odd pitch spreads neighbouring rows over all banks.
const uint PITCH = DEPTH_VECTORS + 1;

const uint RIGHT_START = TILE_M * PITCH;
const uint OPERAND_VECTORS = RIGHT_START + TILE_N * PITCH;

// A thread ends up with SUMS vectors of sums, of which each slice finishes RESULTS.
const uint SUMS = THREAD_M * THREAD_VECTORS;
const uint RESULTS = (SUMS + K_SLICES - 1) / K_SLICES;
const uint SLICE_THREADS = THREADS / K_SLICES;
const uint SLICE_VECTORS = DEPTH_VECTORS / K_SLICES;
const uint REDUCED_VECTORS = K_SLICES > 1 ? SUMS * THREADS : 0;

// The left tile and the right; in the end, the sums of the slices.
shared uvec4 shared_tiles[OPERAND_VECTORS > REDUCED_VECTORS ? OPERAND_VECTORS : REDUCED_VECTORS];

uvec4 next_left[LEFT_LOADS];
uvec4 next_right[RIGHT_LOADS];
uvec4 sums[THREAD_M][THREAD_VECTORS];
uvec4 results[RESULTS];

// This thread's slice, and its number there.
uint slice;
uint member;

void load_to_registers(const Tile tile, const uint first_depth) {
    [[unroll]] for (uint load = 0; load < LEFT_LOADS; load++) {
        const uint vector = load * THREADS + gl_LocalInvocationIndex;
        const uint row = clamp_row(tile.row + vector / DEPTH_VECTORS);
        const uint depth = first_depth + vector % DEPTH_VECTORS * 4;
        if (LEFT_VECTORS % THREADS == 0 || vector < LEFT_VECTORS) {
            next_left[load] = hook_load_left(tile.batch, row, depth);
        }
    }
    [[unroll]] for (uint load = 0; load < RIGHT_LOADS; load++) {
        const uint vector = load * THREADS + gl_LocalInvocationIndex;
        const uvec2 at = RIGHT_ALONG_DEPTH
            ? uvec2(clamp_column(tile.column + vector / DEPTH_VECTORS),
                    first_depth + vector % DEPTH_VECTORS * 4)
            : uvec2(first_depth + vector / COLUMN_VECTORS,
                    tile.column + vector % COLUMN_VECTORS * 4);
        if (RIGHT_VECTORS % THREADS == 0 || vector < RIGHT_VECTORS) {
            next_right[load] = hook_load_right(tile.matrix, at.x, at.y);
        }
    }
}

// Where a column starts when the right tile runs along the depth. The four columns of a vector are
// kept apart, so that neighbouring threads read neighbouring rows of the tile.
uint right_column_start(const uint column_vector, const uint component) {
    return (component * COLUMN_VECTORS + column_vector) * PITCH;
}

void store_to_shared() {
    [[unroll]] for (uint load = 0; load < LEFT_LOADS; load++) {
        const uint vector = load * THREADS + gl_LocalInvocationIndex;
        if (LEFT_VECTORS % THREADS == 0 || vector < LEFT_VECTORS) {
            shared_tiles[vector / DEPTH_VECTORS * PITCH + vector % DEPTH_VECTORS] =
                hook_widen_left(next_left[load]);
        }
    }
    [[unroll]] for (uint load = 0; load < RIGHT_LOADS; load++) {
        const uint vector = load * THREADS + gl_LocalInvocationIndex;
        const uint column = vector / DEPTH_VECTORS;
        const uint place = RIGHT_ALONG_DEPTH
            ? right_column_start(column / 4, column % 4) + vector % DEPTH_VECTORS
            : vector;
        if (RIGHT_VECTORS % THREADS == 0 || vector < RIGHT_VECTORS) {
            shared_tiles[RIGHT_START + place] = hook_widen_right(next_right[load]);
        }
    }
}

void multiply(const uint thread_m, const uint thread_n) {
    [[unroll]] for (uint step = 0; step < SLICE_VECTORS; step++) {
        const uint depth_vector = slice * SLICE_VECTORS + step;
        // blocks[vector][depth] holds four columns.
        uvec4 blocks[THREAD_VECTORS][4];
        [[unroll]] for (uint vector = 0; vector < THREAD_VECTORS; vector++) {
            const uint column_vector = vector * THREADS_N + thread_n;
            uvec4 block[4];
            [[unroll]] for (uint component = 0; component < 4; component++) {
                block[component] = shared_tiles[RIGHT_START + (RIGHT_ALONG_DEPTH
                    ? right_column_start(column_vector, component) + depth_vector
                    : (depth_vector * 4 + component) * COLUMN_VECTORS + column_vector)];
            }
            [[unroll]] for (uint depth = 0; depth < 4; depth++) {
                blocks[vector][depth] = RIGHT_ALONG_DEPTH
                    ? uvec4(block[0][depth], block[1][depth], block[2][depth], block[3][depth])
                    : block[depth];
            }
        }
        [[unroll]] for (uint row = 0; row < THREAD_M; row++) {
            const uvec4 left = shared_tiles[(row * THREADS_M + thread_m) * PITCH + depth_vector];
            [[unroll]] for (uint vector = 0; vector < THREAD_VECTORS; vector++) {
                [[unroll]] for (uint depth = 0; depth < 4; depth++) {
                    sums[row][vector] =
                        multiply_add(uvec4(left[depth]), blocks[vector][depth], sums[row][vector]);
                }
            }
        }
    }
}

uint sum_of(const uint result) {
    return result * K_SLICES + slice;
}

bool has_result(const uint result) {
    return (result + 1) * K_SLICES <= SUMS || sum_of(result) < SUMS;
}

void reduce_k_slices() {
    [[unroll]] for (uint sum = 0; sum < SUMS; sum++) {
        const uvec4 values = sums[sum / THREAD_VECTORS][sum % THREAD_VECTORS];
        if (K_SLICES == 1) {
            results[sum] = values;
        } else {
            shared_tiles[sum * THREADS + gl_LocalInvocationIndex] = values;
        }
    }
    if (K_SLICES > 1) {
        barrier();
        [[unroll]] for (uint result = 0; result < RESULTS; result++) {
            results[result] = uvec4(0);
            [[unroll]] for (uint other = 0; other < THREADS; other += SLICE_THREADS) {
                const uint place = min(sum_of(result), SUMS - 1) * THREADS + other + member;
                results[result] = add(results[result], shared_tiles[place]);
            }
        }
    }
}

// True for the workgroup that is to store the tile.
bool reduce_split_k(const Tile tile) {
    [[unroll]] for (uint result = 0; result < RESULTS; result++) {
        if (has_result(result)) {
            const uint vector = sum_of(result) * SLICE_THREADS + member;
            store_partial(tile.index, tile.split, vector, results[result]);
        }
    }
    if (!arrives_last(tile.index)) {
        return false;
    }
    [[unroll]] for (uint result = 0; result < RESULTS; result++) {
        if (has_result(result)) {
            const uint vector = sum_of(result) * SLICE_THREADS + member;
            results[result] = uvec4(0);
            [[unroll]] for (uint split = 0; split < SPLIT_K; split++) {
                results[result] = add(results[result], load_partial(tile.index, split, vector));
            }
        }
    }
    return true;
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
    slice = K_SLICES == 1 ? 0 : gl_LocalInvocationIndex / SLICE_THREADS;
    member = gl_LocalInvocationIndex % SLICE_THREADS;
    const uint thread_m = member / THREADS_N;
    const uint thread_n = member % THREADS_N;
    [[unroll]] for (uint sum = 0; sum < SUMS; sum++) {
        sums[sum / THREAD_VECTORS][sum % THREAD_VECTORS] = uvec4(0);
    }

    load_to_registers(tile, tile.depth);
    [[dont_unroll]] for (uint step = 1; step <= tile.steps; step++) {
        store_to_shared();
        barrier();
        if (step < tile.steps) {
            load_to_registers(tile, tile.depth + step * TILE_K);
        }
        multiply(thread_m, thread_n);
        barrier();
    }

    reduce_k_slices();
    if (SPLIT_K > 1 && !reduce_split_k(tile)) {
        return;
    }
    [[unroll]] for (uint result = 0; result < RESULTS; result++) {
        const uint row = tile.row + sum_of(result) / THREAD_VECTORS * THREADS_M + thread_m;
        const uint column =
            tile.column + (sum_of(result) % THREAD_VECTORS * THREADS_N + thread_n) * 4;
        if (has_result(result) && row < hook_rows()) {
            hook_store(results[result], tile.batch, row, column);
        }
    }
}
