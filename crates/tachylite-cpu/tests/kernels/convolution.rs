use tachylite_ir::{DType, Scalar};

use crate::harness::{Scale, check, check_at, check_on, kernel_names, literal, tensor};

/// A convolution of `input` with constant filters, a bias and a ReLU, channels first.
fn layer(dtype: &str, input: &str, filters: &[usize], attributes: &str) -> String {
    let module = crate::harness::parse(&format!(
        r#"%x = parameter "x" : {dtype}[{input}]
        %w = literal {dtype}{filters:?} seed=1
        %y = conv channels_first {attributes} %x, %w
        return %y"#
    ));
    let result = &module.output_types().next().unwrap().shape;
    let ones = vec![1; filters.len()];
    let mut per_channel = ones.clone();
    per_channel[1] = filters[0];
    format!(
        r#"%x = parameter "x" : {dtype}[{input}]
        %w = literal {dtype}{filters:?} seed=1
        %channels = literal {dtype}{per_channel:?} seed=2
        %bias = broadcast {result} %channels
        %bound = literal {dtype}{ones:?} {{-1}}
        %low = broadcast {result} %bound
        %y = conv channels_first {attributes} %x, %w
        %biased = add %y, %bias
        %z = max %biased, %low
        return %z"#
    )
}

pub const SAME: &str = "size=[3, 3] padding=[1:1, 1:1]";

#[test]
fn dense_filters() {
    for (channels, filters, attributes) in [
        (
            3,
            [20, 3, 7, 7],
            "size=[7, 7] stride=[2, 2] padding=[3:3, 3:3]",
        ),
        (1, [1, 1, 1, 1], "size=[1, 1]"),
        (32, [1, 32, 1, 1], "size=[1, 1]"),
        (
            19,
            [70, 19, 1, 1],
            "size=[1, 1] stride=[2, 3] padding=[1:0, 0:2]",
        ),
        (
            24,
            [33, 24, 3, 2],
            "size=[3, 2] dilation=[2, 3] padding=[2:5, 0:1]",
        ),
        (
            130,
            [9, 130, 3, 3],
            "size=[3, 3] stride=[2, 2] padding=[0:1, 0:1]",
        ),
        (
            2,
            [5, 2, 4, 4],
            "size=[4, 4] stride=[4, 4] padding=[9:0, 0:9]",
        ),
    ] {
        let body = layer(
            "f32",
            &format!("s0, {channels}, s1, s2"),
            &filters,
            attributes,
        );
        check_at(&body, &[[1, 17, 23], [0, 9, 9], [3, 4, 4]]);
    }
}

#[test]
fn winograd_covers_ragged_tiles() {
    // Large images get large tiles, and small ones small tiles. Each plan then meets other sizes.
    for (side, channels, outputs) in [(30, 37, 70), (8, 64, 48), (28, 16, 16)] {
        let filters = [outputs, channels, 3, 3];
        let fixed = layer(
            "f32",
            &format!("1, {channels}, {side}, {side}"),
            &filters,
            SAME,
        );
        assert!(kernel_names(&fixed).concat().contains("winograd"), "{side}");
        for attributes in [SAME, "size=[3, 3] padding=[0:2, 3:0]"] {
            let body = layer(
                "f32",
                &format!("s0, {channels}, s1, s2"),
                &filters,
                attributes,
            );
            check_at(&body, &[[1, side, side], [2, 1, 1], [3, 5, 11]]);
        }
    }
}

#[test]
fn large_filters_are_transformed_as_they_are_used() {
    let cube = "size=[3, 3, 3] padding=[1:1, 1:1, 1:1]";
    for (tiling, side, channels, outputs) in [("4x4", 12, 150, 70), ("2x2", 2, 170, 150)] {
        let depth = if side == 2 { 24 } else { 2 };
        let body = |input: &str| layer("f32", input, &[outputs, channels, 3, 3, 3], cube);
        let names =
            kernel_names(&body(&format!("1, {channels}, {depth}, {side}, {side}"))).concat();
        assert!(
            names.contains(&format!("{tiling}, plain filters")),
            "{names}"
        );
        check_at(
            &body(&format!("1, {channels}, s0, s1, s2")),
            &[[depth, side, side], [1, 1, 5]],
        );
    }
}

#[test]
fn results_take_the_place_of_spent_residuals() {
    for (filters, attributes) in [
        ("40, 3, 3, 40", SAME.to_owned()),
        ("40, 3, 3, 1", format!("{SAME} groups=40")),
        ("40, 5, 5, 40", "size=[5, 5] padding=[2:2, 2:2]".to_owned()),
    ] {
        // The residual is added in registers, after them, or both.
        for ending in [
            "%sum = add %second, %skip",
            "%active = tanh %second %sum = add %active, %skip",
            "%once = add %second, %skip %sum = mul %once, %skip",
        ] {
            check_at(
                &format!(
                    r#"%x = parameter "x" : f32[1, s0, s1, 40]
                    %other = parameter "other" : f32[1, s0, s1, 40]
                    %w = literal f32[{filters}] seed=1
                    %skip = softmax %x
                    %small = softmax %other
                    %second = conv channels_last {attributes} %small, %w
                    {ending}
                    %y = conv channels_last {attributes} %sum, %w
                    return %y"#
                ),
                &[[12, 15], [1, 1]],
            );
        }
    }
}

#[test]
fn depthwise_filters() {
    for channels in [1, 5, 16, 40, 96, 200] {
        for (size, attributes) in [
            (3, "padding=[1:1, 1:1]"),
            (3, "stride=[2, 2] padding=[0:1, 0:1]"),
            (5, "padding=[2:2, 2:2]"),
            (5, "stride=[2, 2] padding=[2:2, 2:2]"),
            (7, "padding=[3:3, 3:3]"),
            (3, "dilation=[2, 2] padding=[4:2, 2:9]"),
        ] {
            let attributes = format!("size=[{size}, {size}] {attributes} groups={channels}");
            let input = format!("s0, {channels}, s1, s2");
            let body = layer("f32", &input, &[channels, 1, size, size], &attributes);
            check_at(&body, &[[1, 9, 29], [2, 2, 2], [1, 7, 7]]);
        }
    }
}

#[test]
fn groups_of_any_size() {
    for (groups, inputs, outputs) in [
        (5, 2, 2),
        (9, 4, 4),
        (5, 8, 8),
        (3, 16, 16),
        (2, 32, 32),
        (4, 3, 5),
        (7, 1, 2),
        (21, 1, 3),
        (6, 2, 1),
        (2, 24, 24),
    ] {
        for stride in [1, 2] {
            let attributes = format!(
                "size=[3, 3] stride=[{stride}, {stride}] padding=[1:1, 1:1] groups={groups}"
            );
            let input = format!("s0, {}, s1, 14", groups * inputs);
            let body = layer(
                "f32",
                &input,
                &[groups * outputs, inputs, 3, 3],
                &attributes,
            );
            check_at(&body, &[[1, 15], [2, 3]]);
        }
    }
}

#[test]
fn one_and_three_dimensions() {
    let cube = "size=[3, 3, 3] padding=[1:1, 1:1, 1:1]";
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
        ("1, 24, 4, 13, 14", &[32, 24, 3, 3, 3], cube),
        (
            "2, 3, 5, 12, 12",
            &[8, 3, 3, 5, 5],
            "size=[3, 5, 5] stride=[1, 2, 2] padding=[1:1, 2:2, 2:2]",
        ),
        (
            "1, 20, 4, 6, 9",
            &[20, 1, 3, 3, 3],
            &format!("{cube} groups=20"),
        ),
    ] {
        check(&layer("f32", input, filters, attributes));
    }
}

#[test]
fn other_float_types() {
    for dtype in ["f16", "bf16", "f64"] {
        check(&layer(dtype, "1, 18, 12, 12", &[20, 18, 3, 3], SAME));
        check(&layer(
            dtype,
            "1, 18, 6, 7",
            &[18, 1, 3, 3],
            &format!("{SAME} groups=18"),
        ));
    }
}

#[test]
fn filters_that_are_inputs() {
    for (dtype, accumulator) in [("f32", "f32"), ("i8", "i32"), ("u8", "i32")] {
        for (groups, filters) in [(1, "7, 3, 3, 12"), (3, "6, 3, 3, 4"), (12, "12, 3, 3, 1")] {
            check(&format!(
                r#"%x = parameter "x" : {dtype}[2, 6, 9, 12]
                %w = parameter "w" : {dtype}[{filters}]
                %y = conv channels_last {SAME} groups={groups} accumulator={accumulator} %x, %w
                return %y"#
            ));
        }
    }
}

#[test]
fn bytes_with_constant_filters() {
    for (input, weights) in [("u8", "i8"), ("i8", "i8"), ("u8", "u8")] {
        for (groups, channels, outputs) in [
            (1, 3, 20),
            (1, 72, 70),
            (2, 8, 3),
            (3, 5, 2),
            (2, 33, 4),
            (21, 1, 1),
            (9, 1, 2),
            (5, 4, 4),
        ] {
            let filters = literal(weights, &[groups * outputs, 3, 3, channels]);
            check(&format!(
                r#"%x = parameter "x" : {input}[2, 6, 9, {}]
                %w = literal {filters}
                %y = conv channels_last {SAME} groups={groups} accumulator=i32 %x, %w
                return %y"#,
                groups * channels
            ));
        }
    }
}

#[test]
fn a_few_large_bytes_among_small_ones_do_not_saturate() {
    let filters = literal("i8", &[45, 3, 3, 40]);
    let input = tensor(DType::U8, &[1, 9, 11, 40], |index| {
        Scalar::from_i64(DType::U8, if index % 701 == 0 { 255 } else { 127 })
    });
    let body = format!(
        r#"%x = parameter "x" : u8[1, 9, 11, 40]
        %w = literal {filters}
        %y = conv channels_last {SAME} accumulator=i32 %x, %w
        return %y"#
    );
    check_on(&body, &[input], Scale::Largest);
}

#[test]
fn a_residual_block_of_depthwise_between_pointwise() {
    check_at(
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
        &[[1, 60, 50], [3, 5, 4], [1, 1, 1]],
    );
}

#[test]
fn chains_of_layers_take_large_pictures_in_strips() {
    for (middle, filters) in [
        (
            "conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=32",
            ", %filters",
        ),
        (
            "conv channels_last size=[3, 3] stride=[2, 2] padding=[0:1, 0:1] groups=32",
            ", %filters",
        ),
        (
            "conv channels_last size=[3, 3] dilation=[2, 1] padding=[7:0, 1:1] groups=32",
            ", %filters",
        ),
        (
            "window_reduce max size=[1, 1, 2, 1] stride=[1, 3, 1, 1]",
            "",
        ),
    ] {
        let ending = match middle.contains("[1:1, 1:1]") {
            true => "add %narrow, %skip",
            false => "neg %narrow",
        };
        let body = |sizes: &str| {
            format!(
                r#"%x = parameter "x" : f32[{sizes}, 4]
                %expand = literal f32[32, 1, 1, 4] seed=1
                %filters = literal f32[32, 3, 3, 1] seed=2
                %project = literal f32[4, 1, 1, 32] seed=3
                %skip = softmax %x
                %wide = conv channels_last size=[1, 1] %skip, %expand
                %gated = tanh %wide
                %mixed = {middle} %gated{filters}
                %narrow = conv channels_last size=[1, 1] %mixed, %project
                %sum = {ending}
                %y = softmax %sum
                return %y"#
            )
        };
        let names = kernel_names(&body("1, 151, 29"));
        assert!(
            names[2].contains("timed with the layer before"),
            "{names:?}"
        );
        check_at(&body("s0, s1, s2"), &[[1, 151, 29], [3, 80, 18], [1, 5, 5]]);
    }
}

#[test]
fn pooling() {
    for dtype in ["f32", "f16", "f64", "i8", "u8", "i64"] {
        for reduction in ["max", "sum"] {
            for windows in [
                "size=[1, 3, 3, 1] stride=[1, 2, 2, 1] padding=[0:0, 1:1, 1:1, 0:0]",
                "size=[1, 1, 3, 1] padding=[0:0, 0:0, 1:1, 0:0]",
                "size=[1, 1, 2, 3] dilation=[1, 1, 2, 1] padding=[0:0, 0:0, 0:3, 2:2]",
            ] {
                check_at(
                    &format!(
                        r#"%x = parameter "x" : {dtype}[2, s0, 11, s1]
                        %y = window_reduce {reduction} {windows} %x
                        return %y"#
                    ),
                    &[[9, 37], [1, 1]],
                );
            }
        }
    }
}
