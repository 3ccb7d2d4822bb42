// What the matrix product kernels share: sizes, the place of a workgroup's tile, and split-K.
//
// A product is [batch, rows, depth] x [batch, depth, columns]. A convolution is the same product:
// its left hook finds the input pixel under a window tap, and its batch is the group.

layout(constant_id = 1) const uint TILE_ROWS = 32;
layout(constant_id = 2) const uint TILE_COLUMNS = 32;
layout(constant_id = 3) const uint TILE_DEPTH = 32;

const uint PART_QUADS = TILE_ROWS * TILE_COLUMNS / 4;
#include "split_k.glsl"

uint hook_batches() { return 0; }
uint hook_rows() { return 0; }
uint hook_columns() { return 0; }
uint hook_depth() { return 0; }

struct Tile {
    uint index;
    uint batch;
    uint row;
    uint column;
    uint split;
    // This workgroup takes `steps` steps of TILE_DEPTH, starting at `depth`.
    uint depth;
    uint steps;
};

// Columns vary fastest, so workgroups that run together share their left rows in cache.
Tile locate_tile(const uint workgroup) {
    const uint across = divide_up(hook_columns(), TILE_COLUMNS);
    const uint down = divide_up(hook_rows(), TILE_ROWS);
    Tile tile;
    tile.index = workgroup / SPLITS;
    tile.split = workgroup % SPLITS;
    const uint band = tile.index / across;
    tile.batch = hook_batches() == 1 ? 0 : band / down;
    tile.row = (band - tile.batch * down) * TILE_ROWS;
    tile.column = tile.index % across * TILE_COLUMNS;
    tile.steps = divide_up(hook_depth(), TILE_DEPTH * SPLITS);
    tile.depth = tile.split * tile.steps * TILE_DEPTH;
    return tile;
}

// Loads past the last row or column repeat it instead of branching: their sums are never stored.
// Both operand hooks give zeros past the end of the depth.
uint clamp_row(const uint row) {
    return hook_rows() % TILE_ROWS == 0 ? row : min(row, hook_rows() - 1);
}

uint clamp_column(const uint column) {
    return min(column, hook_columns() - 1);
}
