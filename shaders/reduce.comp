#version 460

// Folds a sequence of steps into each item: reductions, pooling, and products of integers or f64.
//
// A team of threads shares an item. Each member folds every TEAM-th step, and then the members
// are combined. Only the hooks look inside an accumulator, so this one shader serves every operator
// and element type.

#include "kernel.glsl"
#include "cooperative_group.glsl"

layout(constant_id = 1) const uint TEAM = 1;
// Whether neighbouring threads take neighbouring steps, or else neighbouring items: whichever are
// neighbours in memory.
layout(constant_id = 2) const bool ADJACENT_STEPS = false;
// Steps that are unrolled, so that their loads are in flight together.
layout(constant_id = 3) const uint UNROLL = 1;

const uint ITEMS_PER_WORKGROUP = THREADS / TEAM;

uint hook_items() { return 0; }
uint hook_steps(const uint item) { return 0; }
Accumulator hook_identity() { return holding(0); }
Accumulator hook_fold(const Accumulator sum, const uint item, const uint step) { return sum; }
void hook_store(const Accumulator sum, const uint item) {}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint thread = gl_LocalInvocationIndex;
    const uint member = ADJACENT_STEPS ? thread % TEAM : thread / ITEMS_PER_WORKGROUP;
    const uint slot = ADJACENT_STEPS ? thread / TEAM : thread % ITEMS_PER_WORKGROUP;
    const uint item = workgroup * ITEMS_PER_WORKGROUP + slot;
    const bool live = item < hook_items();

    Accumulator sum = hook_identity();
    if (live) {
        const uint steps = hook_steps(item);
        uint step = member;
        for (; step + (UNROLL - 1) * TEAM < steps; step += UNROLL * TEAM) {
            [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {
                sum = hook_fold(sum, item, step + ahead * TEAM);
            }
        }
        for (; step < steps; step += TEAM) {
            sum = hook_fold(sum, item, step);
        }
    }
    sum = spaced_reduce(sum, AS_HOOKED, TEAM, ADJACENT_STEPS ? 1 : ITEMS_PER_WORKGROUP);
    if (live && member == 0) {
        hook_store(sum, item);
    }
}
