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

// The tiles of keys that are worth a workgroup; zero if SPLIT_KV was chosen for these keys.
uint hook_tiles_per_split() { return 0; }

// Whether the keys are too few to need this workgroup. A shader asks only after its first prefetch,
// so that the block table is read together with the length, and not after it.
bool is_spare(const uint workgroup) {
    return SPLIT_KV > 1 && workgroup % SPLIT_KV >= splits;
}

// Finds this workgroup's queries, and gives the first key of its first tile.
uint begin_split(const uint workgroup) {
    locate_queries(workgroup / SPLIT_KV);
    const uint first = first_tile_start();
    splits = SPLIT_KV;
    if (hook_tiles_per_split() != 0) {
        const uint tiles = divide_up(wanted_keys.y - first, TILE_KEYS);
        // Merging takes longer than a second tile does.
        splits = tiles <= 2 ? 1 : min(divide_up(tiles, hook_tiles_per_split()), SPLIT_KV);
        wanted_keys.y = is_spare(workgroup) ? wanted_keys.x : wanted_keys.y;
    }
    return first + workgroup % SPLIT_KV * TILE_KEYS;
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

// The shader's MERGED_VECTORS of four columns of a row, merged over all splits and normalised.
vec4[MERGED_VECTORS] merge_partial_rows(const uint tile, const uint row, const uint vector) {
    vec2 statistics[SPLIT_KV];
    vec4 partial_sums[SPLIT_KV][MERGED_VECTORS];
    [[unroll]] for (uint split = 0; split < SPLIT_KV; split++) {
        // Spare splits repeat the last one: a branch would make each load wait for the one before.
        const uint source = min(split, splits - 1);
        statistics[split] =
            uintBitsToFloat(load_partial(tile, source, (row + 1) * PARTIAL_PITCH - 1).xy);
        [[unroll]] for (uint i = 0; i < MERGED_VECTORS; i++) {
            partial_sums[split][i] =
                uintBitsToFloat(load_partial(tile, source, row * PARTIAL_PITCH + vector + i));
        }
    }
    float maximum = INITIAL_MAXIMUM;
    [[unroll]] for (uint split = 0; split < SPLIT_KV; split++) {
        maximum = max(maximum, statistics[split].x);
    }
    vec4 sums[MERGED_VECTORS];
    [[unroll]] for (uint i = 0; i < MERGED_VECTORS; i++) {
        sums[i] = vec4(0.0);
    }
    float row_sum = 0.0;
    [[unroll]] for (uint split = 0; split < SPLIT_KV; split++) {
        if (split < splits) {
            const float rescale = exp(statistics[split].x - maximum);
            [[unroll]] for (uint i = 0; i < MERGED_VECTORS; i++) {
                sums[i] += partial_sums[split][i] * rescale;
            }
            row_sum += statistics[split].y * rescale;
        }
    }
    [[unroll]] for (uint i = 0; i < MERGED_VECTORS; i++) {
        sums[i] = normalized(sums[i], first_query + row, maximum, row_sum);
    }
    return sums;
}
