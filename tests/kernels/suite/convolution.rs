//! Convolutions of floats in one to three dimensions: dense, Winograd and depthwise.

use itertools::iproduct;
use tachylite_kernel_tests::{CPU, Case, Runner, module, on_every_target, operator};

use crate::{SAME, SAME_3D};

on_every_target!(
    dense_filters,
    dense_filters_of_any_geometry,
    winograd_covers_ragged_tiles,
    large_winograd_filters_are_transformed_as_they_are_used,
    depthwise_filters,
    depthwise_filters_of_any_geometry,
    one_and_three_dimensions,
    other_float_types,
    filters_that_are_inputs,
    padding_is_zero_after_the_prologue,
    results_overwrite_dead_residuals,
    an_inverted_residual_block,
    chains_of_layers_take_large_images_in_strips,
);

/// A convolution with constant filters, in `f32` and in `f16`.
pub fn in_both_precisions(attributes: &str, input: &str, filters: &str) -> [Case; 2] {
    ["f32", "f16"].map(|dtype| {
        let operands = [
            format!("{dtype}{input}"),
            format!("literal {dtype}{filters} seed=1"),
        ];
        operator(&format!("conv {attributes}"), &operands)
    })
}

/// A convolution with constant filters, a bias and a lower bound, channels first.
pub fn layer(dtype: &str, input: &str, filters: &[usize], attributes: &str) -> Case {
    let convolution = format!(
        r#"%x = parameter "x" : {dtype}[{input}]
        %w = literal {dtype}{filters:?} seed=1
        %y = conv channels_first {attributes} %x, %w"#
    );
    let alone = module(&format!("{convolution} return %y")).module;
    let result = &alone.output_types().next().unwrap().shape;
    let ones = vec![1; filters.len()];
    let mut per_channel = ones.clone();
    per_channel[1] = filters[0];
    module(&format!(
        "{convolution}
        %channels = literal {dtype}{per_channel:?} seed=2
        %bias = broadcast {result} %channels
        %bound = literal {dtype}{ones:?} {{-1}}
        %low = broadcast {result} %bound
        %biased = add %y, %bias
        %z = max %biased, %low
        return %z"
    ))
}

fn dense_filters(on: &Runner) {
    let padded = format!("channels_last {SAME}");
    for case in in_both_precisions(&padded, "[2, 7, 9, 24]", "[40, 3, 3, 24]") {
        case.with_other_tilings().check(on);
    }
    let pointwise = "channels_last size=[1, 1]";
    for case in in_both_precisions(pointwise, "[s0, 5, 5, 16]", "[24, 1, 1, 16]") {
        case.at(&[[3], [0]]).check(on);
    }
    let stem = "channels_first size=[5, 5] stride=[2, 2] padding=[2:2, 2:1]";
    for case in in_both_precisions(stem, "[1, 3, s0, s1]", "[16, 3, 5, 5]") {
        case.at(&[[15, 12], [9, 16]]).check(on);
    }
}

fn dense_filters_of_any_geometry(on: &Runner) {
    for (filters, attributes) in [
        ([20, 3, 7, 7], "stride=[2, 2] padding=[3:3, 3:3]"),
        ([1, 1, 1, 1], ""),
        ([1, 32, 1, 1], ""),
        ([70, 19, 1, 1], "stride=[2, 3] padding=[1:0, 0:2]"),
        ([33, 24, 3, 2], "dilation=[2, 3] padding=[2:5, 0:1]"),
        ([9, 130, 3, 3], "stride=[2, 2] padding=[0:1, 0:1]"),
        ([5, 2, 4, 4], "stride=[4, 4] padding=[9:0, 0:9]"),
    ] {
        let input = format!("s0, {}, s1, s2", filters[1]);
        let attributes = format!("size={:?} {attributes}", &filters[2..]);
        layer("f32", &input, &filters, &attributes)
            .at(&[[1, 17, 23], [0, 9, 9], [3, 4, 4]])
            .sweep(on);
    }
}

/// Large images get large tiles, and small ones small tiles. Each plan then meets other sizes.
fn winograd_covers_ragged_tiles(on: &Runner) {
    for (side, channels, outputs) in [(30, 37, 70), (8, 64, 48), (28, 16, 16)] {
        let (input, filters) = (format!("s0, {channels}, s1, s2"), [outputs, channels, 3, 3]);
        let case = |attributes| {
            layer("f32", &input, &filters, attributes).at(&[[1, side, side], [2, 1, 1], [3, 5, 11]])
        };
        case(SAME).runs(CPU, "winograd").sweep(on);
        case("size=[3, 3] padding=[0:2, 3:0]").sweep(on);
    }
}

fn large_winograd_filters_are_transformed_as_they_are_used(on: &Runner) {
    for (tile, depth, side, channels, outputs) in
        [("4x4", 2, 12, 150, 70), ("2x2", 24, 2, 170, 150)]
    {
        let input = format!("1, {channels}, s0, s1, s2");
        layer("f32", &input, &[outputs, channels, 3, 3, 3], SAME_3D)
            .at(&[[depth, side, side], [1, 1, 5]])
            .runs(CPU, &format!("{tile}, filters on the fly"))
            .sweep(on);
    }
}

fn depthwise_filters(on: &Runner) {
    let square = format!("channels_last {SAME} groups=24");
    for case in in_both_precisions(&square, "[2, 7, 9, 24]", "[24, 3, 3, 1]") {
        case.with_other_tilings().check(on);
    }
    let strided = "channels_last size=[3, 3] stride=[2, 2] padding=[0:1, 0:1] groups=16";
    for case in in_both_precisions(strided, "[1, 10, s0, 16]", "[16, 3, 3, 1]") {
        case.at(&[[13]]).with_other_tilings().check(on);
    }
    let dilated = "channels_first size=[7, 5] dilation=[1, 2] padding=[3:3, 4:4] groups=5";
    for case in in_both_precisions(dilated, "[1, 5, 8, 8]", "[5, 1, 7, 5]") {
        case.check(on);
    }
}

fn depthwise_filters_of_any_geometry(on: &Runner) {
    let windows = [
        (3, "padding=[1:1, 1:1]"),
        (3, "stride=[2, 2] padding=[0:1, 0:1]"),
        (5, "padding=[2:2, 2:2]"),
        (5, "stride=[2, 2] padding=[2:2, 2:2]"),
        (7, "padding=[3:3, 3:3]"),
        (3, "dilation=[2, 2] padding=[4:2, 2:9]"),
    ];
    for (channels, (size, attributes)) in iproduct!([1, 5, 16, 40, 96, 200], windows) {
        let attributes = format!("size=[{size}, {size}] {attributes} groups={channels}");
        let input = format!("s0, {channels}, s1, s2");
        layer("f32", &input, &[channels, 1, size, size], &attributes)
            .at(&[[1, 9, 29], [2, 2, 2], [1, 7, 7]])
            .sweep(on);
    }
}

fn one_and_three_dimensions(on: &Runner) {
    let stem = "size=[3, 5, 5] stride=[1, 2, 2] padding=[1:1, 2:2, 2:2]";
    let depthwise = format!("{SAME_3D} groups=20");
    for (input, filters, attributes) in [
        (
            "2, 10, 300",
            &[12, 10, 5][..],
            "size=[5] stride=[2] padding=[2:1]",
        ),
        (
            "1, 40, 90",
            &[40, 1, 31],
            "size=[31] padding=[15:15] groups=40",
        ),
        ("1, 48, 201", &[64, 48, 3], "size=[3] padding=[1:1]"),
        ("1, 24, 4, 13, 14", &[32, 24, 3, 3, 3], SAME_3D),
        ("2, 3, 5, 12, 12", &[8, 3, 3, 5, 5], stem),
        ("1, 20, 4, 6, 9", &[20, 1, 3, 3, 3], &depthwise),
    ] {
        layer("f32", input, filters, attributes).sweep(on);
    }
}

fn other_float_types(on: &Runner) {
    let depthwise = format!("{SAME} groups=18");
    for dtype in ["f16", "bf16", "f64"] {
        layer(dtype, "1, 18, 12, 12", &[20, 18, 3, 3], SAME).sweep(on);
        layer(dtype, "1, 18, 6, 7", &[18, 1, 3, 3], &depthwise).sweep(on);
    }
}

fn filters_that_are_inputs(on: &Runner) {
    let grouped = [(2, "[12, 3, 3, 4]"), (8, "[8, 3, 3, 1]")];
    for (dtype, (groups, filters)) in iproduct!(["f32", "f16"], grouped) {
        let operands = [format!("{dtype}[1, 6, 6, 8]"), format!("{dtype}{filters}")];
        operator(
            &format!("conv channels_last size=[3, 3] groups={groups}"),
            &operands,
        )
        .check(on);
    }
    let types = [("f32", "f32"), ("i8", "i32"), ("u8", "i32")];
    let grouped = [
        (1, "[7, 3, 3, 12]"),
        (3, "[6, 3, 3, 4]"),
        (12, "[12, 3, 3, 1]"),
    ];
    for ((dtype, accumulator), (groups, filters)) in iproduct!(types, grouped) {
        let conv = format!("conv channels_last {SAME} groups={groups} accumulator={accumulator}");
        let operands = [format!("{dtype}[2, 6, 9, 12]"), format!("{dtype}{filters}")];
        operator(&conv, &operands).sweep(on);
    }
}

fn padding_is_zero_after_the_prologue(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[1, 3, 8, 8]
        %residual = parameter "residual" : f16[1, 8, 8, 8]
        %w = literal f16[8, 3, 3, 3] seed=1
        %grown = exp %x
        %half = cast f16 %grown
        %conv = conv channels_first size=[3, 3] padding=[1:1, 1:1] %half, %w
        %y = add %conv, %residual
        return %y"#,
    )
    .check(on);
}

fn results_overwrite_dead_residuals(on: &Runner) {
    let layers = [
        ("40, 3, 3, 40", SAME),
        ("40, 3, 3, 1", &format!("{SAME} groups=40")),
        ("40, 5, 5, 40", "size=[5, 5] padding=[2:2, 2:2]"),
    ];
    // The residual is added in registers, after them, or both.
    let epilogues = [
        "%sum = add %second, %skip",
        "%active = tanh %second %sum = add %active, %skip",
        "%once = add %second, %skip %sum = mul %once, %skip",
    ];
    for ((filters, attributes), epilogue) in iproduct!(layers, epilogues) {
        module(&format!(
            r#"%x = parameter "x" : f32[1, s0, s1, 40]
            %other = parameter "other" : f32[1, s0, s1, 40]
            %w = literal f32[{filters}] seed=1
            %skip = softmax %x
            %small = softmax %other
            %second = conv channels_last {attributes} %small, %w
            {epilogue}
            %y = conv channels_last {attributes} %sum, %w
            return %y"#
        ))
        .at(&[[12, 15], [1, 1]])
        .sweep(on);
    }
}

fn an_inverted_residual_block(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[s0, s1, s2, 24]
        %expand = literal f32[72, 1, 1, 24] seed=1
        %filters = literal f32[72, 3, 3, 1] seed=2
        %project = literal f32[24, 1, 1, 72] seed=3
        %wide = conv channels_last size=[1, 1] %x, %expand
        %gate = sigmoid %wide
        %gated = mul %wide, %gate
        %mixed = conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=72 %gated, %filters
        %active = tanh %mixed
        %narrow = conv channels_last size=[1, 1] %active, %project
        %y = add %narrow, %x
        return %y"#,
    )
    .at(&[[1, 60, 50], [3, 5, 4], [1, 1, 1]])
    .sweep(on);
}

fn chains_of_layers_take_large_images_in_strips(on: &Runner) {
    let depthwise = |attributes| {
        format!("conv channels_last size=[3, 3] {attributes} groups=32 %gated, %filters")
    };
    let pool = "window_reduce max size=[1, 1, 2, 1] stride=[1, 3, 1, 1] %gated".to_owned();
    for (middle, epilogue) in [
        (depthwise("padding=[1:1, 1:1]"), "add %narrow, %skip"),
        (depthwise("stride=[2, 2] padding=[0:1, 0:1]"), "neg %narrow"),
        (
            depthwise("dilation=[2, 1] padding=[7:0, 1:1]"),
            "neg %narrow",
        ),
        (pool, "neg %narrow"),
    ] {
        module(&format!(
            r#"%x = parameter "x" : f32[s0, s1, s2, 4]
            %expand = literal f32[32, 1, 1, 4] seed=1
            %filters = literal f32[32, 3, 3, 1] seed=2
            %project = literal f32[4, 1, 1, 32] seed=3
            %skip = softmax %x
            %wide = conv channels_last size=[1, 1] %skip, %expand
            %gated = tanh %wide
            %mixed = {middle}
            %narrow = conv channels_last size=[1, 1] %mixed, %project
            %sum = {epilogue}
            %y = softmax %sum
            return %y"#
        ))
        .at(&[[1, 151, 29], [3, 80, 18], [1, 5, 5]])
        .expect(CPU, |profiles| {
            profiles[0][2].contains("timed with the layer before")
        })
        .sweep(on);
    }
}
