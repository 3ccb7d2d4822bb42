// Cooperative matrices whose elements are known lane by lane, as `fragment_probe.comp` found them.
//
// Fragments are square, and a lane holds eight elements. In a left or a sum fragment the lanes form
// a grid that is LANES_ACROSS wide. A lane holds COLUMN_SLOTS elements of each of ROW_SLOTS rows,
// which are LANES_DOWN apart. Which columns those are is of no concern to a kernel: it treats the
// slots of ROW_SLOTS fragments side by side as eight neighbours, and the host permutes the right
// operand to match.

layout(constant_id = 24) const uint LANES_ACROSS = 4;
// How many consecutive elements of a lane are in one row.
layout(constant_id = 25) const uint LEFT_RUN = 2;
layout(constant_id = 26) const uint SUM_RUN = 2;

const uint SUBGROUP_SIZE = FRAGMENT_ROWS * FRAGMENT_COLUMNS / 8;
const uint LANES_DOWN = SUBGROUP_SIZE / LANES_ACROSS;
const uint ROW_SLOTS = FRAGMENT_ROWS / LANES_DOWN;
const uint COLUMN_SLOTS = 8 / ROW_SLOTS;
// The side of a block: the square that the octets of one row of lanes span.
const uint BLOCK = 8 * LANES_ACROSS;
const uint BLOCK_FRAGMENTS = ROW_SLOTS;

uint element_at(const uint run, const uint row_slot, const uint column_slot) {
    return (column_slot / run * ROW_SLOTS + row_slot) * run + column_slot % run;
}

float16_t half_of(const uvec4 octet, const uint position) {
    return unpackFloat2x16(octet[position / 2])[position % 2];
}
