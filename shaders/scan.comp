#version 460

// Inclusive scan (prefix sum, product, minimum or maximum) along rows.
//
// A cooperative group scans one part of a row, a chunk at a time. Rows of several parts use
// reduce-then-scan: an earlier pass has found the total of each, so no workgroup waits for another.

#include "kernel.glsl"
#include "cooperative_group.glsl"

layout(constant_id = 1) const uint GROUP_SIZE = 1;
layout(constant_id = 2) const uint PARTS = 1;
// The neighbouring elements that a thread scans by itself, in each chunk.
layout(constant_id = 3) const uint RUN = 1;

uint hook_rows() { return 0; }
uint hook_part_length() { return 0; }
Accumulator hook_identity() { return accumulator_of(0); }
Accumulator hook_part_total(const uint row, const uint part) { return accumulator_of(0); }
// These take a position within a part. Past the end of the part or of the row, the one gives the
// identity and the other does nothing; past the last row, likewise.
Accumulator hook_load(const uint row, const uint part, const uint position) {
    return accumulator_of(0);
}
void hook_store(const Accumulator value, const uint row, const uint part, const uint position) {}

Accumulator total_before(const uint row, const uint part) {
    Accumulator total = hook_identity();
    for (uint other = group_rank(GROUP_SIZE); other < part && row < hook_rows();
         other += GROUP_SIZE) {
        total = hook_combine(total, hook_part_total(row, other));
    }
    return group_reduce(total, COMBINE_BY_HOOK, GROUP_SIZE);
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint group = (workgroup * THREADS + gl_LocalInvocationIndex) / GROUP_SIZE;
    const uint row = group / PARTS;
    const uint part = group % PARTS;

    Accumulator carry = PARTS > 1 ? total_before(row, part) : hook_identity();
    for (uint chunk = 0; chunk < hook_part_length(); chunk += GROUP_SIZE * RUN) {
        const uint first = chunk + group_rank(GROUP_SIZE) * RUN;
        Accumulator running[RUN];
        running[0] = hook_load(row, part, first);
        [[unroll]] for (uint element = 1; element < RUN; element++) {
            running[element] =
                hook_combine(running[element - 1], hook_load(row, part, first + element));
        }
        const Accumulator through = group_scan(running[RUN - 1], COMBINE_BY_HOOK, GROUP_SIZE);
        const Accumulator earlier = group_shuffle_up(through, 1, GROUP_SIZE);
        const Accumulator before =
            group_rank(GROUP_SIZE) == 0 ? carry : hook_combine(carry, earlier);
        [[unroll]] for (uint element = 0; element < RUN; element++) {
            hook_store(hook_combine(before, running[element]), row, part, first + element);
        }
        carry = hook_combine(carry, group_shuffle(through, GROUP_SIZE - 1, GROUP_SIZE));
    }
}
