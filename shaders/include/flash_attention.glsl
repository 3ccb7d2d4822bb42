// What the flash attention shaders share.
//
// A workgroup keeps a tile of queries and walks over the keys a tile at a time. Online softmax
// holds each row's running maximum and sum, so the scores never reach device memory.
//
// A head here is a run of keys, with all the queries that attend to it. Over a paged KV cache that
// is one KV head of one sequence, whose length is data, and the query heads that share it take
// turns as its queries. Tiles of keys that none of a workgroup's queries sees are skipped.

// Queries and keys per tile.
layout(constant_id = 1) const uint TILE_QUERIES = 16;
layout(constant_id = 2) const uint TILE_KEYS = 32;
// The head size of queries and keys, and of values, rounded up to what the loops step by.
layout(constant_id = 3) const uint QK_HEAD_SIZE = 64;
layout(constant_id = 4) const uint V_HEAD_SIZE = 64;
// Whether a row gives zeros if its every key is masked, and if its softmax is otherwise NaN.
layout(constant_id = 5) const bool ZERO_EMPTY_ROWS = false;
layout(constant_id = 7) const bool ZERO_NAN_ROWS = false;
// The keys in a block, whose slots are consecutive. It is a power of two.
layout(constant_id = 8) const uint BLOCK_SIZE = 64;
// So many consecutive queries have one position, and the last query has that of the last key.
layout(constant_id = 9) const uint QUERIES_PER_POSITION = 1;
// Whether a query sees no key after its position.
layout(constant_id = 10) const bool CAUSAL = false;
// If there is a window, a query sees no key that lies this far before its position, or farther.
layout(constant_id = 11) const bool HAS_WINDOW = false;
layout(constant_id = 12) const uint WINDOW = 0;

uint hook_heads() { return 0; }
uint hook_queries() { return 0; }
uint hook_keys(const uint head) { return 0; }
// Where a key and its value are kept.
uint hook_slot(const uint head, const uint key) { return 0; }
float hook_scale() { return 0.0; }
// Zero if there is no soft cap.
float hook_softcap() { return 0.0; }
// Minus infinity if there are no sinks.
float hook_sink(const uint head, const uint query) { return 0.0; }

uint head;
uint first_query;
uint key_count;
// The keys that any of the workgroup's queries sees. Every range of keys is its first and its end.
uvec2 wanted_keys;

// Rows past the last query repeat it instead of branching: they are never stored.
uint clamp_query(const uint query) {
    return min(query, hook_queries() - 1);
}

uvec2 keys_seen_by(const uint query) {
    const uint later_positions = (hook_queries() - 1 - clamp_query(query)) / QUERIES_PER_POSITION;
    const uint end = max(key_count, later_positions) - later_positions;
    return uvec2(HAS_WINDOW ? max(end, WINDOW) - WINDOW : 0, CAUSAL ? end : key_count);
}

bool is_within(const uvec2 range, const uint key) {
    return key - range.x < range.y - range.x;
}

// Whether each of some queries sees each of some keys, so that none of their scores needs hiding.
bool sees_all(const uint query, const uint queries, const uint key, const uint count) {
    return key >= keys_seen_by(query + queries - 1).x && key + count <= keys_seen_by(query).y;
}

void locate_queries(const uint tile) {
    const uint tiles = divide_up(hook_queries(), TILE_QUERIES);
    // The last causal queries see the most keys. They start first, so that none finishes alone.
    head = CAUSAL ? tile % hook_heads() : tile / tiles;
    first_query = (CAUSAL ? tiles - 1 - tile / hook_heads() : tile % tiles) * TILE_QUERIES;
    key_count = hook_keys(head);
    wanted_keys =
        uvec2(keys_seen_by(first_query).x, keys_seen_by(first_query + TILE_QUERIES - 1).y);
}

// The first key of the first tile. Tiles are aligned, so one that fits in a block lies in one.
uint first_tile_start() {
    return wanted_keys.x / TILE_KEYS * TILE_KEYS;
}

// A score from the product of a query and a key.
float score_of(const float product, const float mask) {
    return hook_softcap() == 0.0
        ? fma(product, hook_scale(), mask)
        : fma(math_tanh(product * (hook_scale() / hook_softcap())), hook_softcap(), mask);
}

// A row's running maximum starts here and not at minus infinity, so that a tile whose keys are all
// masked gets probabilities of zero and not NaN.
#define INITIAL_MAXIMUM LOWEST_FLOAT

// Divides accumulated values by the softmax's denominator. With no keys the result is zero.
vec4 normalized(const vec4 sums, const uint query, const float maximum, const float row_sum) {
    const bool empty =
        key_count == 0 || (ZERO_EMPTY_ROWS && row_sum == 0.0) || (ZERO_NAN_ROWS && isnan(row_sum));
    const float sink = hook_sink(head, query);
    const float total = sink == NEGATIVE_INFINITY ? row_sum : row_sum + exp(sink - maximum);
    return empty ? vec4(0.0) : sums * (1.0 / total);
}
