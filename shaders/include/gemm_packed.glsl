// Matrix product and convolution with weights that are stored in fragment order.
//
// Since the place of each element in a fragment is known, weights go from memory straight into
// fragments, 16 bytes a lane, and sums go straight from fragments to the store hook. So does the
// left operand, and then subgroups never wait for each other. Or it is STAGED in shared memory,
// which pays when several subgroups need the same rows.
//
// The shader that includes this defines the fragment types and, for them, SET_ELEMENT, `sum_bits` and
// `add_to`. An element is 16 bits: a float, or two bytes that are neighbours along the depth.

#include "fragment_layout.glsl"
#include "gemm.glsl"
#include "merged_groups.glsl"

layout(constant_id = 7) const uint SUBGROUPS_DOWN = 1;
layout(constant_id = 8) const uint SUBGROUPS_ACROSS = 1;
// Subgroups that divide the depth of a step, and add up their sums at the end.
layout(constant_id = 9) const uint SLICES = 1;
layout(constant_id = 10) const bool STAGED = false;
// Whether what goes straight into fragments is fetched a step ahead. That takes twice the registers;
// without it, other subgroups must cover the wait.
layout(constant_id = 11) const bool AHEAD = false;
// Whether there are registers to spare for loading the epilogue's addends before the product.
layout(constant_id = 12) const bool EARLY_ADDENDS = false;
// Bits to invert in each word of the left operand, which makes unsigned bytes signed.
layout(constant_id = 13) const uint FLIP = 0;

// The bits of eight sums.
struct Sums {
    uvec4 words[2];
};

uvec4 hook_load_left(const uint batch, const uint row, const uint depth) { return uvec4(0); }
// Laid out as [batch][block of columns][block of depth][fragment][lane], and padded with zeros.
uvec2 hook_weights() { return uvec2(0); }
Addends hook_load_addends(const uint batch, const uint row, const uint column) {
    Addends unset;
    return unset;
}
void hook_store(
    const Sums values, const Addends addends, const uint batch, const uint row, const uint column
) {}

layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Weights {
    uvec4 vectors[];
};
// The same, for loads that a compiler must not put off because it knows that they could wait.
layout(buffer_reference, std430, buffer_reference_align = 16) buffer PinnedWeights {
    uvec4 vectors[];
};

// The blocks of depth that each slice takes in a step.
const uint BLOCKS = TILE_DEPTH / SLICES / BLOCK;
const uint SUBGROUP_ROWS = TILE_ROWS / SUBGROUPS_DOWN;
const uint FRAGMENTS_DOWN = SUBGROUP_ROWS / FRAGMENT_ROWS;
const uint LANE_ROWS = SUBGROUP_ROWS / LANES_DOWN;
const uint BLOCKS_ACROSS = TILE_COLUMNS / SUBGROUPS_ACROSS / BLOCK;
const uint FRAGMENTS_ACROSS = BLOCKS_ACROSS * BLOCK_FRAGMENTS;
const uint BLOCK_LOADS = BLOCK_FRAGMENTS * BLOCK_FRAGMENTS;

const uint ROW_OCTETS = TILE_DEPTH / 8;
const uint STAGE_SPACING = STAGED ? THREADS / ROW_OCTETS : 1;
const uint STAGE_LOADS = STAGED ? (TILE_ROWS + STAGE_SPACING - 1) / STAGE_SPACING : 1;
const uint STAGE_PITCH = ROW_OCTETS + 1;
const uint STAGE_VECTORS = TILE_ROWS * STAGE_PITCH;

// A lane ends up with OCTETS octets of sums, which the slices take turns to finish.
const uint OCTETS = LANE_ROWS * BLOCKS_ACROSS;
const uint TURNS = (OCTETS + SLICES - 1) / SLICES;
const uint TURNS_TOGETHER = TURNS < 8 ? TURNS : 8;
const uint SLICE_THREADS = THREADS / SLICES;

uvec4 next_stage[STAGE_LOADS];
// With AHEAD, even and odd steps each have a set of these.
uvec4 left[2][BLOCKS][LANE_ROWS];
uvec4 right[2][BLOCKS][BLOCKS_ACROSS * BLOCK_LOADS];
SumFragment sums[FRAGMENTS_DOWN][FRAGMENTS_ACROSS];
Sums results[TURNS];
Addends addends[TURNS];

Tile tile;
uint thread;
uint slice;
// This subgroup's first row in the tile and first column in the result; this lane's first row in the
// tile, and its first place along a block.
uint subgroup_row;
uint first_column;
uint lane_row;
uint lane_start;
// This lane's first weights in each block of columns.
uvec2 weights[BLOCKS_ACROSS];

uvec2 advance(const uvec2 address, const uint vectors) {
    uint carry;
    const uint low = uaddCarry(address.x, vectors * 16, carry);
    return uvec2(low, address.y + carry);
}

uint depth_of(const uint step, const uint block) {
    return tile.depth + step * TILE_DEPTH + (slice * BLOCKS + block) * BLOCK;
}

bool is_within_depth(const uint depth) {
    return hook_depth() % (TILE_DEPTH * SPLITS) == 0 || depth < hook_depth();
}

// Past the depth this repeats the last block, which is never multiplied. A branch here would make the
// compiler copy registers, and so wait for them.
void fetch(const uint step, const uint set) {
    const uint last_depth = (hook_depth() - 1) / BLOCK * BLOCK;
    const bool is_exact = (STAGED || !AHEAD) && hook_depth() % (TILE_DEPTH * SPLITS) == 0;
    [[unroll]] for (uint block = 0; block < BLOCKS; block++) {
        const uint depth = is_exact ? depth_of(step, block) : min(depth_of(step, block), last_depth);
        [[unroll]] for (uint across = 0; across < BLOCKS_ACROSS; across++) {
            // Blocks that are known to follow each other share one address.
            const uint known = is_exact ? block : 0;
            const uvec2 source = advance(weights[across], (depth - known * BLOCK) * (BLOCK / 8));
            [[unroll]] for (uint load = 0; load < BLOCK_LOADS; load++) {
                const uint vector = (known * BLOCK_LOADS + load) * SUBGROUP_SIZE;
                right[set][block][across * BLOCK_LOADS + load] = STAGED && AHEAD
                    ? PinnedWeights(source).vectors[vector]
                    : Weights(source).vectors[vector];
            }
        }
        if (!STAGED) {
            [[unroll]] for (uint row = 0; row < LANE_ROWS; row++) {
                const uint source = clamp_row(tile.row + lane_row + row * LANES_DOWN);
                left[set][block][row] = hook_load_left(tile.batch, source, depth + lane_start);
            }
        }
    }
}

// A thread keeps its octet of a stage, and takes every so many rows.
uint stage_row(const uint load) {
    return load * STAGE_SPACING + thread / ROW_OCTETS;
}

bool has_stage_row(const uint load) {
    return (load + 1) * STAGE_SPACING <= TILE_ROWS || stage_row(load) < TILE_ROWS;
}

void fetch_stage(const uint step) {
    const uint depth = tile.depth + step * TILE_DEPTH + thread % ROW_OCTETS * 8;
    [[unroll]] for (uint load = 0; load < STAGE_LOADS; load++) {
        if (has_stage_row(load)) {
            const uint row = clamp_row(tile.row + stage_row(load));
            next_stage[load] = hook_load_left(tile.batch, row, depth);
        }
    }
}

// Each pair of an octet goes where a fragment's load will give it to the lane that would have loaded
// the octet directly. This needs a COLUMN_RUN of 2.
void stash_stage(const uint stage_start) {
    const uint octet = thread % ROW_OCTETS;
    const uint first_word = octet / LANES_ACROSS * (BLOCK / 2) + octet % LANES_ACROSS;
    [[unroll]] for (uint load = 0; load < STAGE_LOADS; load++) {
        const uint start = stage_start + stage_row(load) * STAGE_PITCH + first_word / 4;
        [[unroll]] for (uint pair = 0; pair < 4; pair++) {
            const uint word = pair * LANES_ACROSS;
            if (has_stage_row(load)) {
                scratch[start + word / 4][first_word % 4 + word % 4] = next_stage[load][pair] ^ FLIP;
            }
        }
    }
}

LeftFragment left_fragment(
    const uint stage_start, const uint set, const uint block, const uint i, const uint deep
) {
    LeftFragment fragment = LeftFragment(0);
    if (STAGED) {
        const uint depth = (slice * BLOCKS + block) * BLOCK + deep * FRAGMENT_DEPTH;
        const uint start = stage_start + (subgroup_row + i * FRAGMENT_ROWS) * STAGE_PITCH + depth / 8;
        coopMatLoad(fragment, scratch, start, STAGE_PITCH, ROW_MAJOR);
        return fragment;
    }
    [[unroll]] for (uint held = 0; held < 8; held++) {
        const uint slot = held / COLUMN_SLOTS;
        const uint column = held % COLUMN_SLOTS;
        const uvec4 octet = left[set][block][i * ROW_SLOTS + slot] ^ FLIP;
        SET_ELEMENT(fragment, element_at(slot, column), octet, deep * COLUMN_SLOTS + column);
    }
    return fragment;
}

void multiply(const uint stage_start, const uint set, const uint block) {
    [[unroll]] for (uint deep = 0; deep < BLOCK_FRAGMENTS; deep++) {
        [[unroll]] for (uint i = 0; i < FRAGMENTS_DOWN; i++) {
            const LeftFragment factor = left_fragment(stage_start, set, block, i, deep);
            [[unroll]] for (uint j = 0; j < FRAGMENTS_ACROSS; j++) {
                const uint load =
                    j / BLOCK_FRAGMENTS * BLOCK_LOADS + deep * BLOCK_FRAGMENTS + j % BLOCK_FRAGMENTS;
                RightFragment weight = RightFragment(0);
                [[unroll]] for (uint held = 0; held < 8; held++) {
                    SET_ELEMENT(weight, held, right[set][block][load], held);
                }
                sums[i][j] = coopMatMulAdd(factor, weight, sums[i][j]);
            }
        }
    }
}

// Hardware may be able to wait only for all of a thread's loads at once. So everything that is
// fetched ahead is asked for together, right after the wait for the last lot.
void take_step(const uint step, const uint set) {
    if (!AHEAD) {
        fetch(step, set);
    }
    // Two stages take turns, so that one barrier a step is enough.
    const uint stage_start = (AHEAD ? set : step % 2) * STAGE_VECTORS;
    if (STAGED) {
        stash_stage(stage_start);
        if (AHEAD) {
            barrier();
        }
        if (tile.steps > 1 && (AHEAD || step + 1 < tile.steps)) {
            fetch_stage(AHEAD ? min(step + 1, tile.steps - 1) : step + 1);
        }
    }
    if (AHEAD && tile.steps > 1) {
        fetch(min(step + 1, tile.steps - 1), 1 - set);
    }
    if (STAGED && !AHEAD) {
        barrier();
    }
    [[unroll]] for (uint block = 0; block < BLOCKS; block++) {
        if (is_within_depth(depth_of(step, block))) {
            multiply(stage_start, set, block);
        }
    }
}

Sums sums_of(const uint octet) {
    const uint row = octet / BLOCKS_ACROSS;
    Sums values;
    [[unroll]] for (uint column = 0; column < 8; column++) {
        const uint j = octet % BLOCKS_ACROSS * BLOCK_FRAGMENTS + column / COLUMN_SLOTS;
        const uint element = element_at(row % ROW_SLOTS, column % COLUMN_SLOTS);
        values.words[column / 4][column % 4] = sum_bits(sums[row / ROW_SLOTS][j][element]);
    }
    return values;
}

uint octet_of(const uint turn) {
    return turn * SLICES + slice;
}

bool has_turn(const uint turn) {
    return (turn + 1) * SLICES <= OCTETS || octet_of(turn) < OCTETS;
}

// Rows past the last have repeated its sums, so they can repeat its stores too. Branching around
// them would keep the compiler from sharing work among a lane's octets.
uint result_row(const uint turn) {
    return clamp_row(tile.row + lane_row + octet_of(turn) / BLOCKS_ACROSS * LANES_DOWN);
}

uint result_column(const uint turn) {
    return first_column + octet_of(turn) % BLOCKS_ACROSS * BLOCK + lane_start;
}

void load_addends(const uint turn) {
    if (has_turn(turn)) {
        addends[turn] = hook_load_addends(tile.batch, result_row(turn), result_column(turn));
    }
}

void add_up_slices() {
    if (STAGED) {
        barrier();
    }
    [[unroll]] for (uint octet = 0; octet < OCTETS; octet++) {
        const Sums values = sums_of(octet);
        scratch[2 * octet * THREADS + thread] = values.words[0];
        scratch[(2 * octet + 1) * THREADS + thread] = values.words[1];
    }
    barrier();
    [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
        results[turn] = Sums(uvec4[2](uvec4(0), uvec4(0)));
        if (has_turn(turn)) {
            const uint start = 2 * octet_of(turn) * THREADS + thread % SLICE_THREADS;
            [[unroll]] for (uint other = 0; other < THREADS; other += SLICE_THREADS) {
                add_to(results[turn].words[0], scratch[start + other]);
                add_to(results[turn].words[1], scratch[start + THREADS + other]);
            }
        }
    }
}

// True for the workgroup that is to store the tile.
bool add_up_splits() {
    [[unroll]] for (uint part = 0; part < 2 * TURNS; part++) {
        const uint quad = (2 * octet_of(part / 2) + part % 2) * SLICE_THREADS;
        if (has_turn(part / 2)) {
            const uvec4 words = results[part / 2].words[part % 2];
            publish_part(tile.index, tile.split, quad + thread % SLICE_THREADS, words);
        }
    }
    if (!arrive_last(tile.index)) {
        return false;
    }
    [[unroll]] for (uint part = 0; part < 2 * TURNS; part++) {
        const uint quad = (2 * octet_of(part / 2) + part % 2) * SLICE_THREADS;
        if (has_turn(part / 2)) {
            uvec4 total = uvec4(0);
            [[unroll]] for (uint split = 0; split < SPLITS; split++) {
                add_to(total, published_part(tile.index, split, quad + thread % SLICE_THREADS));
            }
            results[part / 2].words[part % 2] = total;
        }
    }
    return true;
}

void store_results() {
    [[unroll]] for (uint first = 0; first < TURNS; first += TURNS_TOGETHER) {
        const uint end = min(first + TURNS_TOGETHER, TURNS);
        [[unroll]] for (uint turn = first; turn < end; turn++) {
            if (!EARLY_ADDENDS) {
                load_addends(turn);
            }
        }
        [[unroll]] for (uint turn = first; turn < end; turn++) {
            const uint row = result_row(turn);
            if (has_turn(turn)) {
                hook_store(results[turn], addends[turn], tile.batch, row, result_column(turn));
                const uvec4 words[2] = results[turn].words;
                note_spoiled(turn, Octet(uintBitsToFloat(words[0]), uintBitsToFloat(words[1])));
            }
        }
    }
}

void mend_results() {
    [[dont_unroll]] for (uint turn = 0; turn < TURNS; turn++) {
        if (has_turn(turn) && is_spoiled(turn)) {
            const uint row = result_row(turn);
            const uint column = result_column(turn);
            const Octet mended = sum_within_groups(tile.batch, row, column);
            const Sums values = Sums(uvec4[2](floatBitsToUint(mended[0]), floatBitsToUint(mended[1])));
            hook_store(values, hook_load_addends(tile.batch, row, column), tile.batch, row, column);
        }
    }
}

void locate_lane() {
    const uint lane = gl_SubgroupInvocationID;
    const uint across = gl_SubgroupID % SUBGROUPS_ACROSS;
    const uint down = gl_SubgroupID / SUBGROUPS_ACROSS % SUBGROUPS_DOWN;
    thread = gl_SubgroupID * SUBGROUP_SIZE + lane;
    slice = SLICES == 1 ? 0 : gl_SubgroupID / (SUBGROUPS_ACROSS * SUBGROUPS_DOWN);
    subgroup_row = down * SUBGROUP_ROWS;
    lane_row = subgroup_row + lane / LANES_ACROSS;
    lane_start = lane % LANES_ACROSS * 8;
    first_column = tile.column + across * BLOCKS_ACROSS * BLOCK;

    const uint blocks = divide_up(hook_columns(), BLOCK);
    const uint vectors = divide_up(hook_depth(), BLOCK) * BLOCK_LOADS * SUBGROUP_SIZE;
    [[unroll]] for (uint own = 0; own < BLOCKS_ACROSS; own++) {
        const uint block = tile.batch * blocks + min(first_column / BLOCK + own, blocks - 1);
        weights[own] = advance(hook_weights(), block * vectors + lane);
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    tile = locate_tile(workgroup);
    locate_lane();
    [[unroll]] for (uint sum = 0; sum < FRAGMENTS_DOWN * FRAGMENTS_ACROSS; sum++) {
        sums[sum / FRAGMENTS_ACROSS][sum % FRAGMENTS_ACROSS] = SumFragment(0);
    }

    if (STAGED) {
        fetch_stage(0);
    }
    if (AHEAD) {
        fetch(0, 0);
    }
    if (EARLY_ADDENDS) {
        [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
            load_addends(turn);
        }
    }
    // The grid has one layer. Not knowing the count, a compiler cannot flatten a short loop and then
    // put off each load until it is needed.
    const uint steps = tile.steps + (AHEAD ? gl_WorkGroupID.z : 0);
    [[dont_unroll]] for (uint step = 0; step < steps; step += AHEAD ? 2 : 1) {
        take_step(step, 0);
        if (AHEAD && tile.steps > 1 && (tile.steps % 2 == 0 || step + 1 < steps)) {
            take_step(step + 1, 1);
        }
    }

    if (SLICES > 1) {
        add_up_slices();
    } else {
        [[unroll]] for (uint turn = 0; turn < TURNS; turn++) {
            results[turn] = sums_of(turn);
        }
    }
    if (SPLITS == 1 || add_up_splits()) {
        store_results();
    }
    if (has_spoiled_turns()) {
        mend_results();
    }
}
