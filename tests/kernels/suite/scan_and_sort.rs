//! Scans, top-k and non-maximum suppression.

use itertools::iproduct;
use tachylite_ir::{DType, Tensor};
use tachylite_kernel_tests::{Runner, Tuning, module, on_every_target, operator, tensor};

use crate::numbers;

on_every_target!(
    scans,
    scans_along_an_outer_axis,
    top_k,
    arg_reduce_in_any_layout,
    arg_reduce_prefers_nan,
    arg_max_of_a_vocabulary,
    every_type,
    zeros_tie_and_nan_is_largest,
    suppression_keeps_the_best_of_overlapping_boxes,
    the_padding_after_suppression_passes_through_the_epilogue,
);

/// Around the sizes of a cooperative group and of a workgroup's tile, and beyond several tiles.
const LENGTHS: [[i64; 1]; 6] = [[2], [7], [129], [1024], [1025], [9001]];

fn scans(on: &Runner) {
    operator("scan sum", &["i32[3, s0]"]).at(&LENGTHS).check(on);
    operator("scan sum", &["f32[70001]"]).check(on);
    operator("scan max", &["f16[130, 5]"]).check(on);
    operator("scan min", &["i64[2, 5000]"]).check(on);
    operator("scan product", &["i8[2, 3, 33]"]).check(on);
    operator("scan sum", &["f64[1]"]).check(on);
    module(
        r#"%x = parameter "x" : u8[600, 3]
        %rows = transpose [1, 0] %x
        %sums = scan sum %rows
        %wide = cast i32 %sums
        %y = transpose [1, 0] %wide
        return %y"#,
    )
    .check(on);
}

fn scans_along_an_outer_axis(on: &Runner) {
    for (dtype, reduction) in iproduct!(["f32", "f16", "i8", "i64"], ["sum", "max"]) {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[2, s0, s1]
            %rows = transpose [0, 2, 1] %x  %running = scan {reduction} %rows
            %y = transpose [0, 2, 1] %running
            return %y"#
        ))
        .at(&[[5, 1100], [300, 9], [1, 40]])
        .sweep(on);
    }
}

fn top_k(on: &Runner) {
    operator("top_k largest count=2", &["f32[3, s0]"])
        .at(&LENGTHS)
        .check(on);
    operator("top_k smallest count=s0", &["i8[2, s0]"])
        .at(&LENGTHS)
        .check(on);
    operator("top_k largest count=1500", &["f64[9001]"]).check(on);
    operator("top_k smallest count=3", &["u64[200, 5]"]).check(on);
    for ty in ["bf16[5, 300]", "i64[5, 300]", "u32[5, 300]"] {
        operator("top_k smallest count=1", &[ty]).check(on);
    }
}

const WANTED: [&str; 4] = [
    "largest first",
    "largest last",
    "smallest first",
    "smallest last",
];

fn arg_reduce_in_any_layout(on: &Runner) {
    let dtypes = ["f32", "f16", "f64", "i8", "u64"];
    for (dtype, wanted, order) in iproduct!(dtypes, WANTED, ["0, 1", "1, 0"]) {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, s1]
            %rows = transpose [{order}] %x  %y = arg_reduce {wanted} %rows  return %y"#
        ))
        .at(&[[3, 5], [300, 3], [150, 40], [2, 9001]])
        .of_small_numbers()
        .sweep(on);
    }
}

fn arg_reduce_prefers_nan(on: &Runner) {
    for (wanted, [rows, length]) in iproduct!(WANTED, [[20, 9], [5, 9001]]) {
        // The first row has no NaN, and the others up to three.
        let element = |at: usize| match at >= length && at.is_multiple_of(length / 3 + 2) {
            true => f64::NAN,
            false => (at as f64).sin(),
        };
        operator(
            &format!("arg_reduce {wanted}"),
            &[format!("f32[{rows}, {length}]")],
        )
        .given(0, tensor(DType::F32, &[rows, length], element))
        .sweep(on);
    }
}

/// Small numbers tie everywhere, so the first of the largest must win within and between vectors.
fn arg_max_of_a_vocabulary(on: &Runner) {
    let case = |ty| operator("top_k largest count=1", &[ty]).with([Tuning::units(64)]);
    case("f16[s0, 40008]").at(&[[1], [3]]).check(on);
    for ty in ["f32[2, 50257]", "f32[1, 33000]", "i64[1, 40000]"] {
        case(ty).sweep(on);
        case(ty).of_small_numbers().sweep(on);
    }
}

fn every_type(on: &Runner) {
    let operators = [
        "scan sum",
        "scan product",
        "scan min",
        "top_k largest count=1",
        "top_k smallest count=3",
        "top_k largest count=s1",
    ];
    for (dtype, op) in iproduct!(numbers(), operators) {
        operator(op, &[format!("{dtype}[s0, s1]")])
            .at(&[[4, 3], [0, 5], [3, 2500], [300, 21]])
            .sweep(on);
    }
}

fn zeros_tie_and_nan_is_largest(on: &Runner) {
    let (nan, infinity) = (f64::NAN, f64::INFINITY);
    let numbers = [0.0, -0.0, nan, infinity, -1.5, 0.0, -nan, -infinity, 1.5];
    let orders = ["largest count=9", "smallest count=9", "largest count=1"];
    for (dtype, order) in iproduct!([DType::F32, DType::F64], orders) {
        operator(&format!("top_k {order}"), &[format!("{dtype}[9]")])
            .given(0, tensor(dtype, &[9], |position| numbers[position]))
            .check(on);
    }
}

fn suppression_keeps_the_best_of_overlapping_boxes(on: &Runner) {
    for (boxes, limit, overlap, threshold) in [
        (1, 5, 0.5_f32, -2.0_f32),
        (700, i64::MAX, 0.3, -0.9),
        (700, 9, 0.0, 0.0),
        (700, 20, 0.05, -2.0),
        (30, 9, -0.1, -2.0),
        (700, -1, 0.5, 0.0),
    ] {
        let (corners, scores) = (format!("f32[2, {boxes}, 4]"), format!("f32[2, 3, {boxes}]"));
        operator(
            "non_max_suppression",
            &[&*corners, &scores, "i64[]", "f32[]", "f32[]"],
        )
        .given(2, Tensor::scalar(limit))
        .given(3, Tensor::scalar(overlap))
        .given(4, Tensor::scalar(threshold))
        .check(on);
    }
    for limit in [0, 4, 1000] {
        let limit = format!("literal i64[] {{{limit}}}");
        let (overlap, threshold) = ("literal f32[] {0.2}", "literal f32[] {-0.5}");
        let operands = ["f32[2, s0, 4]", "f32[2, 3, s0]", &limit, overlap, threshold];
        operator("non_max_suppression", &operands)
            .at(&[[200], [1], [0]])
            .sweep(on);
    }
}

fn the_padding_after_suppression_passes_through_the_epilogue(on: &Runner) {
    for result in ["%used", "%wide"] {
        module(&format!(
            r#"%boxes = parameter "boxes" : f32[1, 20, 4]  %scores = parameter "scores" : f32[1, 1, 20]
            %limit = literal i64[] {{4}}  %half = literal f32[] {{0.5}}
            %chosen = non_max_suppression %boxes, %scores, %limit, %half, %half
            %zero = literal i64[1, 1, 1] {{0}}  %zeros = broadcast [1, 1, 20] %zero
            %used = less_equal %zeros, %chosen  %wide = cast i32 %used
            return %chosen, {result}"#
        ))
        .check(on);
    }
}
