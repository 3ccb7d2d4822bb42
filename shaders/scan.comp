#version 460

// Running sums, products, minima and maxima along rows.
//
// A team scans one part of a row, a chunk at a time. If rows are cut into several parts, an earlier
// pass has found the total of each, so no workgroup waits for another.

#include "kernel.glsl"
#include "cooperative_group.glsl"

layout(constant_id = 1) const uint TEAM = 1;
layout(constant_id = 2) const uint PARTS = 1;
// The neighbouring elements that a thread scans by itself, in each chunk.
layout(constant_id = 3) const uint RUN = 1;

uint hook_rows() { return 0; }
uint hook_part_length() { return 0; }
Accumulator hook_identity() { return holding(0); }
Accumulator hook_total(const uint row, const uint part) { return holding(0); }
// These take a position within a part. Past the end of the part or of the row, the one gives the
// identity and the other does nothing; past the last row, likewise.
Accumulator hook_load(const uint row, const uint part, const uint position) { return holding(0); }
void hook_store(const Accumulator value, const uint row, const uint part, const uint position) {}

Accumulator total_before(const uint row, const uint part) {
    Accumulator total = hook_identity();
    for (uint other = team_rank(TEAM); other < part && row < hook_rows(); other += TEAM) {
        total = hook_combine(total, hook_total(row, other));
    }
    return team_reduce(total, AS_HOOKED, TEAM);
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint team = (workgroup * THREADS + gl_LocalInvocationIndex) / TEAM;
    const uint row = team / PARTS;
    const uint part = team % PARTS;

    Accumulator carry = PARTS > 1 ? total_before(row, part) : hook_identity();
    for (uint chunk = 0; chunk < hook_part_length(); chunk += TEAM * RUN) {
        const uint first = chunk + team_rank(TEAM) * RUN;
        Accumulator running[RUN];
        running[0] = hook_load(row, part, first);
        [[unroll]] for (uint lane = 1; lane < RUN; lane++) {
            running[lane] = hook_combine(running[lane - 1], hook_load(row, part, first + lane));
        }
        const Accumulator through = team_scan(running[RUN - 1], AS_HOOKED, TEAM);
        const Accumulator earlier = team_shuffle_up(through, 1, TEAM);
        const Accumulator before = team_rank(TEAM) == 0 ? carry : hook_combine(carry, earlier);
        [[unroll]] for (uint lane = 0; lane < RUN; lane++) {
            hook_store(hook_combine(before, running[lane]), row, part, first + lane);
        }
        carry = hook_combine(carry, team_shuffle(through, TEAM - 1, TEAM));
    }
}
