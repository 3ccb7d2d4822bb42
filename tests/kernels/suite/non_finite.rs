//! A NaN, an infinity or a huge number in the input changes only the results that depend on it.
//!
//! Such values mark missing data. Winograd transforms, merged groups and zero padding would spread them.

use itertools::iproduct;
use tachylite_ir::{Sizes, Tensor};
use tachylite_kernel_tests::{
    CPU, Case, Runner, Tolerance, Tuning, VULKAN, module, on_every_target, operator, tensor,
};

use crate::convolution_prologues::IN_BANDS;
use crate::quantized::with_zero_points;
use crate::{SAME, SAME_3D};

on_every_target!(
    in_winograd_tiles,
    in_every_pixel_of_a_winograd_tile,
    an_infinity_gives_nan_just_where_its_weight_is_zero,
    in_a_winograd_layer_with_a_prologue_a_residual_and_a_clamp,
    in_a_whole_region_of_an_image,
    in_merged_groups,
    in_merged_groups_whose_weights_are_not_packed,
    in_merged_groups_between_a_prologue_and_a_clamp,
    in_depths_that_are_padded,
    by_quantized_weights_with_zero_points,
    in_rows_that_are_reduced,
);

const NOT_FINITE: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
const LARGE: [f64; 4] = [3e38, -3.4e38, 1e12, -9999.0];

fn first_input(case: &Case) -> Tensor {
    case.inputs(&Sizes::default()).remove(0)
}

/// The tensor with other numbers at some positions.
fn marked(clean: &Tensor, marks: impl IntoIterator<Item = (usize, f64)>) -> Tensor {
    let mut elements = clean.to_f64_vec();
    for (position, mark) in marks {
        elements[position] = mark;
    }
    tensor(clean.dtype(), clean.shape(), |position| elements[position])
}

/// Puts each mark in turn in a few places of the first input. A result that does not depend on it
/// may be no further off than it would be without.
fn with_each_mark(case: Case, marks: &[f64], places: usize) -> Case {
    let (clean, floor) = (first_input(&case), case.largest_result());
    let mut random = fastrand::Rng::with_seed(3);
    let inputs = marks.repeat(places).into_iter();
    let inputs = inputs.map(|mark| marked(&clean, [(random.usize(..clean.len()), mark)]));
    case.given_each(inputs)
        .within(Tolerance::OfElement { floor })
}

/// Spreads two each of NaN and of both infinities over the first input.
fn with_six_marks(case: Case) -> Case {
    let clean = first_input(&case);
    let (mut random, share) = (fastrand::Rng::with_seed(5), clean.len() / 6);
    let positions = (0..6).map(|part| part * share + random.usize(..share));
    case.given(0, marked(&clean, positions.zip(NOT_FINITE.repeat(2))))
}

fn convolution(input: &str, filters: &str, attributes: &str) -> Case {
    let operands = [
        format!("f32[{input}]"),
        format!("literal f32[{filters}] seed=1"),
    ];
    operator(&format!("conv channels_last {attributes}"), &operands)
}

fn grouped(dtype: &str, pixels: &str, dilation: usize, sizes: [usize; 3]) -> Case {
    let [groups, inputs, outputs] = sizes;
    let conv = format!(
        "conv channels_last size=[3, 3] dilation={:?} padding=[1:1, 1:1] groups={groups}",
        [dilation; 2]
    );
    let input = format!("{dtype}[{pixels}, {}]", groups * inputs);
    let filters = format!(
        "literal {dtype}[{}, 3, 3, {inputs}] seed=1",
        groups * outputs
    );
    operator(&conv, &[input, filters])
}

fn in_winograd_tiles(on: &Runner) {
    let marks = [&NOT_FINITE[..], &LARGE].concat();
    for (input, filters, attributes, kernel, places) in [
        ("1, 22, 23, 19", "70, 3, 3, 19", SAME, "winograd 4x4", 3),
        ("1, 8, 7, 64", "48, 3, 3, 64", SAME, "winograd 2x2", 3),
        (
            "1, 3, 14, 14, 16",
            "24, 3, 3, 3, 16",
            SAME_3D,
            "winograd",
            2,
        ),
        (
            "1, 1, 12, 12, 150",
            "70, 3, 3, 3, 150",
            SAME_3D,
            "on the fly",
            1,
        ),
    ] {
        with_each_mark(convolution(input, filters, attributes), &marks, places)
            .runs(CPU, kernel)
            .sweep(on);
    }
}

fn in_every_pixel_of_a_winograd_tile(on: &Runner) {
    for (side, attributes, tile) in [(8, SAME, "2x2"), (18, "size=[3, 3]", "4x4")] {
        let case = convolution(
            &format!("1, {side}, {side}, 64"),
            "48, 3, 3, 64",
            attributes,
        );
        let clean = first_input(&case);
        let position = |pixel: usize| (pixel / 6 * side + pixel % 6) * 64 + pixel;
        case.given_each((0..36).map(|pixel| marked(&clean, [(position(pixel), -9999.0)])))
            .within(Tolerance::OfElement { floor: 30.0 })
            .runs(CPU, tile)
            .sweep(on);
    }
}

fn an_infinity_gives_nan_just_where_its_weight_is_zero(on: &Runner) {
    let operands = [
        "f32[1, 16, 16, 32]",
        "literal cast f32 (i8[32, 3, 3, 32] seed=1)",
    ];
    let case = operator(&format!("conv channels_last {SAME}"), &operands);
    with_each_mark(case, &NOT_FINITE[1..], 2)
        .runs(CPU, "winograd")
        .sweep(on);
}

fn in_a_winograd_layer_with_a_prologue_a_residual_and_a_clamp(on: &Runner) {
    let case = module(&format!(
        r#"%x = parameter "x" : f32[1, 18, 21, 40]
        %other = parameter "other" : f32[1, 18, 21, 40]
        %w = literal f32[40, 3, 3, 40] seed=1
        %mix = literal f32[40, 3, 3, 1] seed=2
        %bound = literal f32[1, 1, 1, 1] {{6}}
        %high = broadcast [1, 18, 21, 40] %bound
        %low = neg %high
        %skip = softmax %other
        %scaled = mul %x, %other
        %sums = conv channels_last {SAME} %scaled, %w
        %joined = add %sums, %skip
        %raised = max %joined, %low
        %clamped = min %raised, %high
        %y = conv channels_last {SAME} groups=40 %clamped, %mix
        return %y"#
    ));
    with_each_mark(case, &[&NOT_FINITE[..], &LARGE[..2]].concat(), 2)
        .runs(CPU, "winograd")
        .runs(CPU, IN_BANDS)
        .sweep(on);
}

fn in_a_whole_region_of_an_image(on: &Runner) {
    let case = convolution("2, 30, 30, 16", "70, 3, 3, 16", SAME);
    let clean = first_input(&case);
    let is_missing = |pixel: usize| pixel < 400 || pixel % 30 < pixel / 90;
    let missing = (0..clean.len()).filter(|position| is_missing(position / 16));
    case.given(
        0,
        marked(&clean, missing.map(|position| (position, f64::NAN))),
    )
    .runs(CPU, "winograd")
    .sweep(on);
}

/// Narrow groups share a SIMD vector or a fragment.
fn in_merged_groups(on: &Runner) {
    with_six_marks(grouped("f16", "2, 9, 10", 1, [16, 4, 4]))
        .with_other_tilings()
        .check(on);
    for sizes in [[3, 1, 2], [10, 3, 5]] {
        with_six_marks(grouped("f16", "1, 9, 7", 1, sizes)).check(on);
    }
    let sizes = [[32, 4, 4], [32, 8, 8], [4, 16, 16], [6, 2, 1]];
    let pixels = if on.is_hardware_gpu() {
        "2, 28, 28"
    } else {
        "1, 9, 7"
    };
    for (sizes, dtype) in iproduct!(sizes, ["f16", "bf16", "f32"]) {
        with_six_marks(grouped(dtype, pixels, 1, sizes)).sweep(on);
    }
    let sizes = [[21, 1, 1], [7, 1, 3], [5, 2, 2], [9, 4, 4], [4, 3, 5]];
    for (sizes, dilation) in iproduct!(sizes, [1, 2]) {
        with_each_mark(grouped("f32", "1, 6, 9", dilation, sizes), &NOT_FINITE, 1)
            .runs(CPU, "conv")
            .sweep(on);
    }
}

fn in_merged_groups_whose_weights_are_not_packed(on: &Runner) {
    if on.name() == VULKAN && !on.has_feature("sparse binding") {
        return;
    }
    // Tensors beyond this limit take 64-bit offsets, which only the unpacked shader has.
    let limited = Tuning {
        allocation_limit: Some(128 << 10),
        ..Tuning::default()
    };
    let operands = ["f16[1, 47, 45, 32]", "literal f16[16, 2, 2, 4] seed=1"];
    with_six_marks(operator(
        "conv channels_last size=[2, 2] groups=8",
        &operands,
    ))
    .with([limited, limited.ranked(3)])
    .runs_if(VULKAN, "packed", false)
    .check(on);
}

fn in_merged_groups_between_a_prologue_and_a_clamp(on: &Runner) {
    with_six_marks(module(
        r#"%x = parameter "x" : f16[1, 24, 8, 9]
        %residual = parameter "residual" : f16[1, 24, 8, 9]
        %w = literal f16[24, 4, 1, 1] seed=1
        %floor = literal f16[1, 1, 1, 1] {0}
        %zeros = broadcast [1, 24, 8, 9] %floor
        %negated = neg %x
        %sums = conv channels_first size=[1, 1] groups=6 %negated, %w
        %joined = add %sums, %residual
        %y = max %joined, %zeros
        return %y"#,
    ))
    .check(on);
}

fn in_depths_that_are_padded(on: &Runner) {
    for dtype in ["f32", "f16"] {
        with_six_marks(grouped(dtype, "2, 9, 10", 1, [1, 3, 9])).check(on);
        with_six_marks(grouped(dtype, "1, 9, 10", 1, [5, 1, 1])).check(on);
        let operands = [
            format!("{dtype}[19, 37]"),
            format!("literal {dtype}[37, 11] seed=1"),
        ];
        with_six_marks(operator("matmul", &operands)).check(on);
    }
    // With so few channels, the CPU reads a row of taps as one.
    let attributes = "size=[3, 3] stride=[2, 2] padding=[1:1, 1:1]";
    with_each_mark(
        convolution("1, 7, 6, 3", "5, 3, 3, 3", attributes),
        &NOT_FINITE,
        8,
    )
    .runs(CPU, "conv")
    .sweep(on);
}

fn by_quantized_weights_with_zero_points(on: &Runner) {
    for (weights, bits) in with_zero_points() {
        let case = operator("matmul", &["f32[2, 384]", &format!("literal {weights}")]);
        with_each_mark(case, &NOT_FINITE, 2)
            .runs(CPU, &format!("{bits}-bit weights"))
            .sweep(on);
    }
}

fn in_rows_that_are_reduced(on: &Runner) {
    let ones = Tensor::new([4, 21], [1.0_f32; 84]).unwrap();
    let input = marked(&ones, [20, 50, 21].into_iter().zip(NOT_FINITE));
    let case = |op| operator(op, &["f32[4, 21]"]).given(0, input.clone());
    case("reduce max axes=[1]").check(on);
    for op in [
        "softmax",
        "reduce min axes=[0]",
        "reduce sum axes=[1]",
        "scan max",
        "top_k largest count=1",
        "top_k smallest count=1",
        "top_k largest count=21",
        "window_reduce max size=[2, 1]",
    ] {
        case(op).sweep(on);
    }
}
