#version 460

// Matrix product and convolution of f16 operands on cooperative matrices.
//
// Operand tiles pass through shared memory, fetched into registers one step ahead so that loads
// overlap arithmetic. Subgroups divide the tile's rows, its columns and, for a small tile, the depth
// of each step: a small product waits on memory, and more threads keep more loads in flight.
// Sums reach the store hook through the same shared memory, a band of fragments at a time.

#include "kernel.glsl"
#include "coopmat.glsl"
#include "gemm.glsl"
#include "merged_groups.glsl"

// Whether the right hook's lanes run along the depth. If not, they run along the columns.
layout(constant_id = 5) const bool RIGHT_ALONG_DEPTH = true;
layout(constant_id = 7) const uint SUBGROUPS_DOWN = 1;
layout(constant_id = 8) const uint SUBGROUPS_ACROSS = 1;
layout(constant_id = 9) const uint SLICES = 1;
// Two copies of the operand tiles save one of the two barriers of a step.
layout(constant_id = 10) const uint STAGES = 1;
// Rows of fragments that each subgroup hands to the store hook at once.
layout(constant_id = 11) const uint BAND_FRAGMENTS = 1;

uvec4 hook_load_left(const uint batch, const uint row, const uint depth) { return uvec4(0); }
// At (column, depth) if RIGHT_ALONG_DEPTH, else at (depth, column).
uvec4 hook_load_right(const uint batch, const uint outer, const uint inner) { return uvec4(0); }
Addends hook_load_addends(const uint batch, const uint row, const uint column) {
    Addends unset;
    return unset;
}
void hook_store(
    const Octet values, const Addends addends, const uint batch, const uint row, const uint column
) {}

const uint SUBGROUP_ROWS = TILE_ROWS / SUBGROUPS_DOWN;
const uint SUBGROUP_COLUMNS = TILE_COLUMNS / SUBGROUPS_ACROSS;
const uint SLICE_DEPTH = TILE_DEPTH / SLICES;
const uint FRAGMENTS_DOWN = SUBGROUP_ROWS / FRAGMENT_ROWS;
const uint FRAGMENTS_ACROSS = SUBGROUP_COLUMNS / FRAGMENT_COLUMNS;

// An operand tile is `lines` of `vectors`, eight f16 each.
const uint LEFT_VECTORS = TILE_DEPTH / 8;
const uint RIGHT_VECTORS = (RIGHT_ALONG_DEPTH ? TILE_DEPTH : TILE_COLUMNS) / 8;
const uint RIGHT_LINES = RIGHT_ALONG_DEPTH ? TILE_COLUMNS : TILE_DEPTH;
const uint LEFT_PITCH = LEFT_VECTORS + 1;
const uint RIGHT_PITCH = RIGHT_VECTORS + 1;
const uint RIGHT_START = TILE_ROWS * LEFT_PITCH;
const uint STAGE_VECTORS = RIGHT_START + RIGHT_LINES * RIGHT_PITCH;
// A thread keeps its place along a line, and loads from every so many lines.
const uint LEFT_SPACING = THREADS / LEFT_VECTORS;
const uint RIGHT_SPACING = THREADS / RIGHT_VECTORS;
const uint LEFT_LOADS = (TILE_ROWS + LEFT_SPACING - 1) / LEFT_SPACING;
const uint RIGHT_LOADS = (RIGHT_LINES + RIGHT_SPACING - 1) / RIGHT_SPACING;

const uint BANDS = FRAGMENTS_DOWN / BAND_FRAGMENTS;
const uint SUBGROUP_BAND_ROWS = BAND_FRAGMENTS * FRAGMENT_ROWS;
const uint BAND_ROWS = SUBGROUPS_DOWN * SUBGROUP_BAND_ROWS;
const uint BAND_PITCH = TILE_COLUMNS / 4 + 1;
const uint ROW_OCTETS = TILE_COLUMNS / 8;
const uint BAND_SPACING = THREADS / ROW_OCTETS;
const uint BAND_STORES = (BAND_ROWS + BAND_SPACING - 1) / BAND_SPACING;

uvec4 next_left[LEFT_LOADS];
uvec4 next_right[RIGHT_LOADS];
SumFragment sums[FRAGMENTS_DOWN][FRAGMENTS_ACROSS];
Addends addends[BAND_STORES];

// This subgroup's share of the tile.
uint down;
uint across;
uint slice;

// Whether a thread's `line` is one of `lines`, when threads take every `spacing`-th.
bool within(const uint line, const uint lines, const uint spacing) {
    return lines % spacing == 0 || line < lines;
}

void fetch(const Tile tile, const uint first_depth) {
    const uint thread = gl_LocalInvocationIndex;
    [[unroll]] for (uint load = 0; load < RIGHT_LOADS; load++) {
        const uint line = load * RIGHT_SPACING + thread / RIGHT_VECTORS;
        const uint lane = thread % RIGHT_VECTORS * 8;
        const uvec2 at = RIGHT_ALONG_DEPTH
            ? uvec2(clamp_column(tile.column + line), first_depth + lane)
            : uvec2(first_depth + line, tile.column + lane);
        if (within(line, RIGHT_LINES, RIGHT_SPACING)) {
            next_right[load] = hook_load_right(tile.batch, at.x, at.y);
        }
    }
    [[unroll]] for (uint load = 0; load < LEFT_LOADS; load++) {
        const uint line = load * LEFT_SPACING + thread / LEFT_VECTORS;
        const uint row = clamp_row(tile.row + line);
        const uint depth = first_depth + thread % LEFT_VECTORS * 8;
        if (within(line, TILE_ROWS, LEFT_SPACING)) {
            next_left[load] = hook_load_left(tile.batch, row, depth);
        }
    }
}

void stash(const uint stage) {
    const uint thread = gl_LocalInvocationIndex;
    [[unroll]] for (uint load = 0; load < RIGHT_LOADS; load++) {
        const uint line = load * RIGHT_SPACING + thread / RIGHT_VECTORS;
        if (within(line, RIGHT_LINES, RIGHT_SPACING)) {
            const uint place = RIGHT_START + line * RIGHT_PITCH + thread % RIGHT_VECTORS;
            scratch[stage + place] = next_right[load];
        }
    }
    [[unroll]] for (uint load = 0; load < LEFT_LOADS; load++) {
        const uint line = load * LEFT_SPACING + thread / LEFT_VECTORS;
        if (within(line, TILE_ROWS, LEFT_SPACING)) {
            scratch[stage + line * LEFT_PITCH + thread % LEFT_VECTORS] = next_left[load];
        }
    }
}

void multiply(const uint stage) {
    const uint first_column = across * SUBGROUP_COLUMNS;
    const uint first_depth = slice * SLICE_DEPTH;
    const uint left_start = stage + down * SUBGROUP_ROWS * LEFT_PITCH + first_depth / 8;
    const uint right_start = stage + RIGHT_START + (RIGHT_ALONG_DEPTH
        ? first_column * RIGHT_PITCH + first_depth / 8
        : first_depth * RIGHT_PITCH + first_column / 8);

    [[unroll]] for (uint depth = 0; depth < SLICE_DEPTH; depth += FRAGMENT_DEPTH) {
        RightFragment right[FRAGMENTS_ACROSS];
        [[unroll]] for (uint j = 0; j < FRAGMENTS_ACROSS; j++) {
            const uint column = j * FRAGMENT_COLUMNS;
            if (RIGHT_ALONG_DEPTH) {
                const uint start = right_start + column * RIGHT_PITCH + depth / 8;
                coopMatLoad(right[j], scratch, start, RIGHT_PITCH, COLUMN_MAJOR);
            } else {
                const uint start = right_start + depth * RIGHT_PITCH + column / 8;
                coopMatLoad(right[j], scratch, start, RIGHT_PITCH, ROW_MAJOR);
            }
        }
        [[unroll]] for (uint i = 0; i < FRAGMENTS_DOWN; i++) {
            LeftFragment left;
            const uint start = left_start + i * FRAGMENT_ROWS * LEFT_PITCH + depth / 8;
            coopMatLoad(left, scratch, start, LEFT_PITCH, ROW_MAJOR);
            [[unroll]] for (uint j = 0; j < FRAGMENTS_ACROSS; j++) {
                sums[i][j] = coopMatMulAdd(left, right[j], sums[i][j]);
            }
        }
    }
}

// The row of a band that this thread stores on its `turn`, and where that row is in the tile.
uint band_row(const uint turn) {
    return turn * BAND_SPACING + gl_LocalInvocationIndex / ROW_OCTETS;
}

uint tile_row(const uint band, const uint turn) {
    const uint row = band_row(turn);
    return BANDS == 1
        ? row
        : row / SUBGROUP_BAND_ROWS * SUBGROUP_ROWS + band * SUBGROUP_BAND_ROWS
            + row % SUBGROUP_BAND_ROWS;
}

uint tile_column() {
    return gl_LocalInvocationIndex % ROW_OCTETS * 8;
}

bool has_turn(const uint turn) {
    return within(band_row(turn), BAND_ROWS, BAND_SPACING);
}

// Where half `part` of this thread's octet is among the tile's partial sums.
uint partial_sum_place(const uint band, const uint turn, const uint part) {
    return (tile_row(band, turn) * 2 + part) * ROW_OCTETS + tile_column() / 8;
}

void publish_partial_sum(const Tile tile, const uint quad, const vec4 sum) {
    publish_part(tile.index, tile.split, quad, floatBitsToUint(sum));
}

vec4 total_of_partial_sums(const Tile tile, const uint quad) {
    vec4 total = vec4(0.0);
    [[unroll]] for (uint split = 0; split < SPLITS; split++) {
        total += uintBitsToFloat(published_part(tile.index, split, quad));
    }
    return total;
}

void load_addends(const Tile tile, const uint band) {
    const uint column = tile.column + tile_column();
    [[unroll]] for (uint turn = 0; turn < BAND_STORES; turn++) {
        const uint row = clamp_row(tile.row + tile_row(band, turn));
        addends[turn] = hook_load_addends(tile.batch, row, column);
    }
}

void store(const Tile tile, const uint band, const uint turn, const Octet values) {
    const uint row = tile.row + tile_row(band, turn);
    const uint column = tile.column + tile_column();
    if (row < hook_rows()) {
        hook_store(values, addends[turn], tile.batch, row, column);
        note_spoiled(band * BAND_STORES + turn, values);
    }
}

void mend(const Tile tile) {
    const uint column = tile.column + tile_column();
    [[dont_unroll]] for (uint place = 0; place < BANDS * BAND_STORES; place++) {
        const uint turn = place % BAND_STORES;
        const uint row = tile.row + tile_row(place / BAND_STORES, turn);
        if (has_turn(turn) && row < hook_rows() && is_spoiled(place)) {
            const Octet values = sum_within_groups(tile.batch, row, column);
            hook_store(values, hook_load_addends(tile.batch, row, column), tile.batch, row, column);
        }
    }
}

// Adds up the slices of one band, and stores the result or publishes it as a partial sum.
void finish_band(const Tile tile, const uint band) {
    barrier();
    const uint first_row = slice * BAND_ROWS + down * SUBGROUP_BAND_ROWS;
    [[unroll]] for (uint i = 0; i < BAND_FRAGMENTS; i++) {
        [[unroll]] for (uint j = 0; j < FRAGMENTS_ACROSS; j++) {
            const uint column = across * SUBGROUP_COLUMNS + j * FRAGMENT_COLUMNS;
            const uint start = (first_row + i * FRAGMENT_ROWS) * BAND_PITCH + column / 4;
            coopMatStore(sums[band * BAND_FRAGMENTS + i][j], scratch, start, BAND_PITCH, ROW_MAJOR);
        }
    }
    barrier();
    [[unroll]] for (uint turn = 0; turn < BAND_STORES; turn++) {
        if (has_turn(turn)) {
            const uint start = band_row(turn) * BAND_PITCH + tile_column() / 4;
            Octet values = read_octet(start);
            [[unroll]] for (uint other = 1; other < SLICES; other++) {
                values += read_octet(start + other * BAND_ROWS * BAND_PITCH);
            }
            if (SPLITS == 1) {
                store(tile, band, turn, values);
            } else {
                publish_partial_sum(tile, partial_sum_place(band, turn, 0), values[0]);
                publish_partial_sum(tile, partial_sum_place(band, turn, 1), values[1]);
            }
        }
    }
}

void finish_splits(const Tile tile, const uint band) {
    Octet totals[BAND_STORES];
    [[unroll]] for (uint turn = 0; turn < BAND_STORES; turn++) {
        if (has_turn(turn)) {
            totals[turn][0] = total_of_partial_sums(tile, partial_sum_place(band, turn, 0));
            totals[turn][1] = total_of_partial_sums(tile, partial_sum_place(band, turn, 1));
        }
    }
    [[unroll]] for (uint turn = 0; turn < BAND_STORES; turn++) {
        if (has_turn(turn)) {
            store(tile, band, turn, totals[turn]);
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const Tile tile = locate_tile(workgroup);
    across = gl_SubgroupID % SUBGROUPS_ACROSS;
    down = gl_SubgroupID / SUBGROUPS_ACROSS % SUBGROUPS_DOWN;
    slice = SLICES == 1 ? 0 : gl_SubgroupID / (SUBGROUPS_ACROSS * SUBGROUPS_DOWN);
    [[unroll]] for (uint sum = 0; sum < FRAGMENTS_DOWN * FRAGMENTS_ACROSS; sum++) {
        sums[sum / FRAGMENTS_ACROSS][sum % FRAGMENTS_ACROSS] = SumFragment(0.0);
    }

    fetch(tile, tile.depth);
    // A tile of one band is small enough to spare the registers for the whole loop.
    if (BANDS == 1) {
        load_addends(tile, 0);
    }
    [[dont_unroll]] for (uint step = 1; step <= tile.steps; step++) {
        const uint stage = step % STAGES * STAGE_VECTORS;
        stash(stage);
        barrier();
        if (step < tile.steps) {
            fetch(tile, tile.depth + step * TILE_DEPTH);
        }
        multiply(stage);
        if (STAGES == 1 && step < tile.steps) {
            barrier();
        }
    }

    [[unroll]] for (uint band = 0; band < BANDS; band++) {
        if (BANDS > 1 && SPLITS == 1) {
            load_addends(tile, band);
        }
        finish_band(tile, band);
    }
    if (SPLITS > 1 && arrive_last(tile.index)) {
        [[unroll]] for (uint band = 0; band < BANDS; band++) {
            if (BANDS > 1) {
                load_addends(tile, band);
            }
            finish_splits(tile, band);
        }
    }
    if (has_spoiled_turns()) {
        mend(tile);
    }
}
