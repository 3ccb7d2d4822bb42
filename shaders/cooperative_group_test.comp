#version 460

// Reports what each collective gives each thread, for every size of team. Only tests embed it.

#include "kernel.glsl"
#include "cooperative_group.glsl"

layout(constant_id = 1) const uint TEAM = 1;

void hook_report(const uint word, const uint collective, const uint thread) {}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint thread = gl_LocalInvocationIndex;
    const Accumulator own = holding(thread * thread + 1);
    hook_report(team_rank(TEAM), 0, thread);
    hook_report(team_shuffle(own, 5 * thread + 3, TEAM).words[0], 1, thread);
    hook_report(team_shuffle_up(own, 3, TEAM).words[0], 2, thread);
    hook_report(team_shuffle_down(own, 1, TEAM).words[0], 3, thread);
    hook_report(team_shuffle_xor(own, TEAM - 1, TEAM).words[0], 4, thread);
    hook_report(team_ballot(thread % 3 == 0, min(TEAM, 32)), 5, thread);
    hook_report(uint(team_any(thread == 37, TEAM)), 6, thread);
    hook_report(uint(team_all(thread != 70, TEAM)), 7, thread);
    hook_report(team_reduce(own, AS_HOOKED, TEAM).words[0], 8, thread);
    hook_report(spaced_reduce(own, AS_HOOKED, TEAM, THREADS / TEAM).words[0], 9, thread);
    hook_report(team_scan(own, AS_HOOKED, TEAM).words[0], 10, thread);
}
