// The fragment layout: which invocation holds which element of a cooperative matrix, as
// `fragment_probe.comp` found it.
//
// Fragments are square, and an invocation holds eight elements. In a left or an accumulator
// fragment the invocations form a grid of INVOCATIONS_M by INVOCATIONS_N. Each holds COLUMN_SLOTS
// elements of each of ROW_SLOTS rows, which are INVOCATIONS_M apart. A kernel treats an
// invocation's slots in ROW_SLOTS adjacent fragments as one vector of eight consecutive columns,
// and the right operand is permuted to match.

layout(constant_id = 24) const uint INVOCATIONS_N = 4;
// How many of an invocation's consecutive elements are in one row, and how many in adjacent
// columns.
layout(constant_id = 25) const uint ROW_RUN = 4;
layout(constant_id = 26) const uint COLUMN_RUN = 2;

const uint SUBGROUP_SIZE = FRAGMENT_M * FRAGMENT_N / 8;
const uint INVOCATIONS_M = SUBGROUP_SIZE / INVOCATIONS_N;
const uint ROW_SLOTS = FRAGMENT_M / INVOCATIONS_M;
const uint COLUMN_SLOTS = 8 / ROW_SLOTS;
// The side of a block: the square that the vectors of one row of invocations span.
const uint BLOCK = 8 * INVOCATIONS_N;
const uint BLOCK_FRAGMENTS = ROW_SLOTS;

uint element_at(const uint row_slot, const uint column_slot) {
    return (column_slot / ROW_RUN * ROW_SLOTS + row_slot) * ROW_RUN + column_slot % ROW_RUN;
}

// The column of the operand that a kernel keeps in this column of adjacent fragments.
uint permuted_column(const uint column) {
    const uint run = column % BLOCK / COLUMN_RUN;
    const uint component = run / INVOCATIONS_N * COLUMN_RUN + column % COLUMN_RUN;
    return column / BLOCK * BLOCK + run % INVOCATIONS_N * 8 + component;
}

float16_t half_of(const uvec4 halves, const uint position) {
    return unpackFloat2x16(halves[position / 2])[position % 2];
}
