#version 460

// Non-max suppression. A workgroup takes the boxes of one image and class, which earlier passes
// have sorted by score.
//
// Candidates come one for each thread at a time. Each is first tried against all that is already
// kept; then the best survivor is kept and tried against the others, until none is left.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

#include "kernel.glsl"
#include "cooperative_group.glsl"

const uint NONE = 0xffffffffu;

layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer Scratch {
    uint words[];
};

uvec2 hook_scratch() { return uvec2(0); }
// Where in the scratch memory a row lists the boxes that it keeps.
uint hook_kept_list(const uint row) { return 0; }
uint hook_boxes() { return 0; }
uint hook_max_boxes() { return 0; }
float hook_iou_threshold() { return 0.0; }
float hook_score_threshold() { return 0.0; }
uint hook_sorted(const uint row, const uint place) { return 0; }
float hook_score(const uint row, const uint box) { return 0.0; }
vec4 hook_corners(const uint row, const uint box) { return vec4(0.0); }
void hook_store(const uint box, const uint row, const uint place) {}

// lavapipe performs a load whose address is uniform even where no invocation is active, as after a
// loop's last trip. So every such address is kept in range.
uint in_range(const uint number) {
    return min(number, hook_boxes() - 1);
}

// A box as its lower corner and then its upper one.
vec4 bounds_of(const uint row, const uint box) {
    const vec4 corners = hook_corners(row, in_range(box));
    return vec4(min(corners.xy, corners.zw), max(corners.xy, corners.zw));
}

float area_of(const vec4 bounds) {
    precise const vec2 sides = max(bounds.zw - bounds.xy, 0.0);
    precise const float area = sides.x * sides.y;
    return area;
}

bool overlaps(const vec4 first, const vec4 second) {
    const float common_area = area_of(vec4(max(first.xy, second.xy), min(first.zw, second.zw)));
    precise const float union_area = area_of(first) + area_of(second) - common_area;
    const float ratio = common_area > 0.0 ? math_divide(common_area, union_area) : 0.0;
    return ratio > hook_iou_threshold();
}

void main() {
    uint row;
    if (!begin_workgroup(row)) {
        return;
    }
    const uint thread = gl_LocalInvocationIndex;
    const uint list = hook_kept_list(row);
    uint kept = 0;
    for (uint first = 0; first < hook_boxes() && kept < hook_max_boxes(); first += THREADS) {
        const uint box = hook_sorted(row, in_range(first + thread));
        const float score = hook_score(row, box);
        const vec4 bounds = bounds_of(row, box);
        bool survives = first + thread < hook_boxes() && score > hook_score_threshold();
        for (uint place = 0; place < kept && survives; place++) {
            const uint other = Scratch(hook_scratch()).words[list + in_range(place)];
            survives = !overlaps(bounds, bounds_of(row, other));
        }

        while (kept < hook_max_boxes()) {
            const Accumulator claim = accumulator_of(survives ? thread : NONE);
            const uint best = group_reduce(claim, UNSIGNED_MIN, THREADS).words[0];
            if (best == NONE) {
                break;
            }
            if (thread == best) {
                Scratch(hook_scratch()).words[list + kept] = box;
                hook_store(box, row, kept);
            }
            kept++;
            const vec4 winner = bounds_of(row, hook_sorted(row, in_range(first + best)));
            survives = survives && thread != best && !overlaps(bounds, winner);
        }

        memoryBarrierBuffer();
        barrier();
        // NaNs sort first, so only a number that fails shows that all the rest will.
        if (group_any(score <= hook_score_threshold(), THREADS)) {
            break;
        }
    }
    for (uint place = kept + thread; place < hook_boxes(); place += THREADS) {
        hook_store(NONE, row, place);
    }
}
