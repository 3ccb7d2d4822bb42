// What the GEMM shaders share: sizes, the place of a workgroup's tile, and split-K.
//
// A GEMM is [batch, M, K] x [batch, K, N], where M counts rows, N columns and K the depth. A
// convolution is an implicit GEMM: its left hook finds the input pixel under a window's tap, and
// its batch is the group.

layout(constant_id = 1) const uint TILE_M = 32;
layout(constant_id = 2) const uint TILE_N = 32;
layout(constant_id = 3) const uint TILE_K = 32;

const uint PARTIAL_VECTORS = TILE_M * TILE_N / 4;
#include "split_k.glsl"
#include "batch.glsl"

uint hook_rows() { return 0; }
uint hook_columns() { return 0; }
uint hook_depth() { return 0; }

struct Tile {
    uint index;
    uint batch;
    uint matrix;
    bool is_padding;
    uint row;
    uint column;
    uint split;
    // This workgroup takes `steps` steps of TILE_K, starting at `depth`.
    uint depth;
    uint steps;
};

// Columns vary fastest, so workgroups that run together share their left rows in cache.
Tile locate_tile(const uint workgroup) {
    const uint tiles_n = divide_up(hook_columns(), TILE_N);
    const uint tiles_m = divide_up(hook_rows(), TILE_M);
    Tile tile;
    tile.index = workgroup / SPLIT_K;
    tile.split = workgroup % SPLIT_K;
    const uint band = tile.index / tiles_n;
    tile.batch = hook_batches() == 1 ? 0 : band / tiles_m;
    tile.row = (band - tile.batch * tiles_m) * TILE_M;
    const Batch batch = hook_batch(tile.batch);
    tile.matrix = batch.matrix;
    tile.is_padding = tile.row >= batch.rows;
    tile.column = tile.index % tiles_n * TILE_N;
    tile.steps = divide_up(hook_depth(), TILE_K * SPLIT_K);
    tile.depth = tile.split * tile.steps * TILE_K;
    return tile;
}

// Loads past the last row or column repeat it instead of branching: their sums are never stored.
// Both operand hooks give zeros past the end of the depth.
uint clamp_row(const uint row) {
    return hook_rows() % TILE_M == 0 ? row : min(row, hook_rows() - 1);
}

uint clamp_column(const uint column) {
    return min(column, hook_columns() - 1);
}
