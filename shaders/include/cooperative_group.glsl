// Cooperative groups, as in CUDA: shuffles, reductions, scans and votes over a power of two of
// neighbouring threads, from part of a subgroup to the whole workgroup.
//
// A group that is certain to lie inside one subgroup uses subgroup shuffles. Any other goes through
// shared memory, as all do on a device without shuffles. So every thread of the workgroup must make
// the same calls, and nothing here depends on the size of a subgroup.
//
// Values combine in a fixed order, so every member and every run gets the same bits.

#extension GL_KHR_shader_subgroup_basic : require

// Neighbouring threads that are certain to be in one subgroup; 1 if the device has no shuffles.
layout(constant_id = 40) const uint SHUFFLE_WIDTH = 1;
// The words of an accumulator that are in use.
layout(constant_id = 41) const uint WORDS = 1;

struct Accumulator {
    uint words[8];
};

// The word that an invocation of this subgroup holds. As a hook, it asks the device for shuffles
// only where the device has them.
uint hook_shuffle(const uint word, const uint invocation) { return word; }
Accumulator hook_combine(const Accumulator first, const Accumulator second) { return first; }

// How accumulators combine: by `hook_combine`, or by a built-in operation on their first word.
const uint COMBINE_BY_HOOK = 0;
const uint FLOAT_SUM = 1;
const uint FLOAT_MAX = 2;
const uint BITWISE_OR = 3;
const uint UNSIGNED_MIN = 4;

// The most partial results that a thread reads from shared memory between two barriers.
const uint FAN_IN_BITS = 4;
const uint FAN_IN = 1 << FAN_IN_BITS;
// Loops run to the largest subgroup or workgroup and skip what a group does not need. Drivers
// unroll them before they know a function's arguments.
const uint SUBGROUP_BITS = 7;
const uint WORKGROUP_BITS = 12;

shared uint shared_words[WORDS * THREADS];

Accumulator accumulator_of(const uint word) {
    return Accumulator(uint[8](word, 0, 0, 0, 0, 0, 0, 0));
}

Accumulator combine(const Accumulator first, const Accumulator second, const uint operation) {
    if (operation == COMBINE_BY_HOOK) {
        return hook_combine(first, second);
    }
    const uvec2 words = uvec2(first.words[0], second.words[0]);
    const vec2 floats = uintBitsToFloat(words);
    return accumulator_of(
        operation == FLOAT_SUM ? floatBitsToUint(floats.x + floats.y)
        : operation == FLOAT_MAX ? floatBitsToUint(max(floats.x, floats.y))
        : operation == BITWISE_OR ? words.x | words.y
        : min(words.x, words.y));
}

void write_shared(const Accumulator value) {
    // Slower threads may still be reading the previous values.
    barrier();
    [[unroll]] for (uint word = 0; word < WORDS; word++) {
        shared_words[word * THREADS + gl_LocalInvocationIndex] = value.words[word];
    }
    barrier();
}

Accumulator read_shared(const uint thread) {
    Accumulator value = accumulator_of(0);
    [[unroll]] for (uint word = 0; word < WORDS; word++) {
        value.words[word] = shared_words[word * THREADS + thread];
    }
    return value;
}

// This thread's position in its group of `size`.
uint group_rank(const uint size) {
    return gl_LocalInvocationIndex % size;
}

// The value of the member at `source`, modulo the size.
Accumulator group_shuffle(const Accumulator value, const uint source, const uint size) {
    const uint difference = group_rank(size) ^ (source % size);
    if (size == 1) {
        return value;
    }
    if (size > SHUFFLE_WIDTH) {
        write_shared(value);
        return read_shared(gl_LocalInvocationIndex ^ difference);
    }
    Accumulator other = accumulator_of(0);
    [[unroll]] for (uint word = 0; word < WORDS; word++) {
        other.words[word] = hook_shuffle(value.words[word], gl_SubgroupInvocationID ^ difference);
    }
    return other;
}

Accumulator group_shuffle_xor(const Accumulator value, const uint mask, const uint size) {
    return group_shuffle(value, group_rank(size) ^ mask, size);
}

// The value of the member `distance` before this one, or its own if there is none.
Accumulator group_shuffle_up(const Accumulator value, const uint distance, const uint size) {
    const uint rank = group_rank(size);
    return group_shuffle(value, rank >= distance ? rank - distance : rank, size);
}

// The value of the member `distance` after this one, or its own if there is none.
Accumulator group_shuffle_down(const Accumulator value, const uint distance, const uint size) {
    const uint rank = group_rank(size);
    return group_shuffle(value, rank + distance < size ? rank + distance : rank, size);
}

// Combines the values of `count` threads that are `step` apart, through shared memory.
Accumulator combine_through_shared(
    const Accumulator own, const uint operation, const uint count, const uint step
) {
    const uint first = gl_LocalInvocationIndex & ~((count - 1) * step);
    write_shared(own);
    Accumulator value = read_shared(first);
    [[unroll]] for (uint other = 1; other < FAN_IN; other++) {
        if (other < count) {
            value = combine(value, read_shared(first + other * step), operation);
        }
    }
    return value;
}

// The combination of the values of `size` threads that are `spacing` apart.
Accumulator strided_reduce(
    const Accumulator own, const uint operation, const uint size, const uint spacing
) {
    const uint extent = size * spacing;
    Accumulator value = own;
    [[unroll]] for (uint bit = 0; bit < SUBGROUP_BITS; bit++) {
        const uint step = 1 << bit;
        if (step >= spacing && step < extent && step < SHUFFLE_WIDTH) {
            value = combine(value, group_shuffle_xor(value, step, 2 * step), operation);
        }
    }
    [[unroll]] for (uint bit = 0; bit < WORKGROUP_BITS; bit += FAN_IN_BITS) {
        const uint step = max(spacing, SHUFFLE_WIDTH) << bit;
        if (step < extent) {
            value = combine_through_shared(value, operation, min(FAN_IN, extent / step), step);
        }
    }
    return value;
}

// The combination of all members' values.
Accumulator group_reduce(const Accumulator own, const uint operation, const uint size) {
    return strided_reduce(own, operation, size, 1);
}

// The combination of this member's value with those of all before it.
Accumulator group_scan(const Accumulator own, const uint operation, const uint size) {
    Accumulator value = own;
    // In each round, the upper half of a block takes in the total of the lower half.
    [[unroll]] for (uint bit = 0; bit < WORKGROUP_BITS; bit++) {
        const uint half_size = 1 << bit;
        if (half_size < size) {
            const Accumulator lower = group_shuffle(value, half_size - 1, 2 * half_size);
            if (group_rank(2 * half_size) >= half_size) {
                value = combine(lower, value, operation);
            }
        }
    }
    return value;
}

// A bit for each member of a group of at most 32, set where its vote is true.
uint group_ballot(const bool vote, const uint size) {
    return group_reduce(accumulator_of(uint(vote) << group_rank(size)), BITWISE_OR, size).words[0];
}

bool group_any(const bool vote, const uint size) {
    return group_reduce(accumulator_of(uint(vote)), BITWISE_OR, size).words[0] != 0;
}

bool group_all(const bool vote, const uint size) {
    return !group_any(!vote, size);
}
