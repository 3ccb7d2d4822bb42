#version 460

// Flash attention on cooperative matrices whose fragment layout is known, so that the online
// softmax stays in registers, as in FlashAttention-2.
//
// A subgroup takes one fragment's rows of queries and one slice of each tile of keys. Slices keep
// their own maxima and sums, and are merged as the result passes through shared memory. With few
// queries, as in decode, the slices keep a workgroup busy.

#extension GL_KHR_shader_subgroup_shuffle : require

#include "kernel.glsl"
#include "coopmat.glsl"
#include "fragment_layout.glsl"
#include "flash_attention.glsl"
#define MERGED_VECTORS 2
#include "split_kv.glsl"

#define KvVector uvec4
const uint KV_WIDTH = 8;
// Keys are permuted so that an invocation's scores are for eight consecutive keys.
#define key_in_row(row) permuted_column(row)
#include "kv_prefetch.glsl"

// Whether the queries stay in registers, which leaves all of shared memory to the keys and values.
layout(constant_id = 6) const bool QUERIES_IN_REGISTERS = false;

uvec4 hook_load_query(const uint head, const uint query, const uint depth) { return uvec4(0); }
// The second is the same but faster, and right only if symbolic sizes leave no misalignment.
uvec4 hook_load_mask(const uint head, const uint query, const uint key) { return uvec4(0); }
uvec4 hook_load_aligned_mask(const uint head, const uint query, const uint key) { return uvec4(0); }
uint hook_mask_misalignment() { return 0; }
void hook_store(const vec8 values, const uint head, const uint query, const uint column) {}

const uint SUBGROUPS_M = TILE_QUERIES / FRAGMENT_M;
const uint KV_SLICES = THREADS / SUBGROUP_SIZE / SUBGROUPS_M;
const uint SLICE_KEYS = TILE_KEYS / KV_SLICES;
const uint KEY_BLOCKS = SLICE_KEYS / BLOCK;
const uint KEY_FRAGMENTS = SLICE_KEYS / FRAGMENT_N;
const uint QK_FRAGMENTS = QK_HEAD_SIZE / FRAGMENT_K;
const uint V_FRAGMENTS = V_HEAD_SIZE / FRAGMENT_N;
const uint QUERY_LOADS = (TILE_QUERIES * QK_VECTORS + THREADS - 1) / THREADS;

// Shared memory holds the keys, the values and the queries. In the end it holds the sums of each
// slice instead, with a row's maximum and sum in its padding.
const uint KEY_PITCH = QK_VECTORS + 1;
const uint VALUE_PITCH = V_VECTORS + 1;
const uint VALUE_START = TILE_KEYS * KEY_PITCH;
const uint QUERY_START = QUERIES_IN_REGISTERS ? 0 : VALUE_START + TILE_KEYS * VALUE_PITCH;
const uint RESULT_PITCH = V_HEAD_SIZE / 4 + 1;

uvec4 mask[ROW_SLOTS][KEY_BLOCKS];
LeftFragment queries[QK_FRAGMENTS];
AccumulatorFragment scores[KEY_FRAGMENTS];
AccumulatorFragment sums[V_FRAGMENTS];
// For each of this invocation's rows: its greatest score, and the invocation's share of its sum.
float maxima[ROW_SLOTS];
float row_sums[ROW_SLOTS];

uint slice;
// This subgroup's first row in the tile, and this invocation's first row and first key.
uint subgroup_row;
uint invocation_row;
uint invocation_key;

void load_query_fragment(const uint i) {
    const uint start = QUERY_START + subgroup_row * KEY_PITCH + i * FRAGMENT_K / 8;
    coopMatLoad(queries[i], shared_tiles, start, KEY_PITCH, ROW_MAJOR);
}

void load_queries() {
    [[unroll]] for (uint load = 0; load < QUERY_LOADS; load++) {
        const uint row = vector_of(load) / QK_VECTORS;
        const uint vector = vector_of(load) % QK_VECTORS;
        const uvec4 loaded = hook_load_query(head, clamp_query(first_query + row), vector * 8);
        if (has_vector(load, TILE_QUERIES * QK_VECTORS)) {
            shared_tiles[QUERY_START + row * KEY_PITCH + vector] = loaded;
        }
    }
    if (QUERIES_IN_REGISTERS) {
        barrier();
        [[unroll]] for (uint i = 0; i < QK_FRAGMENTS; i++) {
            load_query_fragment(i);
        }
        barrier();
    }
}

void store_to_shared() {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint vector = vector_of(load);
        if (has_vector(load, TILE_KEYS * QK_VECTORS)) {
            shared_tiles[vector / QK_VECTORS * KEY_PITCH + vector % QK_VECTORS] =
                prefetched_key(load);
        }
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        const uint vector = vector_of(load);
        if (has_vector(load, TILE_KEYS * V_VECTORS)) {
            const uint place = vector / V_VECTORS * VALUE_PITCH + vector % V_VECTORS;
            shared_tiles[VALUE_START + place] = prefetched_value(load);
        }
    }
}

void load_mask(const uint first_key, const bool is_aligned) {
    [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
        const uint query = clamp_query(first_query + invocation_row + slot * INVOCATIONS_M);
        [[unroll]] for (uint block = 0; block < KEY_BLOCKS; block++) {
            const uint key = first_key + invocation_key + block * BLOCK;
            mask[slot][block] = is_aligned
                ? hook_load_aligned_mask(head, query, key)
                : hook_load_mask(head, query, key);
        }
    }
}

void compute_products() {
    [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
        scores[j] = AccumulatorFragment(0.0);
    }
    [[unroll]] for (uint i = 0; i < QK_FRAGMENTS; i++) {
        if (!QUERIES_IN_REGISTERS) {
            load_query_fragment(i);
        }
        const uint depth = i * FRAGMENT_K / 8;
        [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
            RightFragment keys;
            const uint key = slice * SLICE_KEYS + j * FRAGMENT_N;
            coopMatLoad(keys, shared_tiles, key * KEY_PITCH + depth, KEY_PITCH, COLUMN_MAJOR);
            scores[j] = coopMatMulAdd(queries[i], keys, scores[j]);
        }
    }
}

void compute_scores(const uint first_key) {
    compute_products();
    [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
        [[unroll]] for (uint index = 0; index < 8 * KEY_BLOCKS; index++) {
            const uint j = index / COLUMN_SLOTS;
            const uint element = element_at(slot, index % COLUMN_SLOTS);
            const float masking = float(half_of(mask[slot][index / 8], index % 8));
            scores[j][element] = score_of(scores[j][element], masking);
        }
    }
    const uint slice_key = first_key + slice * SLICE_KEYS;
    [[dont_flatten]] if (!sees_all(first_query + subgroup_row, FRAGMENT_M, slice_key, SLICE_KEYS)) {
        [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
            const uvec2 seen = keys_seen_by(first_query + invocation_row + slot * INVOCATIONS_M);
            [[unroll]] for (uint index = 0; index < 8 * KEY_BLOCKS; index++) {
                const uint j = index / COLUMN_SLOTS;
                const uint element = element_at(slot, index % COLUMN_SLOTS);
                const uint key = first_key + invocation_key + index / 8 * BLOCK + index % 8;
                scores[j][element] = is_within(seen, key) ? scores[j][element] : NEGATIVE_INFINITY;
            }
        }
    }
}

// Turns the scores of one of this invocation's rows into probabilities, and rescales what earlier
// tiles accumulated. It does not use `exp2`, for which a mask of the lowest bf16 would overflow.
void online_softmax(const uint slot) {
    float maximum = maxima[slot];
    [[unroll]] for (uint index = 0; index < 8 * KEY_BLOCKS; index++) {
        const uint element = element_at(slot, index % COLUMN_SLOTS);
        maximum = max(maximum, scores[index / COLUMN_SLOTS][element]);
    }
    [[unroll]] for (uint distance = 1; distance < INVOCATIONS_N; distance *= 2) {
        maximum = max(maximum, subgroupShuffleXor(maximum, distance));
    }

    const float rescale = exp(maxima[slot] - maximum);
    maxima[slot] = maximum;
    row_sums[slot] *= rescale;
    [[unroll]] for (uint index = 0; index < 8 * KEY_BLOCKS; index++) {
        const uint element = element_at(slot, index % COLUMN_SLOTS);
        const float probability = exp(scores[index / COLUMN_SLOTS][element] - maximum);
        scores[index / COLUMN_SLOTS][element] = probability;
        row_sums[slot] += probability;
    }
    [[unroll]] for (uint index = 0; index < COLUMN_SLOTS * V_FRAGMENTS; index++) {
        sums[index / COLUMN_SLOTS][element_at(slot, index % COLUMN_SLOTS)] *= rescale;
    }
}

void accumulate_values() {
    [[unroll]] for (uint i = 0; i < KEY_FRAGMENTS; i++) {
        LeftFragment probabilities = LeftFragment(0.0);
        [[unroll]] for (uint element = 0; element < 8; element++) {
            probabilities[element] = float16_t(scores[i][element]);
        }
        const uint start = VALUE_START + (slice * SLICE_KEYS + i * FRAGMENT_K) * VALUE_PITCH;
        [[unroll]] for (uint j = 0; j < V_FRAGMENTS; j++) {
            RightFragment values;
            coopMatLoad(values, shared_tiles, start + j * FRAGMENT_N / 8, VALUE_PITCH, ROW_MAJOR);
            sums[j] = coopMatMulAdd(probabilities, values, sums[j]);
        }
    }
}

uint result_start(const uint kv_slice, const uint row) {
    return (kv_slice * TILE_QUERIES + row) * RESULT_PITCH;
}

void store_slice() {
    [[unroll]] for (uint j = 0; j < V_FRAGMENTS; j++) {
        const uint start = result_start(slice, subgroup_row) + j * FRAGMENT_N / 4;
        coopMatStore(sums[j], shared_tiles, start, RESULT_PITCH, ROW_MAJOR);
    }
    [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
        [[unroll]] for (uint distance = 1; distance < INVOCATIONS_N; distance *= 2) {
            row_sums[slot] += subgroupShuffleXor(row_sums[slot], distance);
        }
        if (gl_SubgroupInvocationID % INVOCATIONS_N == 0) {
            const uint padding = result_start(slice, invocation_row + slot * INVOCATIONS_M + 1) - 1;
            shared_tiles[padding] = floatBitsToUint(vec4(maxima[slot], row_sums[slot], 0.0, 0.0));
        }
    }
}

void merge_slices(const uint workgroup, const uint row, const uint column) {
    vec2 statistics[KV_SLICES];
    float maximum = INITIAL_MAXIMUM;
    [[unroll]] for (uint other = 0; other < KV_SLICES; other++) {
        statistics[other] = uintBitsToFloat(shared_tiles[result_start(other, row + 1) - 1].xy);
        maximum = max(maximum, statistics[other].x);
    }
    vec8 sum = vec8(0.0);
    float row_sum = 0.0;
    [[unroll]] for (uint other = 0; other < KV_SLICES; other++) {
        const float rescale = KV_SLICES == 1 ? 1.0 : exp(statistics[other].x - maximum);
        sum += read_vec8(result_start(other, row) + column / 4) * rescale;
        row_sum += statistics[other].y * rescale;
    }
    if (!is_split()) {
        const uint query = first_query + row;
        const vec8 values = vec8(
            normalized(sum[0], query, maximum, row_sum),
            normalized(sum[1], query, maximum, row_sum));
        hook_store(values, head, query, column);
    } else {
        store_partial_row(workgroup, row, column / 4, sum[0], vec2(maximum, row_sum));
        store_partial_row(workgroup, row, column / 4 + 1, sum[1], vec2(maximum, row_sum));
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    thread = gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID;
    slice = KV_SLICES == 1 ? 0 : gl_SubgroupID / SUBGROUPS_M;
    subgroup_row = gl_SubgroupID % SUBGROUPS_M * FRAGMENT_M;
    invocation_row = subgroup_row + gl_SubgroupInvocationID / INVOCATIONS_N;
    invocation_key = slice * SLICE_KEYS + gl_SubgroupInvocationID % INVOCATIONS_N * 8;
    [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
        maxima[slot] = INITIAL_MAXIMUM;
        row_sums[slot] = 0.0;
    }
    [[unroll]] for (uint j = 0; j < V_FRAGMENTS; j++) {
        sums[j] = AccumulatorFragment(0.0);
    }

    const uint start = begin_split(workgroup);
    const uint end = wanted_keys.y;
    prefetch(start);
    if (is_spare(workgroup)) {
        return;
    }
    compute_forwarded();
    load_queries();
    [[dont_unroll]] for (uint first_key = start; first_key < end; first_key += key_step()) {
        store_to_shared();
        if (hook_mask_misalignment() == 0) {
            load_mask(first_key, true);
        } else {
            load_mask(first_key, false);
        }
        if (first_key + key_step() < end) {
            prefetch(first_key + key_step());
        }
        barrier();
        if (first_query + subgroup_row < hook_queries() && first_key + slice * SLICE_KEYS < end) {
            compute_scores(first_key);
            [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
                online_softmax(slot);
            }
            accumulate_values();
        }
        barrier();
    }

    if (start >= end) {
        barrier();
    }
    store_slice();
    barrier();
    const uint vectors = min(TILE_QUERIES, hook_queries() - first_query) * V_VECTORS;
    [[unroll]] for (uint first = 0; first < TILE_QUERIES * V_VECTORS; first += THREADS) {
        const uint vector = first + thread;
        if (vector < vectors) {
            merge_slices(workgroup, vector / V_VECTORS, vector % V_VECTORS * 8);
        }
    }
    const uint tile = workgroup / SPLIT_KV;
    if (is_split() && arrives_last(tile)) {
        for (uint vector = thread; vector < vectors; vector += THREADS) {
            const uint row = vector / V_VECTORS;
            const uint first_vector = vector % V_VECTORS * 2;
            const vec4 merged[2] = merge_partial_rows(tile, row, first_vector);
            hook_store(vec8(merged[0], merged[1]), head, first_query + row, first_vector * 4);
        }
    }
}
