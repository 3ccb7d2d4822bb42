#version 460

// Multiway merge, the later passes of a sort: every `hook_fan_in` sorted runs become one.
//
// An entry's place in the merged run is the number of entries before it in all of those runs, so
// each thread finds one entry's place alone, by binary searches.

#include "kernel.glsl"
#include "sort_entry.glsl"

uint hook_rows() { return 0; }
uint hook_runs_per_row() { return 0; }
uint hook_fan_in() { return 0; }
// The room that each run has, and the entries that one holds.
uint hook_run_capacity() { return 0; }
uint hook_run_length(const uint run) { return 0; }
// Entries with a place from here on are not wanted.
uint hook_wanted() { return 0; }
Entry hook_load(const uint row, const uint run, const uint place) { return Entry(0, 0, 0); }
void hook_store(const Entry entry, const uint row, const uint merged_run, const uint place) {}

uint count_before(const Entry entry, const uint row, const uint run) {
    uint low = 0;
    uint high = hook_run_length(run);
    while (low < high) {
        const uint middle = (low + high) / 2;
        if (precedes(hook_load(row, run, middle), entry)) {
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
    const uint item = workgroup * THREADS + gl_LocalInvocationIndex;
    const uint run = item / hook_run_capacity() % hook_runs_per_row();
    const uint row = item / hook_run_capacity() / hook_runs_per_row();
    uint place = item % hook_run_capacity();
    if (row >= hook_rows() || place >= hook_run_length(run)) {
        return;
    }
    const Entry entry = hook_load(row, run, place);
    const uint merged_run = run / hook_fan_in();
    const uint first = merged_run * hook_fan_in();
    const uint end = min(first + hook_fan_in(), hook_runs_per_row());
    for (uint other = first; other < end && place < hook_wanted(); other++) {
        if (other != run) {
            place += count_before(entry, row, other);
        }
    }
    if (place < hook_wanted()) {
        hook_store(entry, row, merged_run, place);
    }
}
