#version 460

// Flash attention on cooperative matrices whose fragment layout is unknown.
//
// The workgroup shares each tile of keys and values; a subgroup owns one fragment's rows of
// queries. Scores go through the subgroup's private part of shared memory for the softmax, and a
// row is rescaled by multiplying with a fragment that repeats the row's factor.

#extension GL_KHR_shader_subgroup_shuffle : require

#include "kernel.glsl"
#include "coopmat.glsl"
#include "flash_attention.glsl"

#define KvVector uvec4
const uint KV_WIDTH = 8;
#define key_in_row(row) (row)
#include "kv_prefetch.glsl"

uvec4 hook_load_query(const uint head, const uint query, const uint depth) { return uvec4(0); }
vec8 hook_load_mask(const uint head, const uint query, const uint key) { return vec8(0.0); }
void hook_store(const vec8 values, const uint head, const uint query, const uint column) {}

const uint SUBGROUPS = TILE_QUERIES / FRAGMENT_M;
const uint SUBGROUP_SIZE = THREADS / SUBGROUPS;
// The invocations that share a row of scores, and the vectors that each of them takes.
const uint GROUP_SIZE = SUBGROUP_SIZE / FRAGMENT_M;
const uint MEMBER_VECTORS = TILE_KEYS / 8 / GROUP_SIZE;

const uint QK_FRAGMENTS = QK_HEAD_SIZE / FRAGMENT_K;
const uint V_FRAGMENTS = V_HEAD_SIZE / FRAGMENT_N;

// Shared memory holds the keys, the values, and then each subgroup's private part. That part holds
// in turn its queries, its scores, its probabilities beside its factors, and its result.
const uint KEY_PITCH = QK_VECTORS + 1;
const uint VALUE_PITCH = V_VECTORS + 1;
const uint VALUE_START = TILE_KEYS * KEY_PITCH;
const uint PRIVATE_START = VALUE_START + TILE_KEYS * VALUE_PITCH;
const uint PRIVATE_VECTORS = (SHARED_VECTORS - PRIVATE_START) / SUBGROUPS;
const uint SCORE_PITCH = TILE_KEYS / 4 + 1;
const uint PROBABILITY_PITCH = TILE_KEYS / 8 + 1;
const uint FACTOR_START = FRAGMENT_M * PROBABILITY_PITCH;
const uint FACTOR_PITCH = FRAGMENT_N / 4 + 1;
const uint RESULT_PITCH = V_HEAD_SIZE / 4 + 1;

LeftFragment queries[QK_FRAGMENTS];
AccumulatorFragment sums[V_FRAGMENTS];

// The start of this subgroup's shared memory, and this thread's row in it.
uint private_start;
uint row;
uint member;
float maximum;
// This thread's share of its row's sum.
float row_sum;

void store_to_shared() {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint vector = vector_of(load);
        if (vector < TILE_KEYS * QK_VECTORS) {
            shared_tiles[vector / QK_VECTORS * KEY_PITCH + vector % QK_VECTORS] =
                prefetched_key(load);
        }
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        const uint vector = vector_of(load);
        if (vector < TILE_KEYS * V_VECTORS) {
            const uint place = vector / V_VECTORS * VALUE_PITCH + vector % V_VECTORS;
            shared_tiles[VALUE_START + place] = prefetched_value(load);
        }
    }
}

void load_queries() {
    [[unroll]] for (uint start = 0; start < FRAGMENT_M * QK_VECTORS; start += SUBGROUP_SIZE) {
        const uint vector = start + gl_SubgroupInvocationID;
        const uint query = clamp_query(first_query + vector / QK_VECTORS);
        const uint depth = vector % QK_VECTORS * 8;
        const uvec4 loaded = hook_load_query(head, query, depth);
        if (FRAGMENT_M * QK_VECTORS % SUBGROUP_SIZE == 0
            || vector < FRAGMENT_M * QK_VECTORS) {
            shared_tiles[private_start + vector / QK_VECTORS * KEY_PITCH + vector % QK_VECTORS] =
                loaded;
        }
    }
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < QK_FRAGMENTS; i++) {
        coopMatLoad(
            queries[i], shared_tiles, private_start + i * FRAGMENT_K / 8, KEY_PITCH, ROW_MAJOR);
    }
}

void compute_scores() {
    [[unroll]] for (uint key = 0; key < TILE_KEYS; key += FRAGMENT_N) {
        AccumulatorFragment scores = AccumulatorFragment(0.0);
        [[unroll]] for (uint i = 0; i < QK_FRAGMENTS; i++) {
            RightFragment keys;
            const uint start = key * KEY_PITCH + i * FRAGMENT_K / 8;
            coopMatLoad(keys, shared_tiles, start, KEY_PITCH, COLUMN_MAJOR);
            scores = coopMatMulAdd(queries[i], keys, scores);
        }
        coopMatStore(scores, shared_tiles, private_start + key / 4, SCORE_PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
}

// Multiplies each row of the sums by the `factor` of its threads.
void scale_rows(const float factor) {
    for (uint vector = member; vector < FRAGMENT_N / 4; vector += GROUP_SIZE) {
        shared_tiles[private_start + FACTOR_START + row * FACTOR_PITCH + vector] =
            uvec4(floatBitsToUint(factor));
    }
    subgroupBarrier();
    AccumulatorFragment factors;
    coopMatLoad(factors, shared_tiles, private_start + FACTOR_START, FACTOR_PITCH, ROW_MAJOR);
    [[unroll]] for (uint j = 0; j < V_FRAGMENTS; j++) {
        sums[j] = sums[j] * factors;
    }
}

uint key_of(const uint vector) {
    return (vector * GROUP_SIZE + member) * 8;
}

// Turns the scores into f16 probabilities. `scores` arrives holding the mask.
void online_softmax(const uint first_key, vec8 scores[MEMBER_VECTORS]) {
    vec4 maxima = vec4(maximum);
    const bool is_interior = sees_all(first_query, FRAGMENT_M, first_key, TILE_KEYS);
    const uvec2 seen = keys_seen_by(first_query + row);
    [[unroll]] for (uint vector = 0; vector < MEMBER_VECTORS; vector++) {
        const vec8 products = read_vec8(private_start + row * SCORE_PITCH + key_of(vector) / 4);
        [[unroll]] for (uint part = 0; part < 2; part++) {
            [[unroll]] for (uint i = 0; i < 4; i++) {
                scores[vector][part][i] = score_of(products[part][i], scores[vector][part][i]);
            }
            if (!is_interior) {
                const uvec4 keys = first_key + key_of(vector) + 4 * part + uvec4(0, 1, 2, 3);
                const bvec4 is_seen = lessThan(keys - seen.x, uvec4(seen.y - seen.x));
                scores[vector][part] = mix(vec4(NEGATIVE_INFINITY), scores[vector][part], is_seen);
            }
            maxima = max(maxima, scores[vector][part]);
        }
    }
    const float earlier_maximum = maximum;
    maximum = max(max(maxima.x, maxima.y), max(maxima.z, maxima.w));
    [[unroll]] for (uint distance = FRAGMENT_M; distance < SUBGROUP_SIZE; distance *= 2) {
        maximum = max(maximum, subgroupShuffleXor(maximum, distance));
    }
    subgroupBarrier();

    vec4 row_sums = vec4(0.0);
    [[unroll]] for (uint vector = 0; vector < MEMBER_VECTORS; vector++) {
        const vec4 low = exp(scores[vector][0] - maximum);
        const vec4 high = exp(scores[vector][1] - maximum);
        row_sums += low + high;
        shared_tiles[private_start + row * PROBABILITY_PITCH + key_of(vector) / 8] =
            pack_halves(low, high);
    }
    const float rescale = exp(earlier_maximum - maximum);
    row_sum = row_sum * rescale + dot(row_sums, vec4(1.0));
    scale_rows(rescale);
}

void accumulate_values() {
    [[unroll]] for (uint key = 0; key < TILE_KEYS; key += FRAGMENT_K) {
        LeftFragment probabilities;
        coopMatLoad(
            probabilities, shared_tiles, private_start + key / 8, PROBABILITY_PITCH, ROW_MAJOR);
        [[unroll]] for (uint j = 0; j < V_FRAGMENTS; j++) {
            RightFragment values;
            const uint start = VALUE_START + key * VALUE_PITCH + j * FRAGMENT_N / 8;
            coopMatLoad(values, shared_tiles, start, VALUE_PITCH, ROW_MAJOR);
            sums[j] = coopMatMulAdd(probabilities, values, sums[j]);
        }
    }
}

void store_result() {
    [[unroll]] for (uint distance = FRAGMENT_M; distance < SUBGROUP_SIZE; distance *= 2) {
        row_sum += subgroupShuffleXor(row_sum, distance);
    }
    subgroupBarrier();
    [[unroll]] for (uint j = 0; j < V_FRAGMENTS; j++) {
        coopMatStore(
            sums[j], shared_tiles, private_start + j * FRAGMENT_N / 4, RESULT_PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
    [[unroll]] for (uint start = 0; start < FRAGMENT_M * V_VECTORS; start += SUBGROUP_SIZE) {
        const uint line = (start + gl_SubgroupInvocationID) / V_VECTORS;
        const uint column = (start + gl_SubgroupInvocationID) % V_VECTORS * 8;
        const float line_sum = subgroupShuffle(row_sum, line % FRAGMENT_M);
        const float line_maximum = subgroupShuffle(maximum, line % FRAGMENT_M);
        const uint query = first_query + line;
        if (line < FRAGMENT_M && query < hook_queries()) {
            const vec8 sum = read_vec8(private_start + line * RESULT_PITCH + column / 4);
            const vec8 values = vec8(
                normalized(sum[0], query, line_maximum, line_sum),
                normalized(sum[1], query, line_maximum, line_sum));
            hook_store(values, head, query, column);
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    thread = gl_LocalInvocationIndex;
    locate_queries(workgroup);
    // From here on it is the first query of this subgroup.
    first_query += gl_SubgroupID * FRAGMENT_M;
    private_start = PRIVATE_START + gl_SubgroupID * PRIVATE_VECTORS;
    row = gl_SubgroupInvocationID % FRAGMENT_M;
    member = gl_SubgroupInvocationID / FRAGMENT_M;
    maximum = INITIAL_MAXIMUM;
    row_sum = 0.0;
    [[unroll]] for (uint j = 0; j < V_FRAGMENTS; j++) {
        sums[j] = AccumulatorFragment(0.0);
    }

    const uint start = first_tile_start();
    const uint end = wanted_keys.y;
    prefetch(start);
    compute_forwarded();
    load_queries();
    [[dont_unroll]] for (uint first_key = start; first_key < end; first_key += TILE_KEYS) {
        vec8 mask[MEMBER_VECTORS];
        [[unroll]] for (uint vector = 0; vector < MEMBER_VECTORS; vector++) {
            const uint key = first_key + key_of(vector);
            mask[vector] = hook_load_mask(head, clamp_query(first_query + row), key);
        }
        barrier();
        store_to_shared();
        barrier();
        prefetch(first_key + TILE_KEYS);
        compute_scores();
        online_softmax(first_key, mask);
        accumulate_values();
    }
    store_result();
}
