#version 460

// Counting sort of the rows of a gathered matmul by their matrix, in one workgroup.
//
// The rows of each matrix fill whole groups, and the rest of its last group is padding. Atomics
// leave the rows of a matrix in any order, which has no bearing on any row's result.

#include "kernel.glsl"

layout(constant_id = 1) const uint MATRICES = 1;
layout(constant_id = 2) const uint GROUP_ROWS = 1;

uint hook_rows() { return 0; }
uint hook_groups() { return 0; }
uint hook_matrix_of_row(const uint row) { return 0; }
void hook_store_group(const uint matrix, const uint rows, const uint group) {}
// `slot` counts through the rows of all groups.
void hook_store_row(const uint row, const uint slot) {}

shared uint counts[MATRICES];
shared uint next_slots[MATRICES];

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint thread = gl_LocalInvocationIndex;
    for (uint matrix = thread; matrix < MATRICES; matrix += THREADS) {
        counts[matrix] = 0;
    }
    barrier();
    for (uint row = thread; row < hook_rows(); row += THREADS) {
        atomicAdd(counts[hook_matrix_of_row(row)], 1);
    }
    barrier();

    for (uint matrix = thread; matrix < MATRICES; matrix += THREADS) {
        uint group = 0;
        for (uint earlier = 0; earlier < matrix; earlier++) {
            group += divide_up(counts[earlier], GROUP_ROWS);
        }
        next_slots[matrix] = group * GROUP_ROWS;
        for (uint first = 0; first < counts[matrix]; first += GROUP_ROWS) {
            hook_store_group(matrix, min(counts[matrix] - first, GROUP_ROWS), group++);
        }
        for (uint slot = next_slots[matrix] + counts[matrix]; slot < group * GROUP_ROWS; slot++) {
            hook_store_row(hook_rows(), slot);
        }
        for (; matrix == MATRICES - 1 && group < hook_groups(); group++) {
            hook_store_group(0, 0, group);
        }
    }
    barrier();
    for (uint row = thread; row < hook_rows(); row += THREADS) {
        hook_store_row(row, atomicAdd(next_slots[hook_matrix_of_row(row)], 1));
    }
}
