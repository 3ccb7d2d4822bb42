// Cooperative matrices of int8 with int32 accumulators. Their K is twice that of f16 matrices, and
// they hold a pair of bytes where those hold one element, as `fragment_probe_int8.comp` checks.

#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require

const uint INT8_FRAGMENT_K = 2 * FRAGMENT_K;

#define LeftInt8 coopmat<int8_t, gl_ScopeSubgroup, FRAGMENT_M, INT8_FRAGMENT_K, gl_MatrixUseA>
#define RightInt8 coopmat<int8_t, gl_ScopeSubgroup, INT8_FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define AccumulatorInt32 \
    coopmat<int, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>

int8_t byte_of(const uvec4 halves, const uint position, const uint which) {
    return unpack8(int(halves[position / 2]))[position % 2 * 2 + which];
}

#define SET_PAIR(fragment, element, halves, position)       \
    fragment[2 * (element)] = byte_of(halves, position, 0); \
    fragment[2 * (element) + 1] = byte_of(halves, position, 1)
