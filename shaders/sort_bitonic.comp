#version 460

// Bitonic sort in shared memory, the first pass of a sort: each tile of a row becomes a sorted run.
// A workgroup takes several tiles if they are small.

#include "kernel.glsl"
#include "sort_entry.glsl"

layout(constant_id = 1) const uint TILE = 2;
// The entries of one workgroup: a multiple of TILE, and of twice THREADS.
layout(constant_id = 2) const uint ENTRIES = 2;
layout(constant_id = 3) const uint ENTRY_WORDS = 2;

// These count entries through all tiles of all rows. One that is past the end of its row loads as
// something that sorts last.
Entry hook_load(const uint entry) { return Entry(0, 0, 0); }
void hook_store(const Entry sorted, const uint entry) {}

shared uint words[ENTRY_WORDS * ENTRIES];

Entry get(const uint slot) {
    const uint low_key = ENTRY_WORDS > 2 ? words[(ENTRY_WORDS - 1) * ENTRIES + slot] : 0;
    return Entry(words[slot], words[ENTRIES + slot], low_key);
}

void put(const uint slot, const Entry entry) {
    words[slot] = entry.key;
    words[ENTRIES + slot] = entry.position;
    if (ENTRY_WORDS > 2) {
        words[(ENTRY_WORDS - 1) * ENTRIES + slot] = entry.low_key;
    }
}

// Orders each slot in the lower half of a block of twice `distance` with the slot that `mask` leads
// to in the upper half.
void order_pairs(const uint distance, const uint mask) {
    for (uint pair = gl_LocalInvocationIndex; pair < ENTRIES / 2; pair += THREADS) {
        const uint lower = 2 * pair - (pair & (distance - 1));
        const Entry first = get(lower);
        const Entry second = get(lower ^ mask);
        if (precedes(second, first)) {
            put(lower, second);
            put(lower ^ mask, first);
        }
    }
    barrier();
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    for (uint slot = gl_LocalInvocationIndex; slot < ENTRIES; slot += THREADS) {
        put(slot, hook_load(workgroup * ENTRIES + slot));
    }
    barrier();
    for (uint run = 1; run < TILE; run *= 2) {
        // Two sorted runs, the second read backwards, are bitonic.
        order_pairs(run, 2 * run - 1);
        for (uint distance = run / 2; distance > 0; distance /= 2) {
            order_pairs(distance, distance);
        }
    }
    for (uint slot = gl_LocalInvocationIndex; slot < ENTRIES; slot += THREADS) {
        hook_store(get(slot), workgroup * ENTRIES + slot);
    }
}
