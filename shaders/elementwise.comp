#version 460

// Elementwise kernels, and others whose elements are independent: copies, gather, concat and pad.
//
// No value crosses the hooks, so this one shader serves every element type.

#include "kernel.glsl"

// The items of one thread, whose loads are in flight together.
layout(constant_id = 1) const uint UNROLL = 1;

uint hook_items() { return 0; }
// Computes and stores an item, which is one vector of the result.
void hook_compute(const uint item) {}

// The tail: the last few elements, which fill no vector and are computed singly.
uint hook_tail_length() { return 0; }
void hook_compute_tail(const uint element) {}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint first = workgroup * UNROLL * THREADS + gl_LocalInvocationIndex;
    if (first < hook_items()) {
        // Items past the last repeat it: a branch would make each load wait for the one before.
        [[unroll]] for (uint i = 0; i < UNROLL; i++) {
            hook_compute(i == 0 ? first : min(first + i * THREADS, hook_items() - 1));
        }
    }
    if (first < hook_tail_length()) {
        hook_compute_tail(first);
    }
}
