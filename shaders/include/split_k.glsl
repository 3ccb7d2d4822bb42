// Sharing the sum of one tile among workgroups, when there are too few tiles to fill the device.
//
// Each workgroup publishes its part, of PART_QUADS, and the last to arrive combines them all in the
// order of their splits. So no workgroup waits for another, and every run gives the same bits.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

layout(constant_id = 31) const uint SPLITS = 1;

uvec2 hook_scratch() { return uvec2(0); }
uvec2 hook_arrivals() { return uvec2(0); }

layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Parts {
    uvec4 quads[];
};
// One counter per tile, which is zero before and after the kernel.
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer Arrivals {
    uint counts[];
};

shared uint earlier_arrivals;

void publish_part(const uint tile, const uint split, const uint quad, const uvec4 words) {
    Parts(hook_scratch()).quads[(tile * SPLITS + split) * PART_QUADS + quad] = words;
}

uvec4 published_part(const uint tile, const uint split, const uint quad) {
    return Parts(hook_scratch()).quads[(tile * SPLITS + split) * PART_QUADS + quad];
}

bool arrive_last(const uint tile) {
    memoryBarrierBuffer();
    barrier();
    if (gl_LocalInvocationIndex == 0) {
        earlier_arrivals = atomicAdd(Arrivals(hook_arrivals()).counts[tile], 1);
    }
    barrier();
    if (earlier_arrivals != SPLITS - 1) {
        return false;
    }
    if (gl_LocalInvocationIndex == 0) {
        Arrivals(hook_arrivals()).counts[tile] = 0;
    }
    memoryBarrierBuffer();
    return true;
}
