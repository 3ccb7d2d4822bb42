// What the matrix product kernels share: sizes, the place of a workgroup's tile, and split-K.
//
// A product is [batch, rows, depth] x [batch, depth, columns]. A convolution is the same product:
// its left hook finds the input pixel under a window tap, and its batch is the group.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

layout(constant_id = 1) const uint TILE_ROWS = 32;
layout(constant_id = 2) const uint TILE_COLUMNS = 32;
layout(constant_id = 3) const uint TILE_DEPTH = 32;
// Workgroups that share the depth of one tile, for products with too few tiles to fill the device.
layout(constant_id = 4) const uint SPLITS = 1;

uint hook_batches() { return 0; }
uint hook_rows() { return 0; }
uint hook_columns() { return 0; }
uint hook_depth() { return 0; }
uvec2 hook_scratch() { return uvec2(0); }
uvec2 hook_arrivals() { return uvec2(0); }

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

// Split-K. Each workgroup publishes its partial sums, and the last to arrive adds them all in the
// order of their splits. So no workgroup waits for another, and every run gives the same bits.

layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer PartialSums {
    uvec4 quads[];
};
// One counter per tile, which is zero before and after the kernel.
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer Arrivals {
    uint counts[];
};

const uint TILE_QUADS = TILE_ROWS * TILE_COLUMNS / 4;

shared uint earlier_arrivals;

void publish_partial_words(const Tile tile, const uint quad, const uvec4 sum) {
    const uint first = (tile.index * SPLITS + tile.split) * TILE_QUADS;
    PartialSums(hook_scratch()).quads[first + quad] = sum;
}

void publish_partial_sum(const Tile tile, const uint quad, const vec4 sum) {
    publish_partial_words(tile, quad, floatBitsToUint(sum));
}

bool arrive_last(const Tile tile) {
    memoryBarrierBuffer();
    barrier();
    if (gl_LocalInvocationIndex == 0) {
        earlier_arrivals = atomicAdd(Arrivals(hook_arrivals()).counts[tile.index], 1);
    }
    barrier();
    if (earlier_arrivals != SPLITS - 1) {
        return false;
    }
    if (gl_LocalInvocationIndex == 0) {
        Arrivals(hook_arrivals()).counts[tile.index] = 0;
    }
    memoryBarrierBuffer();
    return true;
}

uvec4 partial_words(const Tile tile, const uint split, const uint quad) {
    return PartialSums(hook_scratch()).quads[(tile.index * SPLITS + split) * TILE_QUADS + quad];
}

vec4 total_of_partial_sums(const Tile tile, const uint quad) {
    vec4 total = vec4(0.0);
    [[unroll]] for (uint split = 0; split < SPLITS; split++) {
        total += uintBitsToFloat(partial_words(tile, split, quad));
    }
    return total;
}
