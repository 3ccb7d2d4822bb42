#version 460

// Measures the fragment layout, which Vulkan leaves to the driver. One subgroup loads matrices
// whose elements are their own row-major positions, and each invocation reports those that it
// holds.

#include "kernel.glsl"
#include "coopmat.glsl"

// `fragment` is 0 for the left, 1 for the right and 2 for the accumulator.
void hook_report(const vec8 positions, const uint fragment, const uint invocation) {}

const uint SUMS_START = FRAGMENT_M * FRAGMENT_M / 8;

// An invocation that holds other than eight elements reports nothing but zeros.
#define REPORT(matrix, fragment)                                       \
    {                                                                  \
        vec8 positions = vec8(0.0);                                    \
        for (int element = 0; element < matrix.length(); element++) {  \
            if (matrix.length() == 8) {                                \
                positions[element / 4][element % 4] = matrix[element]; \
            }                                                          \
        }                                                              \
        hook_report(positions, fragment, gl_SubgroupInvocationID);     \
    }

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint invocation = gl_SubgroupInvocationID;
    const vec4 low = vec4(8 * invocation) + vec4(0.0, 1.0, 2.0, 3.0);
    const vec4 high = low + 4.0;
    shared_tiles[invocation] = pack_halves(low, high);
    shared_tiles[SUMS_START + 2 * invocation] = floatBitsToUint(low);
    shared_tiles[SUMS_START + 2 * invocation + 1] = floatBitsToUint(high);
    barrier();

    LeftFragment left;
    RightFragment right;
    AccumulatorFragment sum;
    coopMatLoad(left, shared_tiles, 0, FRAGMENT_M / 8, ROW_MAJOR);
    coopMatLoad(right, shared_tiles, 0, FRAGMENT_M / 8, ROW_MAJOR);
    coopMatLoad(sum, shared_tiles, SUMS_START, FRAGMENT_M / 4, ROW_MAJOR);
    REPORT(left, 0)
    REPORT(right, 1)
    REPORT(sum, 2)
}
