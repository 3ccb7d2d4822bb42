//! The operators on whole tensors.

use crate::check::{check, check_op};

const MATRIX: &str = "f32[2, 3] {1, 2, 3, 4, 5, 6}";

#[test]
fn leaves() {
    check_op("iota f16 s0 + 1", &[], "f16[3] {0, 1, 2}");
    check_op("iota i32 s1", &[], "i32[0] {}");
    check_op("dim_value s1 - 3*s0", &[], "i64[] {-6}");
}

#[test]
fn views() {
    check_op(
        "transpose [1, 0]",
        &[MATRIX],
        "f32[3, 2] {1, 4, 2, 5, 3, 6}",
    );
    check_op(
        "slice axis=1 start=s0 length=2 step=-2",
        &[MATRIX],
        "f32[2, 2] {3, 1, 6, 4}",
    );
    check_op(
        "slice axis=0 start=1 length=1 step=9223372036854775807",
        &[MATRIX],
        "f32[1, 3] {4, 5, 6}",
    );
    check_op(
        "broadcast [2, s0]",
        &["u8[2, 1] {7, 8}"],
        "u8[2, 2] {7, 7, 8, 8}",
    );
    check(
        &format!("%x = literal {MATRIX} %t = transpose [1, 0] %x %r = reshape [2, 3] %t"),
        "f32[2, 3] {1, 4, 2, 5, 3, 6}",
    );
}

#[test]
fn concat_and_pad() {
    let parts = ["f32[2, 1] {8, 9}", "f32[2, 0] {}", MATRIX];
    check_op(
        "concat axis=1",
        &parts,
        "f32[2, 4] {8, 1, 2, 3, 9, 4, 5, 6}",
    );
    check_op(
        "pad padding=[1:0, 0:s0] value=-1",
        &["i8[1, 1] {5}"],
        "i8[2, 3] {-1, -1, -1, 5, -1, -1}",
    );
    check_op(
        "pad padding=[1:1] value=true",
        &["bool[0] {}"],
        "bool[2] {true, true}",
    );
}

#[test]
fn gather_clamps() {
    let indices = "i32[2, 2] {-1, 1, 99, -99}";
    check_op(
        "gather axis=1",
        &[MATRIX, indices],
        "f32[2, 2, 2] {3, 2, 3, 1, 6, 5, 6, 4}",
    );
    check_op(
        "gather axis=0",
        &["f32[0, 2] {}", "i64[] {0}"],
        "f32[2] {0, 0}",
    );
}

#[test]
fn scatter_goes_in_order_and_skips() {
    let inputs = [
        "i32[2, 2] {1, 2, 3, 4}",
        "i64[4] {1, 2, -3, -1}",
        "i32[4, 2] {10, 20, 0, 0, 0, 0, 5, 30}",
    ];
    check_op("scatter replace", &inputs, "i32[2, 2] {1, 2, 5, 30}");
    check_op("scatter sum", &inputs, "i32[2, 2] {1, 2, 18, 54}");
    check_op("scatter max", &inputs, "i32[2, 2] {1, 2, 10, 30}");
}

#[test]
fn reductions() {
    check_op("reduce sum axes=[0]", &[MATRIX], "f32[3] {5, 7, 9}");
    check_op("reduce mean axes=[0, 1]", &[MATRIX], "f32[] {3.5}");
    check_op("reduce product axes=[1]", &[MATRIX], "f32[2] {6, 120}");
    check_op("reduce min axes=[]", &[MATRIX], MATRIX);
    check_op(
        "reduce max axes=[0]",
        &["f32[3] {1, NaN, 2}"],
        "f32[] {NaN}",
    );
    check_op(
        "reduce sum axes=[0]",
        &["f16[3] {2048, 1, 1}"],
        "f16[] {2050}",
    );
    check_op("reduce sum axes=[0]", &["u8[2] {200, 100}"], "u8[] {44}");
    check_op("scan sum", &[MATRIX], "f32[2, 3] {1, 3, 6, 4, 9, 15}");
    check_op(
        "scan max",
        &["i32[4] {-3, -4, 2, 1}"],
        "i32[4] {-3, -3, 2, 2}",
    );
}

#[test]
fn rows_may_straddle_the_blocks_that_are_read() {
    for (length, sums) in [(200, "200, 400, 600"), (700, "700, 1400, 2100")] {
        check(
            &format!(
                "%0 = literal i32[3, 1] {{1, 2, 3}} %1 = broadcast [3, {length}] %0 \
                 %r = reduce sum axes=[1] %1"
            ),
            &format!("i32[3] {{{sums}}}"),
        );
    }
}

#[test]
fn reductions_of_nothing() {
    check_op("reduce mean axes=[1]", &["f32[1, 0] {}"], "f32[1] {NaN}");
    check_op("reduce product axes=[0]", &["f32[0] {}"], "f32[] {1}");
    check_op("reduce min axes=[0]", &["i8[0] {}"], "i8[] {127}");
    check_op(
        "matmul",
        &["f32[1, 0] {}", "f32[0, 2] {}"],
        "f32[1, 2] {0, 0}",
    );
    check_op(
        "window_reduce max size=[1, 1] padding=[1:0, 0:1]",
        &["f32[1, 0] {}"],
        "f32[2, 1] {-inf, -inf}",
    );
    check_op(
        "attention scale=1",
        &["f32[1, 1] {1}", "f32[0, 1] {}", "f32[0, 2] {}"],
        "f32[1, 2] {0, 0}",
    );
}

#[test]
fn windows_skip_their_padding() {
    check_op(
        "window_reduce max size=[2] stride=[2] padding=[1:1]",
        &["i32[4] {-4, -3, -5, -1}"],
        "i32[3] {-4, -3, -1}",
    );
    check_op(
        "window_reduce sum size=[2, 2] dilation=[1, 2] padding=[0:1, 0:0]",
        &[MATRIX],
        "f32[2, 1] {14, 10}",
    );
}

#[test]
fn matmul() {
    check_op(
        "matmul",
        &[MATRIX, "f32[3, 2] {1, 0, 0, 1, 1, -1}"],
        "f32[2, 2] {4, -1, 10, -1}",
    );
    let batched = "f32[2, 1, 2] {1, 2, 3, 4}";
    check_op(
        "matmul",
        &[batched, "f32[2, 1] {10, 1}"],
        "f32[2, 1, 1] {12, 34}",
    );
    check_op(
        "matmul",
        &[batched, "f32[2, 2, 1] {10, 1, 1, 10}"],
        "f32[2, 1, 1] {12, 43}",
    );
    check_op(
        "matmul accumulator=i32",
        &["u8[1, 2] {255, 255}", "i8[2, 1] {-128, -128}"],
        "i32[1, 1] {-65280}",
    );
    // 0² + 1² + .. + 99², over more than one block of partial sums.
    check(
        "%i = iota i64 100 %a = reshape [1, 100] %i %b = reshape [100, 1] %i %r = matmul %a, %b",
        "i64[1, 1] {328350}",
    );
}

#[test]
fn conv() {
    check_op(
        "conv channels_first size=[2, 2] stride=[1, 2] padding=[0:0, 1:0]",
        &[
            "f32[1, 1, 2, 3] {1, 2, 3, 4, 5, 6}",
            "f32[2, 1, 2, 2] {1000, 100, 10, 1, 0, 0, 0, -1}",
        ],
        "f32[1, 2, 1, 2] {104, 2356, -4, -6}",
    );
    check_op(
        "conv channels_last size=[2] dilation=[2] groups=2",
        &[
            "i32[2, 3, 2] {1, 2, 0, 0, 3, 4, 5, 6, 0, 0, 7, 8}",
            "i32[2, 2, 1] {10, 1, 1, 10}",
        ],
        "i32[2, 1, 2] {13, 42, 57, 86}",
    );
}

#[test]
fn arg_reduce_breaks_ties_as_told_and_prefers_nan() {
    let rows = "f32[2, 4] {1, 5, 1, 5, 0, NaN, NaN, 9}";
    check_op("arg_reduce largest first", &[rows], "i64[2, 1] {1, 1}");
    check_op("arg_reduce largest last", &[rows], "i64[2, 1] {3, 2}");
    check_op("arg_reduce smallest first", &[rows], "i64[2, 1] {0, 1}");
    check_op("arg_reduce smallest last", &[rows], "i64[2, 1] {2, 2}");
}

#[test]
fn softmax_and_norms() {
    check_op(
        "softmax",
        &["f32[2, 3] {1000, -inf, 1000, -inf, -inf, -inf}"],
        "f32[2, 3] {0.5, 0, 0.5, NaN, NaN, NaN}",
    );
    check_op(
        "log_softmax",
        &["f32[3, 2] {1000, -1000, 7, 7, -inf, -inf}"],
        "f32[3, 2] {0, -2000, -0.6931472, -0.6931472, NaN, NaN}",
    );
    check_op(
        "normalize layer epsilon=3",
        &["f32[2] {1, 3}"],
        "f32[2] {-0.5, 0.5}",
    );
    check_op(
        "normalize rms epsilon=0",
        &["f16[2] {1000, -7000}"],
        "f16[2] {0.2, -1.4}",
    );
}

#[test]
fn attention() {
    // The first row's scores are 2 and 4 − 2; the second row is hidden entirely.
    let inputs = [
        "f32[2, 1] {4, 1}",
        "f32[2, 1] {1, 2}",
        "f32[2, 2] {2, 4, 6, 0}",
        "f32[2, 2] {0, -2, -inf, -inf}",
    ];
    check_op("attention scale=0.5", &inputs, "f32[2, 2] {4, 2, NaN, NaN}");
    check_op(
        "attention scale=0.5 zero_nan_rows",
        &inputs,
        "f32[2, 2] {4, 2, 0, 0}",
    );
}

#[test]
fn attention_with_a_soft_cap_and_sinks() {
    // The cap brings both scores to 1, and the sink draws as much weight as each key.
    let inputs = [
        "f32[1, 1] {1}",
        "f32[2, 1] {100, 200}",
        "f32[2, 1] {3, 9}",
        "f32[1, 2] {0, 0}",
        "f32[1, 1] {1}",
    ];
    check_op("attention scale=1 softcap=1", &inputs, "f32[1, 1] {4}");
}

#[test]
fn paged_attention_follows_the_block_table() {
    // Every score is 0, so a query gives the mean of the values that it sees. Those of the sequence
    // are 4, 8 and 3, and its queries are at the last two positions.
    let inputs = [
        "f32[1, 1, 2, 1] {0, 0}",
        "f32[4, 1, 1] {1, NaN, 1, 1}",
        "f32[4, 1, 1] {3, NaN, 4, 8}",
        "i32[1, 2] {1, 0}",
        "i32[1] {3}",
    ];
    for (mask, expected) in [
        ("", "5, 5"),
        ("causal", "6, 5"),
        ("causal window=2", "6, 5.5"),
    ] {
        let op = format!("paged_attention scale=1 block_size=2 {mask}");
        check_op(&op, &inputs, &format!("f32[1, 1, 2, 1] {{{expected}}}"));
    }
}

#[test]
fn gather_matmul_takes_one_matrix_for_each_row() {
    let inputs = [
        "f32[3, 2] {1, 2, 1, 2, 1, 0}",
        "f32[2, 2, 1] {1, 10, 100, 1000}",
        "i32[3] {1, 0, 7}",
    ];
    check_op("gather_matmul", &inputs, "f32[3, 1] {2100, 21, 100}");
}

#[test]
fn top_k_is_stable_and_puts_nan_highest() {
    let row = ["f32[5] {1, NaN, 0, 1, -0.0}"];
    check_op("top_k largest count=s0 + 1", &row, "i64[3] {1, 0, 3}");
    check_op("top_k smallest count=5", &row, "i64[5] {2, 4, 0, 3, 1}");
}

#[test]
fn non_max_suppression() {
    // The second box is half of the first, with its corners swapped; the third is apart.
    let boxes = "f32[1, 3, 4] {0, 0, 2, 2, 2, 1, 0, 0, 5, 5, 6, 6}";
    let scores = "f32[1, 2, 3] {0.8, 0.9, 0.7, 0.9, 0.2, 0.1}";
    let choose = |limit, overlap, expected| {
        let inputs = [boxes, scores, limit, overlap, "f32[] {0.1}"];
        check_op("non_max_suppression", &inputs, expected);
    };
    choose(
        "i64[] {9}",
        "f32[] {0.4}",
        "i64[1, 2, 3] {1, 2, -1, 0, -1, -1}",
    );
    choose(
        "i64[] {2}",
        "f32[] {0.5}",
        "i64[1, 2, 3] {1, 0, -1, 0, 1, -1}",
    );
}
