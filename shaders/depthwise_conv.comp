#version 460

// Depthwise convolution, channels last.
//
// A line is the output pixels that differ only along the last spatial axis. A thread computes a few
// neighbouring pixels of a line for four channels, so each weight is loaded once for all of them,
// and so is each input pixel that their windows share.

#include "kernel.glsl"
#include "multiply_add.glsl"

layout(constant_id = 1) const uint PIXELS = 1;
// The window along the last spatial axis.
layout(constant_id = 2) const uint TAPS = 3;
layout(constant_id = 3) const uint STRIDE = 1;
layout(constant_id = 4) const uint DILATION = 1;
// The taps of the window along all other spatial axes together, and how many to unroll.
layout(constant_id = 5) const uint OUTER_TAPS = 3;
layout(constant_id = 6) const uint UNROLL = 1;

uint hook_lines() { return 0; }
uint hook_line_length() { return 0; }
uint hook_channels() { return 0; }

// `position` counts from the start of the padding; outside the input the result is zero.
uvec4 hook_load_input(
    const uint line, const uint outer_tap, const uint position, const uint channel
) {
    return uvec4(0);
}
uvec4 hook_load_weight(const uint tap, const uint channel) { return uvec4(0); }
void hook_store(const uvec4 values, const uint pixel, const uint channel) {}

// Input pixels under the windows of one thread. Those that no tap uses are never loaded.
const uint SPAN = (PIXELS - 1) * STRIDE + (TAPS - 1) * DILATION + 1;
// Without dilation the windows overlap, and the span is worth holding in registers.
const bool SHARE_INPUTS = DILATION == 1 && STRIDE < TAPS;
const uint CACHED_INPUTS = SHARE_INPUTS ? SPAN : 1;

uvec4 sums[PIXELS];

void accumulate(const uint line, const uint outer_tap, const uint start, const uint channel) {
    uvec4 inputs[CACHED_INPUTS];
    if (SHARE_INPUTS) {
        [[unroll]] for (uint offset = 0; offset < CACHED_INPUTS; offset++) {
            inputs[offset] = hook_load_input(line, outer_tap, start + offset, channel);
        }
    }
    [[unroll]] for (uint tap = 0; tap < TAPS; tap++) {
        const uvec4 weight = hook_load_weight(outer_tap * TAPS + tap, channel);
        [[unroll]] for (uint pixel = 0; pixel < PIXELS; pixel++) {
            const uint offset = pixel * STRIDE + tap * DILATION;
            const uvec4 values = SHARE_INPUTS
                ? inputs[offset]
                : hook_load_input(line, outer_tap, start + offset, channel);
            sums[pixel] = multiply_add(values, weight, sums[pixel]);
        }
    }
}

void main() {
    uint workgroup;
    if (!begin_workgroup(workgroup)) {
        return;
    }
    const uint item = workgroup * THREADS + gl_LocalInvocationIndex;
    const uint vectors = divide_up(hook_channels(), 4);
    const uint strips = divide_up(hook_line_length(), PIXELS);
    const uint channel = item % vectors * 4;
    const uint first = item / vectors % strips * PIXELS;
    const uint line = item / vectors / strips;
    if (line >= hook_lines()) {
        return;
    }

    [[unroll]] for (uint pixel = 0; pixel < PIXELS; pixel++) {
        sums[pixel] = uvec4(0);
    }
    for (uint outer_tap = 0; outer_tap < OUTER_TAPS; outer_tap += UNROLL) {
        [[unroll]] for (uint ahead = 0; ahead < UNROLL; ahead++) {
            accumulate(line, outer_tap + ahead, first * STRIDE, channel);
        }
    }
    [[unroll]] for (uint pixel = 0; pixel < PIXELS; pixel++) {
        if (hook_line_length() % PIXELS == 0 || first + pixel < hook_line_length()) {
            hook_store(sums[pixel], line * hook_line_length() + first + pixel, channel);
        }
    }
}
