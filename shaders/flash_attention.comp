#version 460

// Flash attention in f32 arithmetic, for any device.
//
// A cooperative group shares GROUP_QUERIES queries. Its members divide the keys of a tile to score
// them, and then divide the columns of the result to accumulate the values. Keys and values are
// prefetched into registers one tile ahead.

#include "kernel.glsl"
#include "flash_attention.glsl"
#define MERGED_VECTORS 1
#include "split_kv.glsl"

#define KvVector vec4
const uint KV_WIDTH = 4;
#define key_in_row(row) (row)
#include "kv_prefetch.glsl"

layout(constant_id = 6) const uint GROUP_QUERIES = 1;

vec4 hook_load_query(const uint head, const uint query, const uint depth) { return vec4(0.0); }
float hook_load_mask(const uint head, const uint query, const uint key) { return 0.0; }
void hook_store(const vec4 values, const uint head, const uint query, const uint column) {}

const uint GROUPS = TILE_QUERIES / GROUP_QUERIES;
const uint GROUP_SIZE = THREADS / GROUPS;
const uint MEMBER_KEYS = TILE_KEYS / GROUP_SIZE;
const uint MEMBER_VECTORS = (V_VECTORS + GROUP_SIZE - 1) / GROUP_SIZE;
const uint QUERY_LOADS = (TILE_QUERIES * QK_VECTORS + THREADS - 1) / THREADS;
// Padded, to spread neighbouring rows over the banks.
const uint PITCH = QK_VECTORS + 1;

shared vec4 queries[TILE_QUERIES * PITCH];
shared vec4 keys[TILE_KEYS * PITCH];
shared vec4 values[TILE_KEYS * V_VECTORS];
shared float probabilities[TILE_QUERIES][TILE_KEYS + 4];
shared float member_maxima[TILE_QUERIES][GROUP_SIZE];

float scores[GROUP_QUERIES][MEMBER_KEYS];
float maxima[GROUP_QUERIES];
float row_sums[GROUP_QUERIES];
vec4 sums[GROUP_QUERIES][MEMBER_VECTORS];

uint member;

// Groups are interleaved, so that those of a subgroup read neighbouring rows.
uint tile_row(const uint row) {
    return row * GROUPS + gl_LocalInvocationIndex / GROUP_SIZE;
}

void load_queries() {
    [[unroll]] for (uint load = 0; load < QUERY_LOADS; load++) {
        const uint row = vector_of(load) / QK_VECTORS;
        const uint vector = vector_of(load) % QK_VECTORS;
        const vec4 loaded = hook_load_query(head, clamp_query(first_query + row), vector * 4);
        if (row < TILE_QUERIES) {
            queries[row * PITCH + vector] = loaded;
        }
    }
}

void store_to_shared() {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint vector = vector_of(load);
        if (vector < TILE_KEYS * QK_VECTORS) {
            keys[vector / QK_VECTORS * PITCH + vector % QK_VECTORS] = prefetched_key(load);
        }
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        if (vector_of(load) < TILE_KEYS * V_VECTORS) {
            values[vector_of(load)] = prefetched_value(load);
        }
    }
}

// Leaves this thread's scores in `scores`, and the largest of each row in shared memory.
void compute_scores(const uint first_key) {
    float masks[GROUP_QUERIES][MEMBER_KEYS];
    [[unroll]] for (uint row = 0; row < GROUP_QUERIES; row++) {
        const uint query = clamp_query(first_query + tile_row(row));
        [[unroll]] for (uint i = 0; i < MEMBER_KEYS; i++) {
            masks[row][i] = hook_load_mask(head, query, first_key + i * GROUP_SIZE + member);
            scores[row][i] = 0.0;
        }
    }
    for (uint vector = 0; vector < QK_VECTORS; vector++) {
        [[unroll]] for (uint row = 0; row < GROUP_QUERIES; row++) {
            const vec4 query = queries[tile_row(row) * PITCH + vector];
            [[unroll]] for (uint i = 0; i < MEMBER_KEYS; i++) {
                const vec4 key = keys[(i * GROUP_SIZE + member) * PITCH + vector];
                [[unroll]] for (uint component = 0; component < 4; component++) {
                    scores[row][i] = fma(query[component], key[component], scores[row][i]);
                }
            }
        }
    }
    [[unroll]] for (uint row = 0; row < GROUP_QUERIES; row++) {
        float maximum = maxima[row];
        const uvec2 seen = keys_seen_by(first_query + tile_row(row));
        [[unroll]] for (uint i = 0; i < MEMBER_KEYS; i++) {
            const float score = score_of(scores[row][i], masks[row][i]);
            const bool is_seen = is_within(seen, first_key + i * GROUP_SIZE + member);
            scores[row][i] = is_seen ? score : NEGATIVE_INFINITY;
            maximum = max(maximum, scores[row][i]);
        }
        member_maxima[tile_row(row)][member] = maximum;
    }
}

// Turns the scores into probabilities, and rescales what earlier tiles accumulated.
void online_softmax() {
    [[unroll]] for (uint row = 0; row < GROUP_QUERIES; row++) {
        float maximum = maxima[row];
        [[unroll]] for (uint other = 0; other < GROUP_SIZE; other++) {
            maximum = max(maximum, member_maxima[tile_row(row)][other]);
        }
        const float rescale = exp(maxima[row] - maximum);
        maxima[row] = maximum;
        row_sums[row] *= rescale;
        [[unroll]] for (uint i = 0; i < MEMBER_VECTORS; i++) {
            sums[row][i] *= rescale;
        }
        [[unroll]] for (uint i = 0; i < MEMBER_KEYS; i++) {
            const float probability = exp(scores[row][i] - maximum);
            probabilities[tile_row(row)][i * GROUP_SIZE + member] = probability;
        }
    }
}

void accumulate_values() {
    for (uint vector = 0; vector < TILE_KEYS / 4; vector++) {
        [[unroll]] for (uint row = 0; row < GROUP_QUERIES; row++) {
            vec4 probability;
            [[unroll]] for (uint component = 0; component < 4; component++) {
                probability[component] = probabilities[tile_row(row)][vector * 4 + component];
            }
            row_sums[row] += (probability.x + probability.y) + (probability.z + probability.w);
            [[unroll]] for (uint i = 0; i < MEMBER_VECTORS; i++) {
                const uint column = min(i * GROUP_SIZE + member, V_VECTORS - 1);
                [[unroll]] for (uint component = 0; component < 4; component++) {
                    sums[row][i] += probability[component]
                        * values[(vector * 4 + component) * V_VECTORS + column];
                }
            }
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    thread = gl_LocalInvocationIndex;
    member = gl_LocalInvocationIndex % GROUP_SIZE;
    [[unroll]] for (uint row = 0; row < GROUP_QUERIES; row++) {
        maxima[row] = INITIAL_MAXIMUM;
        row_sums[row] = 0.0;
        [[unroll]] for (uint i = 0; i < MEMBER_VECTORS; i++) {
            sums[row][i] = vec4(0.0);
        }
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
        if (first_key + key_step() < end) {
            prefetch(first_key + key_step());
        }
        barrier();
        compute_scores(first_key);
        barrier();
        online_softmax();
        barrier();
        accumulate_values();
        barrier();
    }

    [[unroll]] for (uint row = 0; row < GROUP_QUERIES; row++) {
        const uint query = first_query + tile_row(row);
        [[unroll]] for (uint i = 0; i < MEMBER_VECTORS; i++) {
            const uint vector = i * GROUP_SIZE + member;
            if (query >= hook_queries() || vector >= V_VECTORS) {
                continue;
            }
            if (!is_split()) {
                const vec4 result = normalized(sums[row][i], query, maxima[row], row_sums[row]);
                hook_store(result, head, query, vector * 4);
            } else {
                const vec2 statistics = vec2(maxima[row], row_sums[row]);
                store_partial_row(workgroup, tile_row(row), vector, sums[row][i], statistics);
            }
        }
    }
    const uint tile = workgroup / SPLIT_KV;
    if (is_split() && arrives_last(tile)) {
        const uint vectors = min(TILE_QUERIES, hook_queries() - first_query) * V_VECTORS;
        for (uint vector = gl_LocalInvocationIndex; vector < vectors; vector += THREADS) {
            const uint row = vector / V_VECTORS;
            const vec4 merged = merge_partial_rows(tile, row, vector % V_VECTORS)[0];
            hook_store(merged, head, first_query + row, vector % V_VECTORS * 4);
        }
    }
}
