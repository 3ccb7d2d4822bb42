#version 460

// Matrix product and convolution in f32 or wrapping 32-bit integer arithmetic, for any device.
//
// Operand tiles pass through shared memory, fetched into registers one step ahead so that loads
// overlap arithmetic. A thread sums THREAD_ROWS rows by THREAD_QUADS groups of four columns, both
// interleaved with its neighbours' so that shared reads are broadcast or conflict-free. A small tile
// is taken by several slices of threads, which divide the depth of each step.

#include "kernel.glsl"
#include "gemm.glsl"
#include "multiply_add.glsl"

// Whether the right hook's lanes run along the depth. If not, they run along the columns.
layout(constant_id = 5) const bool RIGHT_ALONG_DEPTH = true;
layout(constant_id = 7) const uint THREAD_ROWS = 4;
layout(constant_id = 8) const uint THREAD_QUADS = 1;
layout(constant_id = 9) const uint SLICES = 1;

// Operands are loaded as memory packs them, and widened to four words only when they are stashed:
// to do so at once would be to wait for them. With dot products, the depth counts words of four bytes.
uvec4 hook_load_left(const uint batch, const uint row, const uint depth) { return uvec4(0); }
// At (column, depth) if RIGHT_ALONG_DEPTH, else at (depth, column).
uvec4 hook_load_right(const uint batch, const uint outer, const uint inner) { return uvec4(0); }
uvec4 hook_widen_left(const uvec4 loaded) { return loaded; }
uvec4 hook_widen_right(const uvec4 loaded) { return loaded; }
void hook_store(const uvec4 values, const uint batch, const uint row, const uint column) {}

const uint DEPTH_QUADS = TILE_DEPTH / 4;
const uint COLUMN_QUADS = TILE_COLUMNS / 4;
const uint THREADS_ACROSS = COLUMN_QUADS / THREAD_QUADS;
const uint THREADS_DOWN = TILE_ROWS / THREAD_ROWS;

const uint LEFT_QUADS = TILE_ROWS * DEPTH_QUADS;
const uint RIGHT_QUADS = TILE_COLUMNS * DEPTH_QUADS;
const uint LEFT_LOADS = (LEFT_QUADS + THREADS - 1) / THREADS;
const uint RIGHT_LOADS = (RIGHT_QUADS + THREADS - 1) / THREADS;
// An odd pitch spreads neighbouring rows over all banks.
const uint PITCH = DEPTH_QUADS + 1;

const uint RIGHT_START = TILE_ROWS * PITCH;
const uint OPERAND_QUADS = RIGHT_START + TILE_COLUMNS * PITCH;

// A thread ends up with SUMS quads of sums, which the slices take turns to finish.
const uint SUMS = THREAD_ROWS * THREAD_QUADS;
const uint TURNS = (SUMS + SLICES - 1) / SLICES;
const uint SLICE_THREADS = THREADS / SLICES;
const uint SLICE_QUADS = DEPTH_QUADS / SLICES;
const uint EXCHANGED_QUADS = SLICES > 1 ? SUMS * THREADS : 0;

// The left tile and the right; in the end, the sums of the slices.
shared uvec4 scratch[OPERAND_QUADS > EXCHANGED_QUADS ? OPERAND_QUADS : EXCHANGED_QUADS];

uvec4 next_left[LEFT_LOADS];
uvec4 next_right[RIGHT_LOADS];
uvec4 sums[THREAD_ROWS][THREAD_QUADS];
uvec4 results[TURNS];

// This thread's slice, and its number there.
uint slice;
uint member;

void fetch(const Tile tile, const uint first_depth) {
    [[unroll]] for (uint load = 0; load < LEFT_LOADS; load++) {
        const uint quad = load * THREADS + gl_LocalInvocationIndex;
        const uint row = clamp_row(tile.row + quad / DEPTH_QUADS);
        const uint depth = first_depth + quad % DEPTH_QUADS * 4;
        if (LEFT_QUADS % THREADS == 0 || quad < LEFT_QUADS) {
            next_left[load] = hook_load_left(tile.batch, row, depth);
        }
    }
    [[unroll]] for (uint load = 0; load < RIGHT_LOADS; load++) {
        const uint quad = load * THREADS + gl_LocalInvocationIndex;
        const uvec2 at = RIGHT_ALONG_DEPTH
            ? uvec2(clamp_column(tile.column + quad / DEPTH_QUADS),
                    first_depth + quad % DEPTH_QUADS * 4)
            : uvec2(first_depth + quad / COLUMN_QUADS, tile.column + quad % COLUMN_QUADS * 4);
        if (RIGHT_QUADS % THREADS == 0 || quad < RIGHT_QUADS) {
            next_right[load] = hook_load_right(tile.batch, at.x, at.y);
        }
    }
}

// Where a column starts when the right tile runs along the depth. The four columns of a quad are
// kept apart, so that neighbouring threads read neighbouring rows of the tile.
uint right_column_start(const uint column_quad, const uint lane) {
    return (lane * COLUMN_QUADS + column_quad) * PITCH;
}

void stash() {
    [[unroll]] for (uint load = 0; load < LEFT_LOADS; load++) {
        const uint quad = load * THREADS + gl_LocalInvocationIndex;
        if (LEFT_QUADS % THREADS == 0 || quad < LEFT_QUADS) {
            scratch[quad / DEPTH_QUADS * PITCH + quad % DEPTH_QUADS] = hook_widen_left(next_left[load]);
        }
    }
    [[unroll]] for (uint load = 0; load < RIGHT_LOADS; load++) {
        const uint quad = load * THREADS + gl_LocalInvocationIndex;
        const uint column = quad / DEPTH_QUADS;
        const uint place = RIGHT_ALONG_DEPTH
            ? right_column_start(column / 4, column % 4) + quad % DEPTH_QUADS
            : quad;
        if (RIGHT_QUADS % THREADS == 0 || quad < RIGHT_QUADS) {
            scratch[RIGHT_START + place] = hook_widen_right(next_right[load]);
        }
    }
}

void multiply(const uint down, const uint across) {
    [[unroll]] for (uint own = 0; own < SLICE_QUADS; own++) {
        const uint depth_quad = slice * SLICE_QUADS + own;
        // blocks[quad][depth] holds four columns.
        uvec4 blocks[THREAD_QUADS][4];
        [[unroll]] for (uint quad = 0; quad < THREAD_QUADS; quad++) {
            const uint column_quad = quad * THREADS_ACROSS + across;
            uvec4 block[4];
            [[unroll]] for (uint lane = 0; lane < 4; lane++) {
                block[lane] = scratch[RIGHT_START + (RIGHT_ALONG_DEPTH
                    ? right_column_start(column_quad, lane) + depth_quad
                    : (depth_quad * 4 + lane) * COLUMN_QUADS + column_quad)];
            }
            [[unroll]] for (uint depth = 0; depth < 4; depth++) {
                blocks[quad][depth] = RIGHT_ALONG_DEPTH
                    ? uvec4(block[0][depth], block[1][depth], block[2][depth], block[3][depth])
                    : block[depth];
            }
        }
        [[unroll]] for (uint row = 0; row < THREAD_ROWS; row++) {
            const uvec4 left = scratch[(row * THREADS_DOWN + down) * PITCH + depth_quad];
            [[unroll]] for (uint quad = 0; quad < THREAD_QUADS; quad++) {
                [[unroll]] for (uint depth = 0; depth < 4; depth++) {
                    sums[row][quad] =
                        multiply_add(uvec4(left[depth]), blocks[quad][depth], sums[row][quad]);
                }
            }
        }
    }
}

uint sum_of(const uint turn) {
    return turn * SLICES + slice;
}

bool has_turn(const uint turn) {
    return (turn + 1) * SLICES <= SUMS || sum_of(turn) < SUMS;
}

void add_up_slices() {
    [[unroll]] for (uint sum = 0; sum < SUMS; sum++) {
        const uvec4 values = sums[sum / THREAD_QUADS][sum % THREAD_QUADS];
        if (SLICES == 1) {
            results[sum] = values;
        } else {
            scratch[sum * THREADS + gl_LocalInvocationIndex] = values;
        }
    }
    if (SLICES > 1) {
        barrier();
        [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
            results[turn] = uvec4(0);
            [[unroll]] for (uint other = 0; other < THREADS; other += SLICE_THREADS) {
                const uint place = min(sum_of(turn), SUMS - 1) * THREADS + other + member;
                results[turn] = add(results[turn], scratch[place]);
            }
        }
    }
}

// True for the workgroup that is to store the tile.
bool add_up_splits(const Tile tile) {
    [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
        if (has_turn(turn)) {
            const uint quad = sum_of(turn) * SLICE_THREADS + member;
            publish_part(tile.index, tile.split, quad, results[turn]);
        }
    }
    if (!arrive_last(tile.index)) {
        return false;
    }
    [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
        if (has_turn(turn)) {
            const uint quad = sum_of(turn) * SLICE_THREADS + member;
            results[turn] = uvec4(0);
            [[unroll]] for (uint split = 0; split < SPLITS; split++) {
                results[turn] = add(results[turn], published_part(tile.index, split, quad));
            }
        }
    }
    return true;
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const Tile tile = locate_tile(workgroup);
    slice = SLICES == 1 ? 0 : gl_LocalInvocationIndex / SLICE_THREADS;
    member = gl_LocalInvocationIndex % SLICE_THREADS;
    const uint down = member / THREADS_ACROSS;
    const uint across = member % THREADS_ACROSS;
    [[unroll]] for (uint sum = 0; sum < SUMS; sum++) {
        sums[sum / THREAD_QUADS][sum % THREAD_QUADS] = uvec4(0);
    }

    fetch(tile, tile.depth);
    [[dont_unroll]] for (uint step = 1; step <= tile.steps; step++) {
        stash();
        barrier();
        if (step < tile.steps) {
            fetch(tile, tile.depth + step * TILE_DEPTH);
        }
        multiply(down, across);
        barrier();
    }

    add_up_slices();
    if (SPLITS > 1 && !add_up_splits(tile)) {
        return;
    }
    [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
        const uint row = tile.row + sum_of(turn) / THREAD_QUADS * THREADS_DOWN + down;
        const uint column = tile.column + (sum_of(turn) % THREAD_QUADS * THREADS_ACROSS + across) * 4;
        if (has_turn(turn) && row < hook_rows()) {
            hook_store(results[turn], tile.batch, row, column);
        }
    }
}
