#version 460

// Attention for a query at a time, as in decoding, where reading the keys and values is all the work.
//
// A team of threads shares a key, an octet each, and holds a running result of its own. Teams are
// merged at the end; and so are workgroups, which take turns at the tiles of a long cache.

#include "kernel.glsl"
#include "collectives.glsl"
#include "attention.glsl"

const uint TEAM = PADDED_DEPTH / 8;
const uint TEAMS = THREADS / TEAM;
const uint TEAM_KEYS = TILE_KEYS / TEAMS;

// A workgroup's sums, and then its maximum and its total.
const uint PART_QUADS = 2 * TEAM + 1;
#include "splits.glsl"

Octet hook_load_query(const uint head, const uint query, const uint depth) { return Octet(0.0); }
// Keys and values past the last are zeros.
Octet hook_load_key(const uint head, const uint key, const uint depth) { return Octet(0.0); }
Octet hook_load_value(const uint head, const uint key, const uint column) { return Octet(0.0); }
float hook_load_mask(const uint head, const uint query, const uint key) { return 0.0; }
void hook_store(const Octet values, const uint head, const uint query, const uint column) {}

uint head;
uint query;
uint member;
float maximum;
float total;
Octet sums;

float reduce_float(const float own, const uint operation, const uint size, const uint spacing) {
    const Accumulator all = spaced_reduce(holding(floatBitsToUint(own)), operation, size, spacing);
    return uintBitsToFloat(all.words[0]);
}

// Decays the result so far, so that it is relative to a maximum that is no lower.
void raise_maximum(const float raised) {
    const float decay = exp(maximum - raised);
    maximum = raised;
    total *= decay;
    sums *= decay;
}

void take_tile(const Octet scaled_query, const uint first_key) {
    Octet keys[TEAM_KEYS];
    Octet values[TEAM_KEYS];
    float scores[TEAM_KEYS];
    [[unroll]] for (uint own = 0; own < TEAM_KEYS; own++) {
        keys[own] = hook_load_key(head, first_key + own * TEAMS, member * 8);
        values[own] = hook_load_value(head, first_key + own * TEAMS, member * 8);
        scores[own] = hook_load_mask(head, query, first_key + own * TEAMS);
    }
    float highest = maximum;
    [[unroll]] for (uint own = 0; own < TEAM_KEYS; own++) {
        const float share = dot(scaled_query[0], keys[own][0]) + dot(scaled_query[1], keys[own][1]);
        const float score = scores[own] + reduce_float(share, AS_FLOAT_SUM, TEAM, 1);
        scores[own] = first_key + own * TEAMS < hook_keys() ? score : NEGATIVE_INFINITY;
        highest = max(highest, scores[own]);
    }
    raise_maximum(highest);
    [[unroll]] for (uint own = 0; own < TEAM_KEYS; own++) {
        const float weight = exp(scores[own] - maximum);
        total += weight;
        sums += weight * values[own];
    }
}

void merge_teams() {
    raise_maximum(reduce_float(maximum, AS_FLOAT_MAX, TEAMS, TEAM));
    total = reduce_float(total, AS_FLOAT_SUM, TEAMS, TEAM);
    Accumulator all;
    [[unroll]] for (uint lane = 0; lane < 8; lane++) {
        all.words[lane] = floatBitsToUint(sums[lane / 4][lane % 4]);
    }
    all = spaced_reduce(all, AS_HOOKED, TEAMS, TEAM);
    [[unroll]] for (uint lane = 0; lane < 8; lane++) {
        sums[lane / 4][lane % 4] = uintBitsToFloat(all.words[lane]);
    }
}

// True for the workgroup that is to store the result.
bool merge_splits(const uint tile, const uint own_split) {
    if (gl_LocalInvocationIndex < TEAM) {
        publish_part(tile, own_split, member, floatBitsToUint(sums[0]));
        publish_part(tile, own_split, TEAM + member, floatBitsToUint(sums[1]));
    }
    if (gl_LocalInvocationIndex == 0) {
        publish_part(tile, own_split, 2 * TEAM, floatBitsToUint(vec4(maximum, total, 0.0, 0.0)));
    }
    if (!arrive_last(tile)) {
        return false;
    }
    // Each team takes one split.
    const uint split = gl_LocalInvocationIndex / TEAM;
    maximum = INITIAL_MAXIMUM;
    total = 0.0;
    sums = Octet(0.0);
    if (split < SPLITS) {
        const vec4 statistics = uintBitsToFloat(published_part(tile, split, 2 * TEAM));
        maximum = statistics.x;
        total = statistics.y;
        sums[0] = uintBitsToFloat(published_part(tile, split, member));
        sums[1] = uintBitsToFloat(published_part(tile, split, TEAM + member));
    }
    merge_teams();
    return true;
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint tile = workgroup / SPLITS;
    const uint split = workgroup % SPLITS;
    locate_queries(tile, head, query);
    member = team_rank(TEAM);
    maximum = INITIAL_MAXIMUM;
    total = 0.0;
    sums = Octet(0.0);

    const Octet scaled_query = hook_load_query(head, query, member * 8) * hook_scale();
    for (uint first = split * TILE_KEYS; first < hook_keys(); first += SPLITS * TILE_KEYS) {
        take_tile(scaled_query, first + gl_LocalInvocationIndex / TEAM);
    }
    merge_teams();
    if ((SPLITS == 1 || merge_splits(tile, split)) && gl_LocalInvocationIndex < TEAM) {
        const Octet values = Octet(normalized(sums[0], total), normalized(sums[1], total));
        hook_store(values, head, query, member * 8);
    }
}
