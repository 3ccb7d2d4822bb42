#version 460

// Attention over f16 operands on cooperative matrices whose elements are known lane by lane, so that
// scores become weights without leaving their registers.
//
// A subgroup takes one fragment's rows of queries and one slice of each tile of keys. Slices keep
// their own maxima and totals, and are merged as the result passes through shared memory. With few
// queries, as in decoding, it is they that keep a workgroup busy.

#extension GL_KHR_shader_subgroup_shuffle : require

#include "kernel.glsl"
#include "coopmat.glsl"
#include "fragment_layout.glsl"
#include "flash_attention.glsl"
#include "split_kv.glsl"

uvec4 hook_load_query(const uint head, const uint query, const uint depth) { return uvec4(0); }
// Keys and values past the last are zeros.
uvec4 hook_load_key(const uint head, const uint key, const uint depth) { return uvec4(0); }
uvec4 hook_load_value(const uint head, const uint key, const uint column) { return uvec4(0); }
// The second is the same but faster, and right only if symbolic sizes leave no misalignment.
uvec4 hook_load_mask(const uint head, const uint query, const uint key) { return uvec4(0); }
uvec4 hook_load_aligned_mask(const uint head, const uint query, const uint key) { return uvec4(0); }
uint hook_mask_misalignment() { return 0; }
void hook_store(const Octet values, const uint head, const uint query, const uint column) {}

const uint SUBGROUPS_DOWN = TILE_QUERIES / FRAGMENT_ROWS;
const uint SLICES = THREADS / SUBGROUP_SIZE / SUBGROUPS_DOWN;
const uint SLICE_KEYS = TILE_KEYS / SLICES;
const uint KEY_BLOCKS = SLICE_KEYS / BLOCK;
const uint KEY_FRAGMENTS = SLICE_KEYS / FRAGMENT_COLUMNS;
const uint DEPTH_FRAGMENTS = PADDED_DEPTH / FRAGMENT_DEPTH;
const uint WIDTH_FRAGMENTS = PADDED_WIDTH / FRAGMENT_COLUMNS;

const uint DEPTH_VECTORS = PADDED_DEPTH / 8;
const uint WIDTH_VECTORS = PADDED_WIDTH / 8;
const uint QUERY_LOADS = (TILE_QUERIES * DEPTH_VECTORS + THREADS - 1) / THREADS;
const uint KEY_LOADS = (TILE_KEYS * DEPTH_VECTORS + THREADS - 1) / THREADS;
const uint VALUE_LOADS = (TILE_KEYS * WIDTH_VECTORS + THREADS - 1) / THREADS;

// Shared memory holds the keys, the values and the queries. In the end it holds the sums of each
// slice instead, with a row's maximum and total in its padding.
const uint KEY_PITCH = DEPTH_VECTORS + 1;
const uint VALUE_PITCH = WIDTH_VECTORS + 1;
const uint VALUE_START = TILE_KEYS * KEY_PITCH;
const uint QUERY_START = VALUE_START + TILE_KEYS * VALUE_PITCH;
const uint RESULT_PITCH = PADDED_WIDTH / 4 + 1;

uvec4 next_keys[KEY_LOADS];
uvec4 next_values[VALUE_LOADS];
uvec4 mask[ROW_SLOTS][KEY_BLOCKS];
SumFragment scores[KEY_FRAGMENTS];
SumFragment sums[WIDTH_FRAGMENTS];
// For each of this lane's rows: its greatest score, and the lane's share of the total weight.
float maxima[ROW_SLOTS];
float totals[ROW_SLOTS];

uint head;
uint first_query;
uint thread;
uint slice;
// This subgroup's first row in the tile, this lane's, and the lane's first key in a tile.
uint subgroup_row;
uint lane_row;
uint lane_key;

// Whether this thread's vector exists, when all threads take turns at `count` of them.
bool has_vector(const uint load, const uint count) {
    return (load + 1) * THREADS <= count || load * THREADS + thread < count;
}

void load_queries() {
    [[unroll]] for (uint load = 0; load < QUERY_LOADS; load++) {
        const uint row = (load * THREADS + thread) / DEPTH_VECTORS;
        const uint vector = (load * THREADS + thread) % DEPTH_VECTORS;
        const uvec4 loaded = hook_load_query(head, clamp_query(first_query + row), vector * 8);
        if (has_vector(load, TILE_QUERIES * DEPTH_VECTORS)) {
            scratch[QUERY_START + row * KEY_PITCH + vector] = loaded;
        }
    }
}

// Keys are permuted so that a lane's scores are for eight neighbours.
void fetch(const uint first_key) {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint vector = load * THREADS + thread;
        const uint key = first_key + octet_order(vector / DEPTH_VECTORS);
        next_keys[load] = hook_load_key(head, key, vector % DEPTH_VECTORS * 8);
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        const uint vector = load * THREADS + thread;
        const uint key = first_key + octet_order(vector / WIDTH_VECTORS);
        next_values[load] = hook_load_value(head, key, vector % WIDTH_VECTORS * 8);
    }
}

void stash() {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint vector = load * THREADS + thread;
        if (has_vector(load, TILE_KEYS * DEPTH_VECTORS)) {
            scratch[vector / DEPTH_VECTORS * KEY_PITCH + vector % DEPTH_VECTORS] = next_keys[load];
        }
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        const uint vector = load * THREADS + thread;
        if (has_vector(load, TILE_KEYS * WIDTH_VECTORS)) {
            const uint place = vector / WIDTH_VECTORS * VALUE_PITCH + vector % WIDTH_VECTORS;
            scratch[VALUE_START + place] = next_values[load];
        }
    }
}

void load_mask(const uint first_key, const bool is_aligned) {
    [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
        const uint query = clamp_query(first_query + lane_row + slot * LANES_DOWN);
        [[unroll]] for (uint block = 0; block < KEY_BLOCKS; block++) {
            const uint key = first_key + lane_key + block * BLOCK;
            mask[slot][block] = is_aligned
                ? hook_load_aligned_mask(head, query, key)
                : hook_load_mask(head, query, key);
        }
    }
}

void score_keys() {
    [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
        scores[j] = SumFragment(0.0);
    }
    [[unroll]] for (uint depth = 0; depth < DEPTH_VECTORS; depth += FRAGMENT_DEPTH / 8) {
        LeftFragment queries;
        const uint start = QUERY_START + subgroup_row * KEY_PITCH + depth;
        coopMatLoad(queries, scratch, start, KEY_PITCH, ROW_MAJOR);
        [[unroll]] for (uint j = 0; j < KEY_FRAGMENTS; j++) {
            RightFragment keys;
            const uint key = slice * SLICE_KEYS + j * FRAGMENT_COLUMNS;
            coopMatLoad(keys, scratch, key * KEY_PITCH + depth, KEY_PITCH, COLUMN_MAJOR);
            scores[j] = coopMatMulAdd(queries, keys, scores[j]);
        }
    }
}

// Turns the scores of one of this lane's rows into weights, and decays what came before them. Scores
// are not kept as powers of two, in which a mask of the lowest bf16 would overflow.
void weigh_keys(const uint first_key, const uint slot) {
    float maximum = maxima[slot];
    [[unroll]] for (uint held = 0; held < 8 * KEY_BLOCKS; held++) {
        const uint element = element_at(slot, held % COLUMN_SLOTS);
        const float masking = float(half_of(mask[slot][held / 8], held % 8));
        float score = scores[held / COLUMN_SLOTS][element];
        score = fma(score, hook_scale(), masking);
        const uint key = first_key + lane_key + held / 8 * BLOCK + held % 8;
        score = key < hook_keys() ? score : NEGATIVE_INFINITY;
        scores[held / COLUMN_SLOTS][element] = score;
        maximum = max(maximum, score);
    }
    [[unroll]] for (uint distance = 1; distance < LANES_ACROSS; distance *= 2) {
        maximum = max(maximum, subgroupShuffleXor(maximum, distance));
    }

    const float decay = exp(maxima[slot] - maximum);
    maxima[slot] = maximum;
    totals[slot] *= decay;
    [[unroll]] for (uint held = 0; held < 8 * KEY_BLOCKS; held++) {
        const uint element = element_at(slot, held % COLUMN_SLOTS);
        const float weight = exp(scores[held / COLUMN_SLOTS][element] - maximum);
        scores[held / COLUMN_SLOTS][element] = weight;
        totals[slot] += weight;
    }
    [[unroll]] for (uint held = 0; held < COLUMN_SLOTS * WIDTH_FRAGMENTS; held++) {
        sums[held / COLUMN_SLOTS][element_at(slot, held % COLUMN_SLOTS)] *= decay;
    }
}

void add_values() {
    [[unroll]] for (uint i = 0; i < KEY_FRAGMENTS; i++) {
        LeftFragment weights = LeftFragment(0.0);
        [[unroll]] for (uint element = 0; element < 8; element++) {
            weights[element] = float16_t(scores[i][element]);
        }
        const uint start = VALUE_START + (slice * SLICE_KEYS + i * FRAGMENT_DEPTH) * VALUE_PITCH;
        [[unroll]] for (uint j = 0; j < WIDTH_FRAGMENTS; j++) {
            RightFragment values;
            coopMatLoad(values, scratch, start + j * FRAGMENT_COLUMNS / 8, VALUE_PITCH, ROW_MAJOR);
            sums[j] = coopMatMulAdd(weights, values, sums[j]);
        }
    }
}

uint result_start(const uint of_slice, const uint row) {
    return (of_slice * TILE_QUERIES + row) * RESULT_PITCH;
}

void publish_slice() {
    [[unroll]] for (uint j = 0; j < WIDTH_FRAGMENTS; j++) {
        const uint start = result_start(slice, subgroup_row) + j * FRAGMENT_COLUMNS / 4;
        coopMatStore(sums[j], scratch, start, RESULT_PITCH, ROW_MAJOR);
    }
    [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
        [[unroll]] for (uint distance = 1; distance < LANES_ACROSS; distance *= 2) {
            totals[slot] += subgroupShuffleXor(totals[slot], distance);
        }
        if (gl_SubgroupInvocationID % LANES_ACROSS == 0) {
            const uint padding = result_start(slice, lane_row + slot * LANES_DOWN + 1) - 1;
            scratch[padding] = floatBitsToUint(vec4(maxima[slot], totals[slot], 0.0, 0.0));
        }
    }
}

void merge_slices(const uint workgroup, const uint row, const uint column) {
    vec2 statistics[SLICES];
    float maximum = INITIAL_MAXIMUM;
    [[unroll]] for (uint other = 0; other < SLICES; other++) {
        statistics[other] = uintBitsToFloat(scratch[result_start(other, row + 1) - 1].xy);
        maximum = max(maximum, statistics[other].x);
    }
    Octet sum = Octet(0.0);
    float total = 0.0;
    [[unroll]] for (uint other = 0; other < SLICES; other++) {
        const float decay = SLICES == 1 ? 1.0 : exp(statistics[other].x - maximum);
        sum += read_octet(result_start(other, row) + column / 4) * decay;
        total += statistics[other].y * decay;
    }
    if (SPLITS == 1) {
        const Octet values = Octet(normalized(sum[0], total), normalized(sum[1], total));
        hook_store(values, head, first_query + row, column);
    } else {
        publish_columns(workgroup, row, column / 4, sum[0], vec2(maximum, total));
        publish_columns(workgroup, row, column / 4 + 1, sum[1], vec2(maximum, total));
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    locate_queries(workgroup / SPLITS, head, first_query);
    thread = gl_SubgroupID * SUBGROUP_SIZE + gl_SubgroupInvocationID;
    slice = SLICES == 1 ? 0 : gl_SubgroupID / SUBGROUPS_DOWN;
    subgroup_row = gl_SubgroupID % SUBGROUPS_DOWN * FRAGMENT_ROWS;
    lane_row = subgroup_row + gl_SubgroupInvocationID / LANES_ACROSS;
    lane_key = slice * SLICE_KEYS + gl_SubgroupInvocationID % LANES_ACROSS * 8;
    [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
        maxima[slot] = INITIAL_MAXIMUM;
        totals[slot] = 0.0;
    }
    [[unroll]] for (uint j = 0; j < WIDTH_FRAGMENTS; j++) {
        sums[j] = SumFragment(0.0);
    }

    const uint start = workgroup % SPLITS * TILE_KEYS;
    fetch(start);
    load_queries();
    [[dont_unroll]] for (uint first_key = start; first_key < hook_keys(); first_key += KEY_STEP) {
        stash();
        if (hook_mask_misalignment() == 0) {
            load_mask(first_key, true);
        } else {
            load_mask(first_key, false);
        }
        if (first_key + KEY_STEP < hook_keys()) {
            fetch(first_key + KEY_STEP);
        }
        barrier();
        if (first_query + subgroup_row < hook_queries()
            && first_key + slice * SLICE_KEYS < hook_keys()) {
            score_keys();
            [[unroll]] for (uint slot = 0; slot < ROW_SLOTS; slot++) {
                weigh_keys(first_key, slot);
            }
            add_values();
        }
        barrier();
    }

    if (start >= hook_keys()) {
        barrier();
    }
    publish_slice();
    barrier();
    const uint octets = min(TILE_QUERIES, hook_queries() - first_query) * WIDTH_VECTORS;
    [[unroll]] for (uint first = 0; first < TILE_QUERIES * WIDTH_VECTORS; first += THREADS) {
        const uint octet = first + thread;
        if (octet < octets) {
            merge_slices(workgroup, octet / WIDTH_VECTORS, octet % WIDTH_VECTORS * 8);
        }
    }
    const uint tile = workgroup / SPLITS;
    if (SPLITS > 1 && arrive_last(tile)) {
        for (uint octet = thread; octet < octets; octet += THREADS) {
            const uint row = octet / WIDTH_VECTORS;
            const uint quad = octet % WIDTH_VECTORS * 2;
            const Octet values =
                Octet(merged_columns(tile, row, quad), merged_columns(tile, row, quad + 1));
            hook_store(values, head, first_query + row, quad * 4);
        }
    }
}
