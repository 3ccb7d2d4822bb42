// Split-KV (flash decoding), for attention with few queries and many keys. Workgroups take
// alternate tiles of keys, and the last to finish merges their results. The keys are the K of
// attention's second GEMM, so this builds on split-K.

// A row of a partial result holds its accumulated values, and then its maximum and its sum.
const uint PARTIAL_PITCH = V_HEAD_SIZE / 4 + 1;
const uint PARTIAL_VECTORS = TILE_QUERIES * PARTIAL_PITCH;
// The workgroups that share these queries: as many as the keys call for, up to SPLIT_KV.
uint splits;
#define ARRIVING splits
#include "split_k.glsl"
#define SPLIT_KV SPLIT_K

// The tiles of keys that are worth a workgroup.
uint hook_tiles_per_split() { return 0; }

// Finds this workgroup's queries and its first tile of keys; false if the others need no help.
bool begin_split(const uint workgroup, out uint start) {
    locate_queries(workgroup / SPLIT_KV);
    const uint span = wanted_keys.y - first_tile_start();
    splits = clamp(divide_up(span, hook_tiles_per_split() * TILE_KEYS), 1, SPLIT_KV);
    start = first_tile_start() + workgroup % SPLIT_KV * TILE_KEYS;
    return SPLIT_KV == 1 || workgroup % SPLIT_KV < splits;
}

uint key_step() {
    return SPLIT_KV == 1 ? TILE_KEYS : splits * TILE_KEYS;
}

bool is_split() {
    return SPLIT_KV > 1 && splits > 1;
}

// Stores four columns of a row. The thread with the first four also stores the row's statistics.
void store_partial_row(
    const uint workgroup, const uint row, const uint vector, const vec4 sums, const vec2 statistics
) {
    const uint tile = workgroup / SPLIT_KV;
    const uint split = workgroup % SPLIT_KV;
    store_partial(tile, split, row * PARTIAL_PITCH + vector, floatBitsToUint(sums));
    if (vector == 0) {
        store_partial(tile, split, (row + 1) * PARTIAL_PITCH - 1, floatBitsToUint(statistics).xyxy);
    }
}

// Four columns of a row, merged over all splits and normalised.
vec4 merge_partial_rows(const uint tile, const uint row, const uint vector) {
    vec2 statistics[SPLIT_KV];
    vec4 partial_sums[SPLIT_KV];
    // Nothing but the loads is conditional, so that they are all in flight together.
    [[unroll]] for (uint split = 0; split < SPLIT_KV; split++) {
        statistics[split] = vec2(INITIAL_MAXIMUM, 0.0);
        partial_sums[split] = vec4(0.0);
        if (split < splits) {
            statistics[split] =
                uintBitsToFloat(load_partial(tile, split, (row + 1) * PARTIAL_PITCH - 1).xy);
            partial_sums[split] =
                uintBitsToFloat(load_partial(tile, split, row * PARTIAL_PITCH + vector));
        }
    }
    float maximum = INITIAL_MAXIMUM;
    [[unroll]] for (uint split = 0; split < SPLIT_KV; split++) {
        maximum = max(maximum, statistics[split].x);
    }
    vec4 sums = vec4(0.0);
    float row_sum = 0.0;
    [[unroll]] for (uint split = 0; split < SPLIT_KV; split++) {
        const float rescale = exp(statistics[split].x - maximum);
        sums += partial_sums[split] * rescale;
        row_sum += statistics[split].y * rescale;
    }
    return normalized(sums, first_query + row, maximum, row_sum);
}
