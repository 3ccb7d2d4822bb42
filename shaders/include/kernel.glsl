// What every kernel starts with.
//
// A function named `hook_*` is a placeholder. When a model is compiled, the host replaces its body
// with code emitted from the fused expression: index arithmetic, typed loads and stores, scalar
// operators. A size hook becomes a constant where the size is static, and reads an argument where
// it is symbolic. Hook parameters are `const` so that they arrive as values.
//
// Hooks load and store vectors along their last coordinate, which is a multiple of the vector's
// width. Components past the end of that axis load as zero and are not stored; the caller keeps
// the other coordinates in range.

#extension GL_EXT_control_flow_attributes : require

#include "math.glsl"

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 64;

// Eight f32 components: 16 bytes of f16 in memory, the widest access that GPUs have.
#define vec8 mat2x4

// What an epilogue reads from memory, such as a bias or a residual, still packed. It has a hook
// apart from the store's, so that all of a thread's loads are in flight together, and early.
struct EpilogueInputs {
    uint words[16];
};

#define NEGATIVE_INFINITY uintBitsToFloat(0xff800000u)
#define LOWEST_FLOAT (-3.402823466e38)

// Reads the kernel's arguments. The placeholder calls the math library so that it survives
// compilation; the host drops the functions that the finished kernel does not call.
void hook_read_arguments() {
    retain_math_library();
}

uint hook_workgroups() { return 0; }

// Begins a kernel; false if this workgroup has nothing to do. Some devices allow only 65535
// workgroups per axis, so the grid is spread over two axes and its last row may overhang.
bool begin_workgroup(out uint workgroup) {
    hook_read_arguments();
    workgroup = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    return workgroup < hook_workgroups();
}

uint divide_up(const uint dividend, const uint divisor) {
    return (dividend + divisor - 1) / divisor;
}
