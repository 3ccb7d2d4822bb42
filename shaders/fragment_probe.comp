#version 460

// Finds which elements of a cooperative matrix each lane holds, which Vulkan leaves to the driver.
// One subgroup loads matrices whose elements are their own row-major positions, and reports them.

#include "kernel.glsl"
#include "coopmat.glsl"

// `fragment` is 0 for the left, 1 for the right and 2 for the sum.
void hook_report(const Octet positions, const uint fragment, const uint lane) {}

const uint SUMS_START = FRAGMENT_ROWS * FRAGMENT_ROWS / 8;

// A lane that holds other than eight elements reports nothing but zeros.
#define REPORT(held, fragment)                                        \
    {                                                                 \
        Octet positions = Octet(0.0);                                 \
        for (int element = 0; element < held.length(); element++) {   \
            if (held.length() == 8) {                                 \
                positions[element / 4][element % 4] = held[element];  \
            }                                                         \
        }                                                             \
        hook_report(positions, fragment, gl_SubgroupInvocationID);    \
    }

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint lane = gl_SubgroupInvocationID;
    const vec4 low = vec4(8 * lane) + vec4(0.0, 1.0, 2.0, 3.0);
    const vec4 high = low + 4.0;
    scratch[lane] = pack_halves(low, high);
    scratch[SUMS_START + 2 * lane] = floatBitsToUint(low);
    scratch[SUMS_START + 2 * lane + 1] = floatBitsToUint(high);
    barrier();

    LeftFragment left;
    RightFragment right;
    SumFragment sum;
    coopMatLoad(left, scratch, 0, FRAGMENT_ROWS / 8, ROW_MAJOR);
    coopMatLoad(right, scratch, 0, FRAGMENT_ROWS / 8, ROW_MAJOR);
    coopMatLoad(sum, scratch, SUMS_START, FRAGMENT_ROWS / 4, ROW_MAJOR);
    REPORT(left, 0)
    REPORT(right, 1)
    REPORT(sum, 2)
}
