// What the attention kernels share.
//
// All are flash attention: a workgroup keeps a tile of queries and walks over the keys a tile at a
// time, holding each row's running maximum and total, so the scores never reach device memory.

// Queries and keys per tile.
layout(constant_id = 1) const uint TILE_QUERIES = 16;
layout(constant_id = 2) const uint TILE_KEYS = 32;
// The length of a query or key, and of a value, rounded up to what the kernel's loops step by.
layout(constant_id = 3) const uint PADDED_DEPTH = 64;
layout(constant_id = 4) const uint PADDED_WIDTH = 64;
// Whether a row whose weights are NaN, as when its every key is masked, gives zeros.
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
// masked gets weights of zero and not NaN.
#define INITIAL_MAXIMUM LOWEST_FLOAT

// Divides weighted values by their row's total weight. With no keys the result is an empty sum.
vec4 normalized(const vec4 sums, const float total) {
    const bool empty = hook_keys() == 0 || (ZERO_NAN_ROWS && (isnan(total) || total == 0.0));
    return empty ? vec4(0.0) : sums * (1.0 / total);
}
