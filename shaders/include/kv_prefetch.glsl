// Prefetching: each thread loads its vectors of the next tile of keys and values into registers,
// and moves them to shared memory a step later.
//
// In decode, another kernel writes the newest key and value into their slots while this one runs.
// Those slots are not read. Their contents are forwarded: this kernel computes them too.
//
// The shader defines KvVector and its KV_WIDTH, and `key_in_row`, the order of a tile's keys.

// A key or a value that is not wanted is not read, and is zeros.
KvVector hook_load_key(const bool is_wanted, const uint head, const uint slot, const uint depth) {
    return KvVector(0);
}
KvVector hook_load_value(
    const bool is_wanted, const uint head, const uint slot, const uint column
) {
    return KvVector(0);
}
bool hook_forwards_key(const uint slot) { return false; }
bool hook_forwards_value(const uint slot) { return false; }
KvVector hook_forwarded_key(const uint head, const uint depth) { return KvVector(0); }
KvVector hook_forwarded_value(const uint head, const uint column) { return KvVector(0); }

const uint QK_VECTORS = QK_HEAD_SIZE / KV_WIDTH;
const uint V_VECTORS = V_HEAD_SIZE / KV_WIDTH;
const uint KEY_LOADS = (TILE_KEYS * QK_VECTORS + THREADS - 1) / THREADS;
const uint VALUE_LOADS = (TILE_KEYS * V_VECTORS + THREADS - 1) / THREADS;
// After so many loads a thread is at the same place of a row again. THREADS is a power of two, so
// its greatest common divisor with a number is the lowest bit that either has.
#define PERIOD(vectors) ((vectors) / (((vectors) | THREADS) & ~(((vectors) | THREADS) - 1)))

uint thread;
KvVector next_keys[KEY_LOADS];
KvVector next_values[VALUE_LOADS];
bool is_key_forwarded[KEY_LOADS];
bool is_value_forwarded[VALUE_LOADS];
KvVector forwarded_key[PERIOD(QK_VECTORS)];
KvVector forwarded_value[PERIOD(V_VECTORS)];

// The vector of a tile that this thread takes in one of its loads.
uint vector_of(const uint load) {
    return load * THREADS + thread;
}

// Whether this thread has a vector in this load, when the workgroup loads `count` of them.
bool has_vector(const uint load, const uint count) {
    return (load + 1) * THREADS <= count || vector_of(load) < count;
}

// The slot of a key of a tile. Within one block, the compiler can share the look-up among keys.
uint slot_of(const uint first_key, const uint key) {
    return TILE_KEYS <= BLOCK_SIZE
        ? hook_slot(head, first_key) + key % TILE_KEYS
        : hook_slot(head, first_key + key);
}

void prefetch(const uint first_key) {
    [[unroll]] for (uint load = 0; load < KEY_LOADS; load++) {
        const uint key = key_in_row(vector_of(load) / QK_VECTORS);
        const uint depth = vector_of(load) % QK_VECTORS * KV_WIDTH;
        const uint slot = slot_of(first_key, key);
        const bool is_wanted = is_within(wanted_keys, first_key + key);
        const bool is_forwarded = hook_forwards_key(slot);
        is_key_forwarded[load] = is_wanted && is_forwarded;
        next_keys[load] = hook_load_key(is_wanted && !is_forwarded, head, slot, depth);
    }
    [[unroll]] for (uint load = 0; load < VALUE_LOADS; load++) {
        const uint key = key_in_row(vector_of(load) / V_VECTORS);
        const uint column = vector_of(load) % V_VECTORS * KV_WIDTH;
        const uint slot = slot_of(first_key, key);
        const bool is_wanted = is_within(wanted_keys, first_key + key);
        const bool is_forwarded = hook_forwards_value(slot);
        is_value_forwarded[load] = is_wanted && is_forwarded;
        next_values[load] = hook_load_value(is_wanted && !is_forwarded, head, slot, column);
    }
}

// Called after the first `prefetch`, so that its loads hide this work.
void compute_forwarded() {
    [[unroll]] for (uint load = 0; load < PERIOD(QK_VECTORS); load++) {
        forwarded_key[load] = hook_forwarded_key(head, vector_of(load) % QK_VECTORS * KV_WIDTH);
    }
    [[unroll]] for (uint load = 0; load < PERIOD(V_VECTORS); load++) {
        forwarded_value[load] = hook_forwarded_value(head, vector_of(load) % V_VECTORS * KV_WIDTH);
    }
}

KvVector prefetched_key(const uint load) {
    return is_key_forwarded[load] ? forwarded_key[load % PERIOD(QK_VECTORS)] : next_keys[load];
}

KvVector prefetched_value(const uint load) {
    return is_value_forwarded[load] ? forwarded_value[load % PERIOD(V_VECTORS)] : next_values[load];
}
