// Mending the sums of a convolution whose groups were merged, with zeros between their weights.
//
// Zero times an infinity or NaN is NaN, so one group's input can spoil the sums of the others. A
// thread notes which of its octets have a NaN as it stores them. When it has stored them all, it sums
// those again within each column's own group, and stores them once more. That loop stays rolled and
// comes last, so it takes no registers from the product.

// The depth of a group as the model has it, or 0 if groups of floats were not merged.
layout(constant_id = 14) const uint GROUP_DEPTH = 0;

// The product of an input and a weight at one step of that depth.
float hook_group_term(const uint batch, const uint row, const uint column, const uint step) {
    return 0.0;
}

// A bit for each of this thread's turns to store. Turns that are 32 apart share one.
uint spoiled_turns = 0;

void note_spoiled(const uint turn, const Octet sums) {
    if (GROUP_DEPTH > 0) {
        const vec4 fours = sums[0] + sums[1];
        const uint total = floatBitsToUint((fours.x + fours.y) + (fours.z + fours.w));
        spoiled_turns |= uint((total & 0x7fffffffu) > 0x7f800000u) << turn % 32;
    }
}

bool has_spoiled_turns() {
    return GROUP_DEPTH > 0 && spoiled_turns != 0;
}

bool is_spoiled(const uint turn) {
    return (spoiled_turns >> turn % 32 & 1) == 1;
}

Octet sum_within_groups(const uint batch, const uint row, const uint first_column) {
    Octet sums = Octet(0.0);
    [[dont_unroll]] for (uint lane = 0; lane < 8; lane++) {
        const uint column = clamp_column(first_column + lane);
        float sum = 0.0;
        [[dont_unroll]] for (uint step = 0; step < GROUP_DEPTH; step++) {
            sum += hook_group_term(batch, row, column, step);
        }
        // Shifting each sum in needs no index that only the run knows.
        sums = Octet(vec4(sums[0].yzw, sums[1].x), vec4(sums[1].yzw, sum));
    }
    return sums;
}
