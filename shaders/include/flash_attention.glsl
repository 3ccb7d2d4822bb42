// What the flash attention shaders share.
//
// A workgroup keeps a tile of queries and walks over the keys a tile at a time. Online softmax
// holds each row's running maximum and sum, so the scores never reach device memory.

// Queries and keys per tile.
layout(constant_id = 1) const uint TILE_QUERIES = 16;
layout(constant_id = 2) const uint TILE_KEYS = 32;
// The head size of queries and keys, and of values, rounded up to what the loops step by.
layout(constant_id = 3) const uint QK_HEAD_SIZE = 64;
layout(constant_id = 4) const uint V_HEAD_SIZE = 64;
// Whether a row whose softmax is NaN, as when its every key is masked, gives zeros.
layout(constant_id = 5) const bool ZERO_NAN_ROWS = false;

uint hook_queries() { return 0; }
uint hook_keys() { return 0; }
float hook_scale() { return 0.0; }

void locate_queries(const uint workgroup, out uint head, out uint first_query) {
    const uint tiles = divide_up(hook_queries(), TILE_QUERIES);
    head = workgroup / tiles;
    first_query = workgroup % tiles * TILE_QUERIES;
}

// Rows past the last query repeat it instead of branching: they are never stored.
uint clamp_query(const uint query) {
    return min(query, hook_queries() - 1);
}

// A row's running maximum starts here and not at minus infinity, so that a tile whose keys are all
// masked gets probabilities of zero and not NaN.
#define INITIAL_MAXIMUM LOWEST_FLOAT

// Divides accumulated values by the softmax's denominator. With no keys the result is zero.
vec4 normalized(const vec4 sums, const float row_sum) {
    const bool empty = hook_keys() == 0 || (ZERO_NAN_ROWS && (isnan(row_sum) || row_sum == 0.0));
    return empty ? vec4(0.0) : sums * (1.0 / row_sum);
}
