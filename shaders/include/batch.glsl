// The batches of a GEMM or a GEMV.

struct Batch {
    // Which of the right operand's matrices it takes. Only a gathered matmul has another than its own.
    uint matrix;
    // The rows from here on are padding, so a tile that has no others is skipped.
    uint rows;
};

uint hook_batches() { return 0; }
Batch hook_batch(const uint batch) { return Batch(0, 0); }
