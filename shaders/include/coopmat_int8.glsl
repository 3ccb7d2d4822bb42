// Cooperative matrices of signed bytes with 32-bit sums. They are twice as deep as those of 16-bit
// floats, and hold a pair of bytes where those hold one element, as `fragment_probe_int8.comp` checks.

#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require

const uint BYTE_DEPTH = 2 * FRAGMENT_DEPTH;

#define LeftBytes coopmat<int8_t, gl_ScopeSubgroup, FRAGMENT_ROWS, BYTE_DEPTH, gl_MatrixUseA>
#define RightBytes coopmat<int8_t, gl_ScopeSubgroup, BYTE_DEPTH, FRAGMENT_COLUMNS, gl_MatrixUseB>
#define ByteSums \
    coopmat<int, gl_ScopeSubgroup, FRAGMENT_ROWS, FRAGMENT_COLUMNS, gl_MatrixUseAccumulator>

int8_t byte_of(const uvec4 octet, const uint position, const uint which) {
    return unpack8(int(octet[position / 2]))[position % 2 * 2 + which];
}

#define SET_PAIR(fragment, element, octet, position)        \
    fragment[2 * (element)] = byte_of(octet, position, 0); \
    fragment[2 * (element) + 1] = byte_of(octet, position, 1)
