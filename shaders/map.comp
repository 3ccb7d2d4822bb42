#version 460

// One independent item per thread: elementwise arithmetic, copies, gather, concat and pad.
// No value crosses the hook, so this one shader serves every element type.

#include "kernel.glsl"

uint hook_items() { return 0; }

// Computes and stores the few neighbouring elements that make up an item.
void hook_compute(const uint item) {}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint item = workgroup * THREADS + gl_LocalInvocationIndex;
    if (item < hook_items()) {
        hook_compute(item);
    }
}
