// Attention with few queries and many keys, as in decoding: workgroups take turns at the tiles of
// keys, and the last to finish merges their results.

// A row of a part is its weighted values, and then its maximum and its total weight.
const uint PART_PITCH = PADDED_WIDTH / 4 + 1;
const uint PART_QUADS = TILE_QUERIES * PART_PITCH;
#include "split_k.glsl"

const uint KEY_STEP = SPLITS * TILE_KEYS;

// Publishes four columns of a row. Whoever has the first also gives the row's statistics.
void publish_columns(
    const uint workgroup, const uint row, const uint quad, const vec4 sums, const vec2 statistics
) {
    const uint tile = workgroup / SPLITS;
    const uint split = workgroup % SPLITS;
    publish_part(tile, split, row * PART_PITCH + quad, floatBitsToUint(sums));
    if (quad == 0) {
        publish_part(tile, split, (row + 1) * PART_PITCH - 1, floatBitsToUint(statistics).xyxy);
    }
}

// Four finished columns of a row.
vec4 merged_columns(const uint tile, const uint row, const uint quad) {
    vec2 statistics[SPLITS];
    float maximum = INITIAL_MAXIMUM;
    [[unroll]] for (uint split = 0; split < SPLITS; split++) {
        statistics[split] = uintBitsToFloat(published_part(tile, split, (row + 1) * PART_PITCH - 1).xy);
        maximum = max(maximum, statistics[split].x);
    }
    vec4 sums = vec4(0.0);
    float total = 0.0;
    [[unroll]] for (uint split = 0; split < SPLITS; split++) {
        const float decay = exp(statistics[split].x - maximum);
        sums += uintBitsToFloat(published_part(tile, split, row * PART_PITCH + quad)) * decay;
        total += statistics[split].y * decay;
    }
    return normalized(sums, total);
}
