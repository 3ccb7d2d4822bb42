#version 460

// Independent items: elementwise arithmetic, copies, gather, concat and pad.
// No value crosses the hooks, so this one shader serves every element type.

#include "kernel.glsl"

// The items of one thread, whose loads are in flight together.
layout(constant_id = 1) const uint UNROLL = 1;

uint hook_items() { return 0; }
// Computes and stores the few neighbouring elements that make up an item.
void hook_compute(const uint item) {}

// The same for the single elements at the end, which are too few for an item.
uint hook_leftovers() { return 0; }
void hook_compute_leftover(const uint leftover) {}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint first = workgroup * UNROLL * THREADS + gl_LocalInvocationIndex;
    if (first < hook_items()) {
        // Items past the last repeat it: a branch would make each load wait for the one before.
        [[unroll]] for (uint own = 0; own < UNROLL; own++) {
            hook_compute(own == 0 ? first : min(first + own * THREADS, hook_items() - 1));
        }
    }
    if (first < hook_leftovers()) {
        hook_compute_leftover(first);
    }
}
