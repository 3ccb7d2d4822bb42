// What a thread loads of a matmul's operands at a time, before it converts them.

// Eight neighbours along K, as memory holds them. Sixteen-bit floats take the first vector alone.
struct Octet {
    uvec4 vectors[2];
};

// An octet of weights for each of four neighbouring columns: 16-bit floats, or codes with their
// scales and zero points. Only the hooks know their order.
struct Unit {
    uvec4 vectors[4];
};
