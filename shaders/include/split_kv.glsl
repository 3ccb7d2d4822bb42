// Split-KV (flash decoding), for attention with few queries and many keys. Workgroups take
// alternate tiles of keys, and the last to finish merges their results. The keys are the K of
// attention's second GEMM, so this builds on split-K.

// A row of a partial result holds its accumulated values, and then its maximum and its sum.
const uint PARTIAL_PITCH = V_HEAD_SIZE / 4 + 1;
const uint PARTIAL_VECTORS = TILE_QUERIES * PARTIAL_PITCH;
#include "split_k.glsl"
#define SPLIT_KV SPLIT_K

const uint KEY_STEP = SPLIT_KV * TILE_KEYS;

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
    float maximum = INITIAL_MAXIMUM;
    [[unroll]] for (uint split = 0; split < SPLIT_KV; split++) {
        statistics[split] =
            uintBitsToFloat(load_partial(tile, split, (row + 1) * PARTIAL_PITCH - 1).xy);
        maximum = max(maximum, statistics[split].x);
    }
    vec4 sums = vec4(0.0);
    float row_sum = 0.0;
    [[unroll]] for (uint split = 0; split < SPLIT_KV; split++) {
        const float rescale = exp(statistics[split].x - maximum);
        sums += uintBitsToFloat(load_partial(tile, split, row * PARTIAL_PITCH + vector)) * rescale;
        row_sum += statistics[split].y * rescale;
    }
    return normalized(sums, row_sum);
}
