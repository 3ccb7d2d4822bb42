// NaN repair for a grouped convolution whose groups were merged into block-diagonal weights.
//
// Zero times an infinity or NaN is NaN, so one group's input can reach the results of the others. A
// thread notes which of its result vectors have a NaN as it stores them. Afterwards it computes
// those again, each column within its own group, and stores them once more. That loop stays rolled
// and comes last, so it takes no registers from the main loop.

// The K of one of the model's own groups, or 0 if groups of floats were not merged.
layout(constant_id = 14) const uint UNMERGED_K = 0;

// An input times its weight, at one step along that K.
float hook_unmerged_term(const uint batch, const uint row, const uint column, const uint step) {
    return 0.0;
}

// A bit for each of this thread's result vectors. Those that are 32 apart share one.
uint nan_results = 0;

void note_nan(const uint result, const vec8 sums) {
    if (UNMERGED_K > 0) {
        const vec4 pairs = sums[0] + sums[1];
        const float total = (pairs.x + pairs.y) + (pairs.z + pairs.w);
        nan_results |= uint(abs_bits(total) > INFINITY_BITS) << result % 32;
    }
}

bool has_nan_results() {
    return UNMERGED_K > 0 && nan_results != 0;
}

bool is_nan_result(const uint result) {
    return (nan_results >> result % 32 & 1) == 1;
}

vec8 sum_unmerged(const uint batch, const uint row, const uint first_column) {
    vec8 sums = vec8(0.0);
    [[dont_unroll]] for (uint component = 0; component < 8; component++) {
        const uint column = clamp_column(first_column + component);
        float sum = 0.0;
        [[dont_unroll]] for (uint step = 0; step < UNMERGED_K; step++) {
            sum += hook_unmerged_term(batch, row, column, step);
        }
        // Shifting each sum in avoids a dynamic index into registers.
        sums = vec8(vec4(sums[0].yzw, sums[1].x), vec4(sums[1].yzw, sum));
    }
    return sums;
}
