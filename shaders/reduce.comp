#version 460

// Folds a sequence of steps into each item: reductions, pooling, and products of integers or f64.
//
// A team of threads shares an item. Each member folds every TEAM-th step, and a tree in shared
// memory combines the members in a fixed order. Only the hooks look inside an accumulator, so this
// one shader serves every operator and element type.

#include "kernel.glsl"

layout(constant_id = 1) const uint TEAM = 1;
// Whether neighbouring threads take neighbouring steps, or else neighbouring items: whichever are
// neighbours in memory.
layout(constant_id = 2) const bool ADJACENT_STEPS = false;
// The words of an accumulator that the hooks use.
layout(constant_id = 3) const uint WORDS = 1;
// Steps that are unrolled, so that their loads are in flight together.
layout(constant_id = 4) const uint UNROLL = 1;

const uint ITEMS_PER_WORKGROUP = THREADS / TEAM;

struct Accumulator {
    uint words[8];
};

uint hook_items() { return 0; }
uint hook_steps() { return 0; }
Accumulator hook_identity() { Accumulator unset; return unset; }
Accumulator hook_fold(const Accumulator sum, const uint item, const uint step) { return sum; }
Accumulator hook_combine(const Accumulator first, const Accumulator second) { return first; }
void hook_store(const Accumulator sum, const uint item) {}

shared uint exchange[WORDS * THREADS];

Accumulator combine_team(Accumulator sum, const uint member) {
    const uint thread = gl_LocalInvocationIndex;
    const uint spacing = ADJACENT_STEPS ? 1 : ITEMS_PER_WORKGROUP;
    [[unroll]] for (uint distance = TEAM / 2; distance > 0; distance /= 2) {
        // Each round writes slots that no earlier round used, so one barrier is enough.
        if (member >= distance && member < 2 * distance) {
            [[unroll]] for (uint word = 0; word < WORDS; word++) {
                exchange[word * THREADS + thread] = sum.words[word];
            }
        }
        barrier();
        if (member < distance) {
            Accumulator other = sum;
            [[unroll]] for (uint word = 0; word < WORDS; word++) {
                other.words[word] = exchange[word * THREADS + thread + distance * spacing];
            }
            sum = hook_combine(sum, other);
        }
    }
    return sum;
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint thread = gl_LocalInvocationIndex;
    const uint member = ADJACENT_STEPS ? thread % TEAM : thread / ITEMS_PER_WORKGROUP;
    const uint slot = ADJACENT_STEPS ? thread / TEAM : thread % ITEMS_PER_WORKGROUP;
    const uint item = workgroup * ITEMS_PER_WORKGROUP + slot;
    const bool live = item < hook_items();

    Accumulator sum = hook_identity();
    if (live) {
        uint step = member;
        for (; step + (UNROLL - 1) * TEAM < hook_steps(); step += UNROLL * TEAM) {
            [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {
                sum = hook_fold(sum, item, step + ahead * TEAM);
            }
        }
        for (; step < hook_steps(); step += TEAM) {
            sum = hook_fold(sum, item, step);
        }
    }
    sum = combine_team(sum, member);
    if (live && member == 0) {
        hook_store(sum, item);
    }
}
