#version 460

// Attention over f16 operands on cooperative matrices.
//
// The workgroup shares each tile of keys and values; a subgroup owns one fragment's rows of queries.
// Which thread holds which element of a fragment is unknown, so scores go through the subgroup's own
// part of shared memory to be turned into weights, and a row is scaled by multiplying with a
// fragment that repeats the row's factor.

#extension GL_KHR_shader_subgroup_shuffle : require

#include "kernel.glsl"
#include "coopmat.glsl"
#include "flash_attention.glsl"

uvec4 hook_load_query(const uint head, const uint query, const uint depth) { return uvec4(0); }
// Keys and values past the last are zeros.
uvec4 hook_load_key(const uint head, const uint key, const uint depth) { return uvec4(0); }
uvec4 hook_load_value(const uint head, const uint key, const uint column) { return uvec4(0); }
Octet hook_load_mask(const uint head, const uint query, const uint key) { return Octet(0.0); }
void hook_store(const Octet values, const uint head, const uint query, const uint column) {}

const uint SUBGROUPS = TILE_QUERIES / FRAGMENT_ROWS;
const uint SUBGROUP_SIZE = THREADS / SUBGROUPS;
// The threads that share a row of scores, and the octets that each of them takes.
const uint TEAM = SUBGROUP_SIZE / FRAGMENT_ROWS;
const uint MEMBER_OCTETS = TILE_KEYS / 8 / TEAM;

const uint DEPTH_VECTORS = PADDED_DEPTH / 8;
const uint WIDTH_VECTORS = PADDED_WIDTH / 8;
const uint DEPTH_FRAGMENTS = PADDED_DEPTH / FRAGMENT_DEPTH;
const uint WIDTH_FRAGMENTS = PADDED_WIDTH / FRAGMENT_COLUMNS;
const uint KEY_LOADS = (TILE_KEYS * DEPTH_VECTORS + THREADS - 1) / THREADS;
const uint VALUE_LOADS = (TILE_KEYS * WIDTH_VECTORS + THREADS - 1) / THREADS;

// Shared memory holds the keys, the values, and then each subgroup's own part. That part holds in
// turn its queries, its scores, its weights beside its factors, and its result.
const uint KEY_PITCH = DEPTH_VECTORS + 1;
const uint VALUE_PITCH = WIDTH_VECTORS + 1;
const uint VALUE_START = TILE_KEYS * KEY_PITCH;
const uint OWN_START = VALUE_START + TILE_KEYS * VALUE_PITCH;
const uint OWN_VECTORS = (SHARED_VECTORS - OWN_START) / SUBGROUPS;
const uint SCORE_PITCH = TILE_KEYS / 4 + 1;
const uint WEIGHT_PITCH = TILE_KEYS / 8 + 1;
const uint FACTOR_START = FRAGMENT_ROWS * WEIGHT_PITCH;
const uint FACTOR_PITCH = FRAGMENT_COLUMNS / 4 + 1;
const uint RESULT_PITCH = PADDED_WIDTH / 4 + 1;

uvec4 next_keys[KEY_LOADS];
uvec4 next_values[VALUE_LOADS];
LeftFragment queries[DEPTH_FRAGMENTS];
SumFragment sums[WIDTH_FRAGMENTS];

uint head;
// The first query of this subgroup, the start of its shared memory, and this thread's row in it.
uint first_query;
uint own;
uint row;
uint member;
float maximum;
// This thread's share of its row's total weight.
float total;

void fetch(const uint first_key) {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint vector = load * THREADS + gl_LocalInvocationIndex;
        const uint key = first_key + vector / DEPTH_VECTORS;
        const uint depth = vector % DEPTH_VECTORS * 8;
        next_keys[load] = hook_load_key(head, key, depth);
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        const uint vector = load * THREADS + gl_LocalInvocationIndex;
        const uint key = first_key + vector / WIDTH_VECTORS;
        const uint column = vector % WIDTH_VECTORS * 8;
        next_values[load] = hook_load_value(head, key, column);
    }
}

void stash() {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint vector = load * THREADS + gl_LocalInvocationIndex;
        if (vector < TILE_KEYS * DEPTH_VECTORS) {
            scratch[vector / DEPTH_VECTORS * KEY_PITCH + vector % DEPTH_VECTORS] = next_keys[load];
        }
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        const uint vector = load * THREADS + gl_LocalInvocationIndex;
        if (vector < TILE_KEYS * WIDTH_VECTORS) {
            const uint place = vector / WIDTH_VECTORS * VALUE_PITCH + vector % WIDTH_VECTORS;
            scratch[VALUE_START + place] = next_values[load];
        }
    }
}

void load_queries() {
    [[unroll]] for (uint start = 0; start < FRAGMENT_ROWS * DEPTH_VECTORS; start += SUBGROUP_SIZE) {
        const uint vector = start + gl_SubgroupInvocationID;
        const uint query = clamp_query(first_query + vector / DEPTH_VECTORS);
        const uint depth = vector % DEPTH_VECTORS * 8;
        const uvec4 loaded = hook_load_query(head, query, depth);
        if (FRAGMENT_ROWS * DEPTH_VECTORS % SUBGROUP_SIZE == 0
            || vector < FRAGMENT_ROWS * DEPTH_VECTORS) {
            scratch[own + vector / DEPTH_VECTORS * KEY_PITCH + vector % DEPTH_VECTORS] = loaded;
        }
    }
    subgroupBarrier();
    [[unroll]] for (uint i = 0; i < DEPTH_FRAGMENTS; i++) {
        coopMatLoad(queries[i], scratch, own + i * FRAGMENT_DEPTH / 8, KEY_PITCH, ROW_MAJOR);
    }
}

void score_keys() {
    [[unroll]] for (uint key = 0; key < TILE_KEYS; key += FRAGMENT_COLUMNS) {
        SumFragment scores = SumFragment(0.0);
        [[unroll]] for (uint i = 0; i < DEPTH_FRAGMENTS; i++) {
            RightFragment keys;
            const uint start = key * KEY_PITCH + i * FRAGMENT_DEPTH / 8;
            coopMatLoad(keys, scratch, start, KEY_PITCH, COLUMN_MAJOR);
            scores = coopMatMulAdd(queries[i], keys, scores);
        }
        coopMatStore(scores, scratch, own + key / 4, SCORE_PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
}

// Multiplies each row of the sums by the `factor` of its threads.
void scale_rows(const float factor) {
    for (uint vector = member; vector < FRAGMENT_COLUMNS / 4; vector += TEAM) {
        scratch[own + FACTOR_START + row * FACTOR_PITCH + vector] = uvec4(floatBitsToUint(factor));
    }
    subgroupBarrier();
    SumFragment factors;
    coopMatLoad(factors, scratch, own + FACTOR_START, FACTOR_PITCH, ROW_MAJOR);
    [[unroll]] for (uint j = 0; j < WIDTH_FRAGMENTS; j++) {
        sums[j] = sums[j] * factors;
    }
}

uint key_of(const uint octet) {
    return (octet * TEAM + member) * 8;
}

// Turns the scores into f16 weights. `scores` arrives holding the mask.
void weigh_keys(const uint first_key, Octet scores[MEMBER_OCTETS]) {
    vec4 maxima = vec4(maximum);
    [[unroll]] for (uint octet = 0; octet < MEMBER_OCTETS; octet++) {
        scores[octet] += read_octet(own + row * SCORE_PITCH + key_of(octet) / 4) * hook_scale();
        [[unroll]] for (uint part = 0; part < 2; part++) {
            if (first_key + TILE_KEYS > hook_keys()) {
                const uvec4 keys = first_key + key_of(octet) + 4 * part + uvec4(0, 1, 2, 3);
                const bvec4 real = lessThan(keys, uvec4(hook_keys()));
                scores[octet][part] = mix(vec4(NEGATIVE_INFINITY), scores[octet][part], real);
            }
            maxima = max(maxima, scores[octet][part]);
        }
    }
    const float earlier_maximum = maximum;
    maximum = max(max(maxima.x, maxima.y), max(maxima.z, maxima.w));
    [[unroll]] for (uint distance = FRAGMENT_ROWS; distance < SUBGROUP_SIZE; distance *= 2) {
        maximum = max(maximum, subgroupShuffleXor(maximum, distance));
    }
    subgroupBarrier();

    vec4 totals = vec4(0.0);
    [[unroll]] for (uint octet = 0; octet < MEMBER_OCTETS; octet++) {
        const vec4 low = exp(scores[octet][0] - maximum);
        const vec4 high = exp(scores[octet][1] - maximum);
        totals += low + high;
        scratch[own + row * WEIGHT_PITCH + key_of(octet) / 8] = pack_halves(low, high);
    }
    const float decay = exp(earlier_maximum - maximum);
    total = total * decay + dot(totals, vec4(1.0));
    scale_rows(decay);
}

void add_values() {
    [[unroll]] for (uint key = 0; key < TILE_KEYS; key += FRAGMENT_DEPTH) {
        LeftFragment weights;
        coopMatLoad(weights, scratch, own + key / 8, WEIGHT_PITCH, ROW_MAJOR);
        [[unroll]] for (uint j = 0; j < WIDTH_FRAGMENTS; j++) {
            RightFragment values;
            const uint start = VALUE_START + key * VALUE_PITCH + j * FRAGMENT_COLUMNS / 8;
            coopMatLoad(values, scratch, start, VALUE_PITCH, ROW_MAJOR);
            sums[j] = coopMatMulAdd(weights, values, sums[j]);
        }
    }
}

void store_result() {
    [[unroll]] for (uint distance = FRAGMENT_ROWS; distance < SUBGROUP_SIZE; distance *= 2) {
        total += subgroupShuffleXor(total, distance);
    }
    subgroupBarrier();
    [[unroll]] for (uint j = 0; j < WIDTH_FRAGMENTS; j++) {
        coopMatStore(sums[j], scratch, own + j * FRAGMENT_COLUMNS / 4, RESULT_PITCH, ROW_MAJOR);
    }
    subgroupBarrier();
    [[unroll]] for (uint start = 0; start < FRAGMENT_ROWS * WIDTH_VECTORS; start += SUBGROUP_SIZE) {
        const uint line = (start + gl_SubgroupInvocationID) / WIDTH_VECTORS;
        const uint column = (start + gl_SubgroupInvocationID) % WIDTH_VECTORS * 8;
        const float weight = subgroupShuffle(total, line % FRAGMENT_ROWS);
        if (line < FRAGMENT_ROWS && first_query + line < hook_queries()) {
            const Octet sum = read_octet(own + line * RESULT_PITCH + column / 4);
            const Octet values = Octet(normalized(sum[0], weight), normalized(sum[1], weight));
            hook_store(values, head, first_query + line, column);
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    locate_queries(workgroup, head, first_query);
    first_query += gl_SubgroupID * FRAGMENT_ROWS;
    own = OWN_START + gl_SubgroupID * OWN_VECTORS;
    row = gl_SubgroupInvocationID % FRAGMENT_ROWS;
    member = gl_SubgroupInvocationID / FRAGMENT_ROWS;
    maximum = INITIAL_MAXIMUM;
    total = 0.0;
    [[unroll]] for (uint j = 0; j < WIDTH_FRAGMENTS; j++) {
        sums[j] = SumFragment(0.0);
    }

    fetch(0);
    load_queries();
    [[dont_unroll]] for (uint first_key = 0; first_key < hook_keys(); first_key += TILE_KEYS) {
        Octet mask[MEMBER_OCTETS];
        [[unroll]] for (uint octet = 0; octet < MEMBER_OCTETS; octet++) {
            const uint key = first_key + key_of(octet);
            mask[octet] = hook_load_mask(head, clamp_query(first_query + row), key);
        }
        barrier();
        stash();
        barrier();
        fetch(first_key + TILE_KEYS);
        score_keys();
        weigh_keys(first_key, mask);
        add_values();
    }
    store_result();
}
