#version 460

// Attention in f32 arithmetic, for any device.
//
// A team of threads shares a query. Members divide the keys of a tile to score them, and then divide
// the columns of the result to add up the weighted values.

#include "kernel.glsl"
#include "attention.glsl"

vec4 hook_load_query(const uint head, const uint query, const uint depth) { return vec4(0.0); }
// Keys and values past the last are zeros.
vec4 hook_load_key(const uint head, const uint key, const uint depth) { return vec4(0.0); }
vec4 hook_load_value(const uint head, const uint key, const uint column) { return vec4(0.0); }
float hook_load_mask(const uint head, const uint query, const uint key) { return 0.0; }
void hook_store(const vec4 values, const uint head, const uint query, const uint column) {}

const uint TEAM = THREADS / TILE_QUERIES;
const uint DEPTH_QUADS = PADDED_DEPTH / 4;
const uint WIDTH_QUADS = PADDED_WIDTH / 4;
const uint MEMBER_KEYS = TILE_KEYS / TEAM;
const uint MEMBER_QUADS = (WIDTH_QUADS + TEAM - 1) / TEAM;
// Padded, to spread neighbouring rows over the banks.
const uint PITCH = DEPTH_QUADS + 1;

shared vec4 queries[TILE_QUERIES * PITCH];
shared vec4 keys[TILE_KEYS * PITCH];
shared vec4 values[TILE_KEYS * WIDTH_QUADS];
shared float weights[TILE_QUERIES][TILE_KEYS + 1];
shared float maxima[THREADS];

void load_keys_and_values(const uint head, const uint first_key) {
    [[unroll]] for (uint start = 0; start < TILE_KEYS * DEPTH_QUADS; start += THREADS) {
        const uint quad = start + gl_LocalInvocationIndex;
        const uint key = first_key + quad / DEPTH_QUADS;
        const vec4 loaded = hook_load_key(head, key, quad % DEPTH_QUADS * 4);
        if (quad < TILE_KEYS * DEPTH_QUADS) {
            keys[quad / DEPTH_QUADS * PITCH + quad % DEPTH_QUADS] = loaded;
        }
    }
    [[unroll]] for (uint start = 0; start < TILE_KEYS * WIDTH_QUADS; start += THREADS) {
        const uint quad = start + gl_LocalInvocationIndex;
        const uint key = first_key + quad / WIDTH_QUADS;
        const vec4 loaded = hook_load_value(head, key, quad % WIDTH_QUADS * 4);
        if (quad < TILE_KEYS * WIDTH_QUADS) {
            values[quad] = loaded;
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    uint head;
    uint first_query;
    locate_queries(workgroup, head, first_query);
    const uint thread = gl_LocalInvocationIndex;
    const uint row = thread / TEAM;
    const uint member = thread % TEAM;
    const uint query = clamp_query(first_query + row);
    for (uint quad = member; quad < DEPTH_QUADS; quad += TEAM) {
        queries[row * PITCH + quad] = hook_load_query(head, query, quad * 4);
    }

    float maximum = INITIAL_MAXIMUM;
    float total = 0.0;
    vec4 sums[MEMBER_QUADS];
    [[unroll]] for (uint own = 0; own < MEMBER_QUADS; own++) {
        sums[own] = vec4(0.0);
    }

    for (uint first_key = 0; first_key < hook_keys(); first_key += TILE_KEYS) {
        float scores[MEMBER_KEYS];
        vec4 products[MEMBER_KEYS];
        [[unroll]] for (uint own = 0; own < MEMBER_KEYS; own++) {
            const uint key = first_key + own * TEAM + member;
            scores[own] = hook_load_mask(head, query, key);
            products[own] = vec4(0.0);
        }
        load_keys_and_values(head, first_key);
        barrier();

        for (uint quad = 0; quad < DEPTH_QUADS; quad++) {
            const vec4 part = queries[row * PITCH + quad];
            [[unroll]] for (uint own = 0; own < MEMBER_KEYS; own++) {
                products[own] += part * keys[(own * TEAM + member) * PITCH + quad];
            }
        }
        float own_maximum = maximum;
        [[unroll]] for (uint own = 0; own < MEMBER_KEYS; own++) {
            const float score = dot(products[own], vec4(1.0)) * hook_scale() + scores[own];
            scores[own] = first_key + own * TEAM + member < hook_keys() ? score : NEGATIVE_INFINITY;
            own_maximum = max(own_maximum, scores[own]);
        }
        maxima[thread] = own_maximum;
        barrier();

        const float earlier_maximum = maximum;
        [[unroll]] for (uint other = 0; other < TEAM; other++) {
            maximum = max(maximum, maxima[row * TEAM + other]);
        }
        [[unroll]] for (uint own = 0; own < MEMBER_KEYS; own++) {
            weights[row][own * TEAM + member] = exp(scores[own] - maximum);
        }
        barrier();

        const float decay = exp(earlier_maximum - maximum);
        total *= decay;
        [[unroll]] for (uint own = 0; own < MEMBER_QUADS; own++) {
            sums[own] *= decay;
        }
        for (uint key = 0; key < TILE_KEYS; key++) {
            const float weight = weights[row][key];
            total += weight;
            [[unroll]] for (uint own = 0; own < MEMBER_QUADS; own++) {
                const uint quad = min(own * TEAM + member, WIDTH_QUADS - 1);
                sums[own] += weight * values[key * WIDTH_QUADS + quad];
            }
        }
        barrier();
    }

    [[unroll]] for (uint own = 0; own < MEMBER_QUADS; own++) {
        const uint quad = own * TEAM + member;
        if (first_query + row == query && quad < WIDTH_QUADS) {
            hook_store(normalized(sums[own], total), head, query, quad * 4);
        }
    }
}
