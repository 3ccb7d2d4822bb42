// GEMM on cooperative matrices with weights that are prepacked in fragment order.
//
// The fragment layout is known, so weights go from memory straight into fragments, 16 bytes an
// invocation, and accumulators go straight from fragments to the store hook. The left operand can
// do the same, and then subgroups never wait for each other. Or it is STAGED in shared memory,
// which pays when several subgroups need the same rows.
//
// QUANTIZED weights come as a unit of codes for each invocation, which it dequantises in registers
// just before it multiplies by them, as in Marlin.
//
// The shader that includes this defines the fragment types and, for them, SET_ELEMENT, `sum_bits`
// and `add_to`. An element is 16 bits: a float, or two bytes that are neighbours along K.

#include "fragment_layout.glsl"
#include "gemm.glsl"
#include "merged_groups.glsl"
#include "unit.glsl"

layout(constant_id = 7) const uint SUBGROUPS_M = 1;
layout(constant_id = 8) const uint SUBGROUPS_N = 1;
// Sliced-K: the subgroups that divide the K of a step, and add up their accumulators at the end.
layout(constant_id = 9) const uint K_SLICES = 1;
layout(constant_id = 10) const bool STAGED = false;
// Whether loads that go straight into fragments are issued a step ahead. That double-buffers them
// in registers; without it, other subgroups must hide the latency.
layout(constant_id = 11) const bool PREFETCH = false;
// Whether there are registers to spare for loading the epilogue's inputs before the main loop.
layout(constant_id = 12) const bool PRELOAD_EPILOGUE = false;
// Bits to invert in each word of the left operand, which makes unsigned bytes signed.
layout(constant_id = 13) const uint SIGN_FLIP = 0;
layout(constant_id = 15) const bool QUANTIZED = false;

// The bits of eight sums.
struct Sums {
    uvec4 words[2];
};

uvec4 hook_load_left(const uint batch, const uint row, const uint depth) { return uvec4(0); }
// Laid out as [batch][block of columns][block of depth][fragment][invocation], and padded with
// zeros.
uvec2 hook_weights() { return uvec2(0); }
Unit hook_load_unit(const uint batch, const uint column, const uint block, const uint octet) {
    Unit unset;
    return unset;
}
// The weights of a unit, as this invocation's part of each right fragment.
Unit hook_dequantize(const Unit codes) { return codes; }
EpilogueInputs hook_load_epilogue_inputs(const uint batch, const uint row, const uint column) {
    EpilogueInputs unset;
    return unset;
}
void hook_store(
    const Sums values, const EpilogueInputs inputs,
    const uint batch, const uint row, const uint column
) {}

layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Weights {
    uvec4 vectors[];
};
// The same, for loads that a compiler must not put off because it knows that they could wait.
layout(buffer_reference, std430, buffer_reference_align = 16) buffer PinnedWeights {
    uvec4 vectors[];
};

// The blocks of depth that each slice takes in a step.
const uint BLOCKS = TILE_K / K_SLICES / BLOCK;
const uint SUBGROUP_M = TILE_M / SUBGROUPS_M;
const uint FRAGMENTS_M = SUBGROUP_M / FRAGMENT_M;
const uint INVOCATION_ROWS = SUBGROUP_M / INVOCATIONS_M;
const uint BLOCKS_N = TILE_N / SUBGROUPS_N / BLOCK;
const uint FRAGMENTS_N = BLOCKS_N * BLOCK_FRAGMENTS;
const uint BLOCK_LOADS = BLOCK_FRAGMENTS * BLOCK_FRAGMENTS;

const uint ROW_VECTORS = TILE_K / 8;
const uint STAGE_SPACING = STAGED ? THREADS / ROW_VECTORS : 1;
const uint STAGE_LOADS = STAGED ? (TILE_M + STAGE_SPACING - 1) / STAGE_SPACING : 1;
const uint STAGE_PITCH = ROW_VECTORS + 1;
const uint STAGE_VECTORS = TILE_M * STAGE_PITCH;

// An invocation ends up with SUM_VECTORS vectors of sums, of which each slice finishes RESULTS.
const uint SUM_VECTORS = INVOCATION_ROWS * BLOCKS_N;
const uint RESULTS = (SUM_VECTORS + K_SLICES - 1) / K_SLICES;
const uint RESULT_BATCH = RESULTS < 8 ? RESULTS : 8;
const uint SLICE_THREADS = THREADS / K_SLICES;

uvec4 next_stage[STAGE_LOADS];
// With PREFETCH, even and odd steps each have a set of these.
uvec4 left[2][BLOCKS][INVOCATION_ROWS];
uvec4 right[2][BLOCKS][BLOCKS_N * BLOCK_LOADS];
AccumulatorFragment sums[FRAGMENTS_M][FRAGMENTS_N];
Sums results[RESULTS];
EpilogueInputs epilogue_inputs[RESULTS];

Tile tile;
uint thread;
uint slice;
// This subgroup's first row in the tile and first column in the result; this invocation's first row
// in the tile, and its offset within a block.
uint subgroup_row;
uint first_column;
uint invocation_row;
uint invocation_start;
// This invocation's first weights in each block of columns.
uvec2 weights[BLOCKS_N];
uint unit_columns[BLOCKS_N];

uvec2 advance(const uvec2 address, const uint vectors) {
    uint carry;
    const uint low = uaddCarry(address.x, vectors * 16, carry);
    return uvec2(low, address.y + carry);
}

uint depth_of(const uint step, const uint block) {
    return tile.depth + step * TILE_K + (slice * BLOCKS + block) * BLOCK;
}

bool is_within_depth(const uint depth) {
    return hook_depth() % (TILE_K * SPLIT_K) == 0 || depth < hook_depth();
}

void set_unit(const uint set, const uint block, const uint block_n, const Unit unit) {
    [[unroll]] for (uint load = 0; load < BLOCK_LOADS; load++) {
        right[set][block][block_n * BLOCK_LOADS + load] = unit.vectors[load % 4];
    }
}

void dequantize(const uint set, const uint block) {
    [[unroll]] for (uint block_n = 0; block_n < BLOCKS_N; block_n++) {
        Unit codes;
        [[unroll]] for (uint load = 0; load < 4; load++) {
            codes.vectors[load] = right[set][block][block_n * BLOCK_LOADS + load % BLOCK_LOADS];
        }
        set_unit(set, block, block_n, hook_dequantize(codes));
    }
}

// Past the depth this repeats the last block, which is never multiplied. A branch here would make
// the compiler copy registers, and so wait for them.
void load_to_registers(const uint step, const uint set) {
    const uint last_depth = (hook_depth() - 1) / BLOCK * BLOCK;
    const bool is_exact = (STAGED || !PREFETCH) && hook_depth() % (TILE_K * SPLIT_K) == 0;
    [[unroll]] for (uint block = 0; block < BLOCKS; block++) {
        const uint depth =
            is_exact ? depth_of(step, block) : min(depth_of(step, block), last_depth);
        [[unroll]] for (uint block_n = 0; block_n < BLOCKS_N; block_n++) {
            if (QUANTIZED) {
                const uint octet = invocation_start / 8;
                set_unit(
                    set, block, block_n,
                    hook_load_unit(tile.matrix, unit_columns[block_n], depth / BLOCK, octet));
                continue;
            }
            // Blocks that are known to follow each other share one address.
            const uint block_offset = is_exact ? block : 0;
            const uvec2 source =
                advance(weights[block_n], (depth - block_offset * BLOCK) * (BLOCK / 8));
            [[unroll]] for (uint load = 0; load < BLOCK_LOADS; load++) {
                const uint vector = (block_offset * BLOCK_LOADS + load) * SUBGROUP_SIZE;
                right[set][block][block_n * BLOCK_LOADS + load] = STAGED && PREFETCH
                    ? PinnedWeights(source).vectors[vector]
                    : Weights(source).vectors[vector];
            }
        }
        if (!STAGED) {
            [[unroll]] for (uint row = 0; row < INVOCATION_ROWS; row++) {
                const uint source = clamp_row(tile.row + invocation_row + row * INVOCATIONS_M);
                left[set][block][row] =
                    hook_load_left(tile.batch, source, depth + invocation_start);
            }
        }
    }
}

// A thread loads the same vector of every STAGE_SPACING-th row of a stage.
uint stage_row(const uint load) {
    return load * STAGE_SPACING + thread / ROW_VECTORS;
}

bool has_stage_row(const uint load) {
    return (load + 1) * STAGE_SPACING <= TILE_M || stage_row(load) < TILE_M;
}

void load_stage(const uint step) {
    const uint depth = tile.depth + step * TILE_K + thread % ROW_VECTORS * 8;
    [[unroll]] for (uint load = 0; load < STAGE_LOADS; load++) {
        if (has_stage_row(load)) {
            const uint row = clamp_row(tile.row + stage_row(load));
            next_stage[load] = hook_load_left(tile.batch, row, depth);
        }
    }
}

// Each pair of a vector goes where `coopMatLoad` will give it to the invocation that would have
// loaded the vector directly. This needs a COLUMN_RUN of 2.
void store_stage(const uint stage_start) {
    const uint vector = thread % ROW_VECTORS;
    const uint first_word = vector / INVOCATIONS_N * (BLOCK / 2) + vector % INVOCATIONS_N;
    [[unroll]] for (uint load = 0; load < STAGE_LOADS; load++) {
        const uint start = stage_start + stage_row(load) * STAGE_PITCH + first_word / 4;
        [[unroll]] for (uint pair = 0; pair < 4; pair++) {
            const uint word = pair * INVOCATIONS_N;
            if (has_stage_row(load)) {
                shared_tiles[start + word / 4][first_word % 4 + word % 4] =
                    next_stage[load][pair] ^ SIGN_FLIP;
            }
        }
    }
}

LeftFragment left_fragment(
    const uint stage_start, const uint set, const uint block, const uint i, const uint fragment_k
) {
    LeftFragment fragment = LeftFragment(0);
    if (STAGED) {
        const uint depth = (slice * BLOCKS + block) * BLOCK + fragment_k * FRAGMENT_K;
        const uint start = stage_start + (subgroup_row + i * FRAGMENT_M) * STAGE_PITCH + depth / 8;
        coopMatLoad(fragment, shared_tiles, start, STAGE_PITCH, ROW_MAJOR);
        return fragment;
    }
    [[unroll]] for (uint component = 0; component < 8; component++) {
        const uint slot = component / COLUMN_SLOTS;
        const uint column = component % COLUMN_SLOTS;
        const uvec4 halves = left[set][block][i * ROW_SLOTS + slot] ^ SIGN_FLIP;
        SET_ELEMENT(fragment, element_at(slot, column), halves, fragment_k * COLUMN_SLOTS + column);
    }
    return fragment;
}

void multiply(const uint stage_start, const uint set, const uint block) {
    if (QUANTIZED) {
        dequantize(set, block);
    }
    [[unroll]] for (uint fragment_k = 0; fragment_k < BLOCK_FRAGMENTS; fragment_k++) {
        [[unroll]] for (uint i = 0; i < FRAGMENTS_M; i++) {
            const LeftFragment operand = left_fragment(stage_start, set, block, i, fragment_k);
            [[unroll]] for (uint j = 0; j < FRAGMENTS_N; j++) {
                const uint load =
                    j / BLOCK_FRAGMENTS * BLOCK_LOADS + fragment_k * BLOCK_FRAGMENTS
                    + j % BLOCK_FRAGMENTS;
                RightFragment weight = RightFragment(0);
                [[unroll]] for (uint component = 0; component < 8; component++) {
                    SET_ELEMENT(weight, component, right[set][block][load], component);
                }
                sums[i][j] = coopMatMulAdd(operand, weight, sums[i][j]);
            }
        }
    }
}

// Hardware may be able to wait only for all of a thread's loads at once. So all prefetches are
// issued together, right after the wait for the previous ones.
void mainloop_step(const uint step, const uint set) {
    if (!PREFETCH) {
        load_to_registers(step, set);
    }
    // Double buffering makes one barrier a step enough.
    const uint stage_start = (PREFETCH ? set : step % 2) * STAGE_VECTORS;
    if (STAGED) {
        store_stage(stage_start);
        if (PREFETCH) {
            barrier();
        }
        if (tile.steps > 1 && (PREFETCH || step + 1 < tile.steps)) {
            load_stage(PREFETCH ? min(step + 1, tile.steps - 1) : step + 1);
        }
    }
    if (PREFETCH && tile.steps > 1) {
        load_to_registers(min(step + 1, tile.steps - 1), 1 - set);
    }
    if (STAGED && !PREFETCH) {
        barrier();
    }
    [[unroll]] for (uint block = 0; block < BLOCKS; block++) {
        if (is_within_depth(depth_of(step, block))) {
            multiply(stage_start, set, block);
        }
    }
}

Sums sums_of(const uint vector) {
    const uint row = vector / BLOCKS_N;
    Sums values;
    [[unroll]] for (uint slot = 0; slot < 8; slot++) {
        const uint j = vector % BLOCKS_N * BLOCK_FRAGMENTS + slot / COLUMN_SLOTS;
        const uint element = element_at(row % ROW_SLOTS, slot % COLUMN_SLOTS);
        // Weights are packed so that the columns of one invocation's right fragments are neighbours.
        const uint column = slot % COLUMN_RUN * (8 / COLUMN_RUN) + slot / COLUMN_RUN;
        values.words[column / 4][column % 4] = sum_bits(sums[row / ROW_SLOTS][j][element]);
    }
    return values;
}

uint vector_of(const uint result) {
    return result * K_SLICES + slice;
}

bool has_result(const uint result) {
    return (result + 1) * K_SLICES <= SUM_VECTORS || vector_of(result) < SUM_VECTORS;
}

// Rows past the last have repeated its sums, so they can repeat its stores too. Branching around
// them would keep the compiler from sharing work among an invocation's vectors.
uint result_row(const uint result) {
    return clamp_row(tile.row + invocation_row + vector_of(result) / BLOCKS_N * INVOCATIONS_M);
}

uint result_column(const uint result) {
    return first_column + vector_of(result) % BLOCKS_N * BLOCK + invocation_start;
}

void load_epilogue_inputs(const uint result) {
    if (has_result(result)) {
        epilogue_inputs[result] =
            hook_load_epilogue_inputs(tile.batch, result_row(result), result_column(result));
    }
}

void reduce_k_slices() {
    if (STAGED) {
        barrier();
    }
    [[unroll]] for (uint vector = 0; vector < SUM_VECTORS; vector++) {
        const Sums values = sums_of(vector);
        shared_tiles[2 * vector * THREADS + thread] = values.words[0];
        shared_tiles[(2 * vector + 1) * THREADS + thread] = values.words[1];
    }
    barrier();
    [[unroll]] for (uint result = 0; result < RESULTS; result++) {
        results[result] = Sums(uvec4[2](uvec4(0), uvec4(0)));
        if (has_result(result)) {
            const uint start = 2 * vector_of(result) * THREADS + thread % SLICE_THREADS;
            [[unroll]] for (uint other = 0; other < THREADS; other += SLICE_THREADS) {
                add_to(results[result].words[0], shared_tiles[start + other]);
                add_to(results[result].words[1], shared_tiles[start + THREADS + other]);
            }
        }
    }
}

// True for the workgroup that is to store the tile.
bool reduce_split_k() {
    [[unroll]] for (uint part = 0; part < 2 * RESULTS; part++) {
        const uint vector = (2 * vector_of(part / 2) + part % 2) * SLICE_THREADS;
        if (has_result(part / 2)) {
            const uvec4 words = results[part / 2].words[part % 2];
            store_partial(tile.index, tile.split, vector + thread % SLICE_THREADS, words);
        }
    }
    if (!arrives_last(tile.index)) {
        return false;
    }
    [[unroll]] for (uint part = 0; part < 2 * RESULTS; part++) {
        const uint vector = (2 * vector_of(part / 2) + part % 2) * SLICE_THREADS;
        if (has_result(part / 2)) {
            uvec4 total = uvec4(0);
            [[unroll]] for (uint split = 0; split < SPLIT_K; split++) {
                add_to(total, load_partial(tile.index, split, vector + thread % SLICE_THREADS));
            }
            results[part / 2].words[part % 2] = total;
        }
    }
    return true;
}

void store_results() {
    [[unroll]] for (uint first = 0; first < RESULTS; first += RESULT_BATCH) {
        const uint end = min(first + RESULT_BATCH, RESULTS);
        [[unroll]] for (uint result = first; result < end; result++) {
            if (!PRELOAD_EPILOGUE) {
                load_epilogue_inputs(result);
            }
        }
        [[unroll]] for (uint result = first; result < end; result++) {
            const uint row = result_row(result);
            if (has_result(result)) {
                hook_store(
                    results[result], epilogue_inputs[result],
                    tile.batch, row, result_column(result));
                const uvec4 words[2] = results[result].words;
                note_nan(result, vec8(uintBitsToFloat(words[0]), uintBitsToFloat(words[1])));
            }
        }
    }
}

void recompute_nan_results() {
    [[dont_unroll]] for (uint result = 0; result < RESULTS; result++) {
        if (has_result(result) && is_nan_result(result)) {
            const uint row = result_row(result);
            const uint column = result_column(result);
            const vec8 recomputed = sum_unmerged(tile.batch, row, column);
            const Sums values =
                Sums(uvec4[2](floatBitsToUint(recomputed[0]), floatBitsToUint(recomputed[1])));
            hook_store(
                values, hook_load_epilogue_inputs(tile.batch, row, column),
                tile.batch, row, column);
        }
    }
}

void locate_invocation() {
    const uint invocation = gl_SubgroupInvocationID;
    const uint subgroup_n = gl_SubgroupID % SUBGROUPS_N;
    const uint subgroup_m = gl_SubgroupID / SUBGROUPS_N % SUBGROUPS_M;
    thread = gl_SubgroupID * SUBGROUP_SIZE + invocation;
    slice = K_SLICES == 1 ? 0 : gl_SubgroupID / (SUBGROUPS_N * SUBGROUPS_M);
    subgroup_row = subgroup_m * SUBGROUP_M;
    invocation_row = subgroup_row + invocation / INVOCATIONS_N;
    invocation_start = invocation % INVOCATIONS_N * 8;
    first_column = tile.column + subgroup_n * BLOCKS_N * BLOCK;

    const uint blocks = divide_up(hook_columns(), BLOCK);
    const uint vectors = divide_up(hook_depth(), BLOCK) * BLOCK_LOADS * SUBGROUP_SIZE;
    [[unroll]] for (uint block_n = 0; block_n < BLOCKS_N; block_n++) {
        const uint block = min(first_column / BLOCK + block_n, blocks - 1);
        weights[block_n] =
            advance(hook_weights(), (tile.matrix * blocks + block) * vectors + invocation);
        unit_columns[block_n] = block * BLOCK + invocation / INVOCATIONS_N * 4;
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    tile = locate_tile(workgroup);
    if (tile.is_padding) {
        return;
    }
    locate_invocation();
    [[unroll]] for (uint sum = 0; sum < FRAGMENTS_M * FRAGMENTS_N; sum++) {
        sums[sum / FRAGMENTS_N][sum % FRAGMENTS_N] = AccumulatorFragment(0);
    }

    if (STAGED) {
        load_stage(0);
    }
    if (PREFETCH) {
        load_to_registers(0, 0);
    }
    if (PRELOAD_EPILOGUE) {
        [[unroll]] for (uint result = 0; result < RESULTS; result++) {
            load_epilogue_inputs(result);
        }
    }
    // The grid has one layer. Not knowing the count, a compiler cannot flatten a short loop and
    // then put off each load until it is needed.
    const uint steps = tile.steps + (PREFETCH ? gl_WorkGroupID.z : 0);
    [[dont_unroll]] for (uint step = 0; step < steps; step += PREFETCH ? 2 : 1) {
        mainloop_step(step, 0);
        if (PREFETCH && tile.steps > 1 && (tile.steps % 2 == 0 || step + 1 < steps)) {
            mainloop_step(step + 1, 1);
        }
    }

    if (K_SLICES > 1) {
        reduce_k_slices();
    } else {
        [[unroll]] for (uint result = 0; result < RESULTS; result++) {
            results[result] = sums_of(result);
        }
    }
    if (SPLIT_K == 1 || reduce_split_k()) {
        store_results();
    }
    if (has_nan_results()) {
        recompute_nan_results();
    }
}
