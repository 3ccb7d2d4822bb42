#version 460

// Reports what each function of `cooperative_group.glsl` gives each thread. Only tests embed it.

#include "kernel.glsl"
#include "cooperative_group.glsl"

layout(constant_id = 1) const uint GROUP_SIZE = 1;

void hook_report(const uint word, const uint collective, const uint thread) {}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint thread = gl_LocalInvocationIndex;
    const Accumulator own = accumulator_of(thread * thread + 1);
    hook_report(group_rank(GROUP_SIZE), 0, thread);
    hook_report(group_shuffle(own, 5 * thread + 3, GROUP_SIZE).words[0], 1, thread);
    hook_report(group_shuffle_up(own, 3, GROUP_SIZE).words[0], 2, thread);
    hook_report(group_shuffle_down(own, 1, GROUP_SIZE).words[0], 3, thread);
    hook_report(group_shuffle_xor(own, GROUP_SIZE - 1, GROUP_SIZE).words[0], 4, thread);
    hook_report(group_ballot(thread % 3 == 0, min(GROUP_SIZE, 32)), 5, thread);
    hook_report(uint(group_any(thread == 37, GROUP_SIZE)), 6, thread);
    hook_report(uint(group_all(thread != 70, GROUP_SIZE)), 7, thread);
    hook_report(group_reduce(own, COMBINE_BY_HOOK, GROUP_SIZE).words[0], 8, thread);
    hook_report(
        strided_reduce(own, COMBINE_BY_HOOK, GROUP_SIZE, THREADS / GROUP_SIZE).words[0], 9, thread);
    hook_report(group_scan(own, COMBINE_BY_HOOK, GROUP_SIZE).words[0], 10, thread);
}
