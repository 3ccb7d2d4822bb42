// Cooperative matrices whose elements are known lane by lane, as `fragment_probe.comp` found them.
//
// Fragments are square, and a lane holds eight elements. In a left or a sum fragment the lanes form
// a grid that is LANES_ACROSS wide. A lane holds COLUMN_SLOTS elements of each of ROW_SLOTS rows,
// which are LANES_DOWN apart. A kernel treats the slots of ROW_SLOTS fragments side by side as eight
// neighbours, and the right operand is permuted to match.

layout(constant_id = 24) const uint LANES_ACROSS = 4;
// How many consecutive elements of a lane are in one row, and how many of them in adjacent columns.
layout(constant_id = 25) const uint ROW_RUN = 4;
layout(constant_id = 26) const uint COLUMN_RUN = 2;

const uint SUBGROUP_SIZE = FRAGMENT_ROWS * FRAGMENT_COLUMNS / 8;
const uint LANES_DOWN = SUBGROUP_SIZE / LANES_ACROSS;
const uint ROW_SLOTS = FRAGMENT_ROWS / LANES_DOWN;
const uint COLUMN_SLOTS = 8 / ROW_SLOTS;
// The side of a block: the square that the octets of one row of lanes span.
const uint BLOCK = 8 * LANES_ACROSS;
const uint BLOCK_FRAGMENTS = ROW_SLOTS;

uint element_at(const uint row_slot, const uint column_slot) {
    return (column_slot / ROW_RUN * ROW_SLOTS + row_slot) * ROW_RUN + column_slot % ROW_RUN;
}

// What a kernel takes a column of some fragments side by side to be.
uint octet_order(const uint column) {
    const uint run = column % BLOCK / COLUMN_RUN;
    const uint in_octet = run / LANES_ACROSS * COLUMN_RUN + column % COLUMN_RUN;
    return column / BLOCK * BLOCK + run % LANES_ACROSS * 8 + in_octet;
}

float16_t half_of(const uvec4 octet, const uint position) {
    return unpackFloat2x16(octet[position / 2])[position % 2];
}
