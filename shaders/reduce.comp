#version 460

// Tree reduction: reductions, pooling, arg-max and GEMV.
//
// An item is one accumulator, which a sequence of steps adds to. A cooperative group shares an
// item: each member accumulates every GROUP_SIZE-th step, and then the members are combined. Only
// the hooks look inside an accumulator, so this one shader serves every operator and element type.

#include "kernel.glsl"
#include "cooperative_group.glsl"

layout(constant_id = 1) const uint GROUP_SIZE = 1;
// Whether neighbouring threads take neighbouring steps, or else neighbouring items: whichever are
// neighbours in memory.
layout(constant_id = 2) const bool ADJACENT_STEPS = false;
// Steps that are unrolled, so that their loads are in flight together.
layout(constant_id = 3) const uint UNROLL = 1;

const uint ITEMS_PER_WORKGROUP = THREADS / GROUP_SIZE;

uint hook_items() { return 0; }
uint hook_steps(const uint item) { return 0; }
Accumulator hook_identity() { return accumulator_of(0); }
Accumulator hook_accumulate(const Accumulator sum, const uint item, const uint step) { return sum; }
void hook_store(const Accumulator sum, const uint item) {}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint thread = gl_LocalInvocationIndex;
    const uint member = ADJACENT_STEPS ? thread % GROUP_SIZE : thread / ITEMS_PER_WORKGROUP;
    const uint slot = ADJACENT_STEPS ? thread / GROUP_SIZE : thread % ITEMS_PER_WORKGROUP;
    const uint item = workgroup * ITEMS_PER_WORKGROUP + slot;
    const bool live = item < hook_items();

    Accumulator sum = hook_identity();
    if (live) {
        const uint steps = hook_steps(item);
        uint step = member;
        for (; step + (UNROLL - 1) * GROUP_SIZE < steps; step += UNROLL * GROUP_SIZE) {
            [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {
                sum = hook_accumulate(sum, item, step + ahead * GROUP_SIZE);
            }
        }
        for (; step < steps; step += GROUP_SIZE) {
            sum = hook_accumulate(sum, item, step);
        }
    }
    sum =
        strided_reduce(sum, COMBINE_BY_HOOK, GROUP_SIZE, ADJACENT_STEPS ? 1 : ITEMS_PER_WORKGROUP);
    if (live && member == 0) {
        hook_store(sum, item);
    }
}
