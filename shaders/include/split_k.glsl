// Split-K: several workgroups share one tile, when there are too few tiles to fill the device.
//
// Each stores a partial result of PARTIAL_VECTORS in scratch memory and counts its arrival. The
// last to arrive combines them all in the order of their splits. So no workgroup waits for another,
// and every run gives the same bits.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

layout(constant_id = 31) const uint SPLIT_K = 1;

// The workgroups that arrive, if not all of a tile's take part.
#ifndef ARRIVING
#define ARRIVING SPLIT_K
#endif

uvec2 hook_scratch() { return uvec2(0); }
uvec2 hook_arrivals() { return uvec2(0); }

layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Partials {
    uvec4 vectors[];
};
// One counter per tile, which is zero before and after the kernel.
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer Arrivals {
    uint counts[];
};

shared uint earlier_arrivals;

void store_partial(const uint tile, const uint split, const uint vector, const uvec4 words) {
    Partials(hook_scratch()).vectors[(tile * SPLIT_K + split) * PARTIAL_VECTORS + vector] = words;
}

uvec4 load_partial(const uint tile, const uint split, const uint vector) {
    return Partials(hook_scratch()).vectors[(tile * SPLIT_K + split) * PARTIAL_VECTORS + vector];
}

bool arrives_last(const uint tile) {
    memoryBarrierBuffer();
    barrier();
    if (gl_LocalInvocationIndex == 0) {
        earlier_arrivals = atomicAdd(Arrivals(hook_arrivals()).counts[tile], 1);
    }
    barrier();
    if (earlier_arrivals != ARRIVING - 1) {
        return false;
    }
    if (gl_LocalInvocationIndex == 0) {
        Arrivals(hook_arrivals()).counts[tile] = 0;
    }
    memoryBarrierBuffer();
    return true;
}
