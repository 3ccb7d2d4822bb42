//! The CPU's GEMM microkernels for `bf16` and for bytes, and that each processor gets its own.
//!
//! `cargo xtask neon` runs all of these on several emulated processors, so they are small.

use itertools::{Itertools, iproduct};
use tachylite_ir::{DType, Tensor};
use tachylite_kernel_tests::cpu::TestCpu;
use tachylite_kernel_tests::{CPU, Case, Runner, Tolerance, literal, module, operator, tensor};

use crate::SAME;
use crate::quantized::with_zero_points;

macro_rules! on_cpu {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn on_cpu() {
                super::Runner::test(module_path!(), &super::TestCpu, super::$test);
            }
        }
    )+};
}

on_cpu!(
    bytes_are_exact_in_every_tile,
    bytes_are_exact_across_taps,
    quantized_layers_run_in_integers,
    four_bit_weights_meet_a_few_rows,
    bf16_is_exact_in_every_tile,
    bf16_is_exact_across_taps,
    computed_bf16_in_any_layout,
    an_odd_depth_reads_nothing_of_the_next_row,
    bf16_sums_take_post_ops_of_either_type,
    quantized_weights_become_bf16_for_many_rows,
    attention_in_bf16,
    f32_is_never_rounded,
);

/// Rows for each height of tile, and depths by columns for each width and for two blocks of K.
const ROWS: [[i64; 1]; 6] = [[13], [1], [2], [3], [4], [5]];
const SHAPES: [[usize; 2]; 5] = [[2, 3], [12, 21], [38, 43], [64, 80], [2060, 9]];

fn in_bytes(case: Case, on: &Runner) {
    let is_expected = on.has_feature("byte products");
    case.runs_if(CPU, "gemm u8i8", is_expected).check(on);
}

fn in_bf16(case: Case, on: &Runner) {
    let is_expected = on.has_feature("bf16 products");
    case.runs_if(CPU, "gemm bf16", is_expected).check(on);
}

/// With whole numbers for weights, every sum is exact until it is rounded once.
fn exactly(case: Case) -> Case {
    case.of_small_numbers().within(Tolerance::EXACT)
}

fn weights(dtype: &str, shape: &[usize]) -> String {
    format!("literal {}", literal("i8", shape).replacen("i8", dtype, 1))
}

fn bytes_are_exact_in_every_tile(on: &Runner) {
    for (dtype, [depth, columns]) in iproduct!(["u8", "i8"], SHAPES) {
        let input = format!("{dtype}[s0, {depth}]");
        let operands = [input, weights("i8", &[depth, columns])];
        in_bytes(operator("matmul accumulator=i32", &operands).at(&ROWS), on);
    }
}

fn bytes_are_exact_across_taps(on: &Runner) {
    for (dtype, (groups, channels)) in iproduct!(["u8", "i8"], [(1, 3), (1, 68), (2, 20)]) {
        let input = format!("{dtype}[1, 4, 5, {}]", groups * channels);
        let conv = format!("conv channels_last {SAME} groups={groups} accumulator=i32");
        let operands = [input, weights("i8", &[22, 3, 3, channels])];
        in_bytes(operator(&conv, &operands), on);
    }
}

fn quantized_layers_run_in_integers(on: &Runner) {
    let case = module(&format!(
        r#"%codes = parameter "x" : u8[9, 40]  %float = cast f32 %codes
        %one = literal f32[1, 1] {{0.0625}}  %step = broadcast [9, 40] %one
        %x = mul %float, %step
        %w = literal quantized f32 ({}, scales block=[40, 24] f32[1, 1] {{0.001953125}})
        %sums = matmul %x, %w  %whole = round %sums  %y = cast i8 %whole
        return %y"#,
        literal("i8", &[40, 24])
    ));
    in_bytes(case, on);
}

fn four_bit_weights_meet_a_few_rows(on: &Runner) {
    let [(nibbles, _), _] = with_zero_points();
    operator("matmul", &["f32[s0, 384]", &format!("literal {nibbles}")])
        .at(&[[5], [1]])
        .runs_if(CPU, "gemv", on.has_feature("4-bit products"))
        .check(on);
}

fn bf16_is_exact_in_every_tile(on: &Runner) {
    for [depth, columns] in SHAPES.map(|[depth, columns]| [depth.min(1030), columns]) {
        let input = format!("bf16[s0, {depth}]");
        let operands = [input, weights("bf16", &[depth, columns])];
        in_bf16(exactly(operator("matmul", &operands)).at(&ROWS), on);
    }
}

fn bf16_is_exact_across_taps(on: &Runner) {
    for (groups, channels, is_constant) in
        [(1, 6, true), (1, 134, true), (2, 18, true), (2, 6, false)]
    {
        let input = format!("bf16[1, 7, 5, {}]", groups * channels);
        let filters = match is_constant {
            true => weights("bf16", &[22, 3, 3, channels]),
            false => format!("bf16[22, 3, 3, {channels}]"),
        };
        let window = "size=[3, 3] stride=[2, 1] padding=[1:1, 1:1]";
        let conv = format!("conv channels_last {window} groups={groups}");
        in_bf16(exactly(operator(&conv, &[input, filters])), on);
    }
}

fn computed_bf16_in_any_layout(on: &Runner) {
    for (stored, permutation) in [
        ("2, s1, s2", "0, 1, 2"),
        ("2, s2, s1", "0, 2, 1"),
        ("s1, s2, 2", "2, 0, 1"),
    ] {
        let case = module(&format!(
            r#"%x = parameter "x" : bf16[2, s0, s1]  %stored = parameter "w" : bf16[{stored}]
            %w = transpose [{permutation}] %stored
            %y = matmul %x, %w  return %y"#
        ));
        let sizes = [[7, 70, 35], [2, 6, 3], [3, 1030, 17], [3, 0, 4], [3, 5, 4]];
        in_bf16(exactly(case).at(&sizes), on);
    }
}

fn an_odd_depth_reads_nothing_of_the_next_row(on: &Runner) {
    let element = |position| if position == 7 { f64::NAN } else { 1.0 };
    for right in [&weights("bf16", &[7, 20]), "bf16[7, 20]"] {
        exactly(operator("matmul", &["bf16[3, 7]", right]))
            .given(0, tensor(DType::BF16, &[3, 7], element))
            .check(on);
    }
}

fn bf16_sums_take_post_ops_of_either_type(on: &Runner) {
    // With few weights that are not 0, `bf16` holds the sums, which the reference rounds to it.
    let weights = (0..1030 * 21).map(|position| if position % 211 == 0 { "1" } else { "0" });
    let weights = weights.format(", ").to_string();
    for (residual, outputs) in [("f32", "%y, %z"), ("bf16", "%z"), ("bf16", "%y")] {
        let case = module(&format!(
            r#"%x = parameter "x" : bf16[s0, 1030]  %w = literal bf16[1030, 21] {{{weights}}}
            %stored = parameter "skip" : {residual}[s0, 21]  %skip = cast f32 %stored
            %row = literal f32[1, 21] seed=2  %bias = broadcast [s0, 21] %row
            %zero = literal f32[1, 1] {{0}}  %low = broadcast [s0, 21] %zero
            %narrow = matmul %x, %w  %sums = cast f32 %narrow
            %biased = add %sums, %bias  %joined = add %biased, %skip
            %y = max %joined, %low  %z = cast bf16 %y
            return {outputs}"#
        ));
        in_bf16(case.of_small_numbers().at(&[[8], [1]]).fuses_into(1), on);
    }
}

fn quantized_weights_become_bf16_for_many_rows(on: &Runner) {
    for (weights, _) in with_zero_points() {
        let operands = ["bf16[s0, 384]", &format!("literal cast bf16 ({weights})")];
        let case = operator("matmul", &operands).at(&[[25], [1]]);
        in_bf16(case.expect(CPU, |names| names[1][0].contains("gemv")), on);
    }
}

fn attention_in_bf16(on: &Runner) {
    let operands = ["bf16[2, s0, 20]", "bf16[2, s1, 20]", "bf16[2, s1, 18]"];
    let case = operator("attention scale=0.7", &operands);
    in_bf16(case.at(&[[9, 37], [1, 16], [3, 1]]), on);

    // The window starts within a block, at an odd position.
    let operands = [
        "bf16[1, 4, 3, 20]",
        "bf16[48, 2, 20]",
        "bf16[48, 2, 18]",
        "i32[1, 3]",
        "i32[1]",
    ];
    let case = operator(
        "paged_attention scale=0.3 block_size=16 causal window=30",
        &operands,
    )
    .given(3, Tensor::new([1, 3], &[2, 0, 1][..]).unwrap())
    .given(4, Tensor::vector([41]));
    in_bf16(case, on);
}

/// Even where the weights could be `bf16`.
fn f32_is_never_rounded(on: &Runner) {
    operator("matmul", &["f32[25, 128]", &weights("f32", &[128, 128])])
        .runs(CPU, "gemm f32")
        .check(on);
}
