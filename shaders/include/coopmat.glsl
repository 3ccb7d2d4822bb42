// Cooperative matrices with f16 operands and f32 accumulators, in whatever fragment shape the
// device offers. Each side of a fragment is a multiple of 8, so a row is a whole number of
// `uvec4`s.
//
// For bf16 operands the host changes what `float16_t` is declared as, so a kernel may move and
// convert values of that type, but not compute with them.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

layout(constant_id = 20) const uint FRAGMENT_M = 16;
layout(constant_id = 21) const uint FRAGMENT_N = 16;
layout(constant_id = 22) const uint FRAGMENT_K = 16;
// The length of `shared_tiles`.
layout(constant_id = 23) const uint SHARED_VECTORS = 1;

#define LeftFragment \
    coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define RightFragment \
    coopmat<float16_t, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define AccumulatorFragment \
    coopmat<float, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>

#define ROW_MAJOR gl_CooperativeMatrixLayoutRowMajor
#define COLUMN_MAJOR gl_CooperativeMatrixLayoutColumnMajor

// All of a kernel's tiles, as eight f16 or four f32 per vector. Rows are padded by one vector,
// which makes their pitch odd and so spreads a fragment's rows over all banks.
shared uvec4 shared_tiles[SHARED_VECTORS];

vec8 read_vec8(const uint vector) {
    return vec8(uintBitsToFloat(shared_tiles[vector]), uintBitsToFloat(shared_tiles[vector + 1]));
}

uvec4 pack_halves(const vec4 low, const vec4 high) {
    return uvec4(
        packFloat2x16(f16vec2(low.xy)), packFloat2x16(f16vec2(low.zw)),
        packFloat2x16(f16vec2(high.xy)), packFloat2x16(f16vec2(high.zw)));
}
