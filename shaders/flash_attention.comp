#version 460

// Attention in f32 arithmetic, for any device.
//
// A team of threads shares ROWS queries. Members divide the keys of a tile to score them, and then
// divide the columns of the result to add up the weighted values. Keys and values are fetched into
// registers one tile ahead.

#include "kernel.glsl"
#include "flash_attention.glsl"
#include "split_kv.glsl"

layout(constant_id = 6) const uint ROWS = 1;

vec4 hook_load_query(const uint head, const uint query, const uint depth) { return vec4(0.0); }
// Keys and values past the last are zeros.
vec4 hook_load_key(const uint head, const uint key, const uint depth) { return vec4(0.0); }
vec4 hook_load_value(const uint head, const uint key, const uint column) { return vec4(0.0); }
float hook_load_mask(const uint head, const uint query, const uint key) { return 0.0; }
void hook_store(const vec4 values, const uint head, const uint query, const uint column) {}

const uint TEAMS = TILE_QUERIES / ROWS;
const uint TEAM = THREADS / TEAMS;
const uint DEPTH_QUADS = PADDED_DEPTH / 4;
const uint WIDTH_QUADS = PADDED_WIDTH / 4;
const uint MEMBER_KEYS = TILE_KEYS / TEAM;
const uint MEMBER_QUADS = (WIDTH_QUADS + TEAM - 1) / TEAM;
const uint QUERY_LOADS = (TILE_QUERIES * DEPTH_QUADS + THREADS - 1) / THREADS;
const uint KEY_LOADS = (TILE_KEYS * DEPTH_QUADS + THREADS - 1) / THREADS;
const uint VALUE_LOADS = (TILE_KEYS * WIDTH_QUADS + THREADS - 1) / THREADS;
// Padded, to spread neighbouring rows over the banks.
const uint PITCH = DEPTH_QUADS + 1;

shared vec4 queries[TILE_QUERIES * PITCH];
shared vec4 keys[TILE_KEYS * PITCH];
shared vec4 values[TILE_KEYS * WIDTH_QUADS];
shared float weights[TILE_QUERIES][TILE_KEYS + 4];
shared float member_maxima[TILE_QUERIES][TEAM];

vec4 next_keys[KEY_LOADS];
vec4 next_values[VALUE_LOADS];
float scores[ROWS][MEMBER_KEYS];
float maxima[ROWS];
float totals[ROWS];
vec4 sums[ROWS][MEMBER_QUADS];

uint head;
uint first_query;
uint member;

// Teams are interleaved, so that those of a subgroup read neighbouring rows.
uint tile_row(const uint row) {
    return row * TEAMS + gl_LocalInvocationIndex / TEAM;
}

uint quad_of(const uint load) {
    return load * THREADS + gl_LocalInvocationIndex;
}

void load_queries() {
    [[unroll]] for (uint load = 0; load < QUERY_LOADS; load++) {
        const uint row = quad_of(load) / DEPTH_QUADS;
        const uint quad = quad_of(load) % DEPTH_QUADS;
        const vec4 loaded = hook_load_query(head, clamp_query(first_query + row), quad * 4);
        if (row < TILE_QUERIES) {
            queries[row * PITCH + quad] = loaded;
        }
    }
}

void fetch(const uint first_key) {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint key = first_key + quad_of(load) / DEPTH_QUADS;
        next_keys[load] = hook_load_key(head, key, quad_of(load) % DEPTH_QUADS * 4);
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        const uint key = first_key + quad_of(load) / WIDTH_QUADS;
        next_values[load] = hook_load_value(head, key, quad_of(load) % WIDTH_QUADS * 4);
    }
}

void stash() {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint quad = quad_of(load);
        if (quad < TILE_KEYS * DEPTH_QUADS) {
            keys[quad / DEPTH_QUADS * PITCH + quad % DEPTH_QUADS] = next_keys[load];
        }
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        if (quad_of(load) < TILE_KEYS * WIDTH_QUADS) {
            values[quad_of(load)] = next_values[load];
        }
    }
}

// Leaves this thread's scores in `scores`, and the largest of each row in shared memory.
void score_keys(const uint first_key) {
    float masks[ROWS][MEMBER_KEYS];
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        const uint query = clamp_query(first_query + tile_row(row));
        [[unroll]] for (uint own = 0; own < MEMBER_KEYS; own++) {
            masks[row][own] = hook_load_mask(head, query, first_key + own * TEAM + member);
            scores[row][own] = 0.0;
        }
    }
    for (uint quad = 0; quad < DEPTH_QUADS; quad++) {
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            const vec4 query = queries[tile_row(row) * PITCH + quad];
            [[unroll]] for (uint own = 0; own < MEMBER_KEYS; own++) {
                const vec4 key = keys[(own * TEAM + member) * PITCH + quad];
                [[unroll]] for (uint lane = 0; lane < 4; lane++) {
                    scores[row][own] = fma(query[lane], key[lane], scores[row][own]);
                }
            }
        }
    }
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float maximum = maxima[row];
        [[unroll]] for (uint own = 0; own < MEMBER_KEYS; own++) {
            const float score = scores[row][own] * hook_scale() + masks[row][own];
            const bool is_real = first_key + own * TEAM + member < hook_keys();
            scores[row][own] = is_real ? score : NEGATIVE_INFINITY;
            maximum = max(maximum, scores[row][own]);
        }
        member_maxima[tile_row(row)][member] = maximum;
    }
}

// Turns the scores into weights, and decays what came before them.
void weigh_keys() {
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        float maximum = maxima[row];
        [[unroll]] for (uint other = 0; other < TEAM; other++) {
            maximum = max(maximum, member_maxima[tile_row(row)][other]);
        }
        const float decay = exp(maxima[row] - maximum);
        maxima[row] = maximum;
        totals[row] *= decay;
        [[unroll]] for (uint own = 0; own < MEMBER_QUADS; own++) {
            sums[row][own] *= decay;
        }
        [[unroll]] for (uint own = 0; own < MEMBER_KEYS; own++) {
            const float weight = exp(scores[row][own] - maximum);
            weights[tile_row(row)][own * TEAM + member] = weight;
        }
    }
}

void add_values() {
    for (uint quad = 0; quad < TILE_KEYS / 4; quad++) {
        [[unroll]] for (uint row = 0; row < ROWS; row++) {
            vec4 weight;
            [[unroll]] for (uint lane = 0; lane < 4; lane++) {
                weight[lane] = weights[tile_row(row)][quad * 4 + lane];
            }
            totals[row] += (weight.x + weight.y) + (weight.z + weight.w);
            [[unroll]] for (uint own = 0; own < MEMBER_QUADS; own++) {
                const uint column = min(own * TEAM + member, WIDTH_QUADS - 1);
                [[unroll]] for (uint lane = 0; lane < 4; lane++) {
                    sums[row][own] += weight[lane] * values[(quad * 4 + lane) * WIDTH_QUADS + column];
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
    locate_queries(workgroup / SPLITS, head, first_query);
    member = gl_LocalInvocationIndex % TEAM;
    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        maxima[row] = INITIAL_MAXIMUM;
        totals[row] = 0.0;
        [[unroll]] for (uint own = 0; own < MEMBER_QUADS; own++) {
            sums[row][own] = vec4(0.0);
        }
    }

    const uint start = workgroup % SPLITS * TILE_KEYS;
    fetch(start);
    load_queries();
    [[dont_unroll]] for (uint first_key = start; first_key < hook_keys(); first_key += KEY_STEP) {
        stash();
        if (first_key + KEY_STEP < hook_keys()) {
            fetch(first_key + KEY_STEP);
        }
        barrier();
        score_keys(first_key);
        barrier();
        weigh_keys();
        barrier();
        add_values();
        barrier();
    }

    [[unroll]] for (uint row = 0; row < ROWS; row++) {
        const uint query = first_query + tile_row(row);
        [[unroll]] for (uint own = 0; own < MEMBER_QUADS; own++) {
            const uint quad = own * TEAM + member;
            if (query >= hook_queries() || quad >= WIDTH_QUADS) {
                continue;
            }
            if (SPLITS == 1) {
                hook_store(normalized(sums[row][own], totals[row]), head, query, quad * 4);
            } else {
                const vec2 statistics = vec2(maxima[row], totals[row]);
                publish_columns(workgroup, tile_row(row), quad, sums[row][own], statistics);
            }
        }
    }
    const uint tile = workgroup / SPLITS;
    if (SPLITS > 1 && arrive_last(tile)) {
        const uint quads = min(TILE_QUERIES, hook_queries() - first_query) * WIDTH_QUADS;
        for (uint quad = gl_LocalInvocationIndex; quad < quads; quad += THREADS) {
            const uint row = quad / WIDTH_QUADS;
            const vec4 merged = merged_columns(tile, row, quad % WIDTH_QUADS);
            hook_store(merged, head, first_query + row, quad % WIDTH_QUADS * 4);
        }
    }
}
