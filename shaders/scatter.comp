#version 460

// Scatter with a reduction: each element combines the updates to its row, in their order.
//
// Earlier passes have sorted the updates by row. Atomic arithmetic would need no sort, but would
// round differently from run to run.

#include "kernel.glsl"
#include "sort_entry.glsl"

uint hook_elements() { return 0; }
uint hook_columns() { return 0; }
uint hook_updates() { return 0; }
// Its key is the row that an update goes to.
Entry hook_sorted(const uint place) { return Entry(0, 0, 0); }
// A value of any type crosses these hooks as two words.
uvec2 hook_load(const uint element) { return uvec2(0); }
uvec2 hook_update(const uvec2 value, const uint update, const uint column) { return value; }
void hook_store(const uvec2 value, const uint element) {}

uint first_update_from(const uint row) {
    uint low = 0;
    uint high = hook_updates();
    while (low < high) {
        const uint middle = (low + high) / 2;
        if (hook_sorted(middle).key < row) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint element = workgroup * THREADS + gl_LocalInvocationIndex;
    if (element >= hook_elements()) {
        return;
    }
    const uint row = element / hook_columns();
    uvec2 value = hook_load(element);
    for (uint place = first_update_from(row); place < hook_updates(); place++) {
        const Entry update = hook_sorted(place);
        if (update.key != row) {
            break;
        }
        value = hook_update(value, update.position, element % hook_columns());
    }
    hook_store(value, element);
}
