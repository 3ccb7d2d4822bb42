//! Reductions along axes, and pooling.

use itertools::iproduct;
use tachylite_ir::{DType, Tensor};
use tachylite_kernel_tests::{Runner, Tuning, VULKAN, module, on_every_target, operator, tensor};

use crate::numbers;

on_every_target!(
    every_reduction_of_every_type,
    every_set_of_axes,
    rows_and_columns_that_are_not_whole_vectors,
    short_rows_and_middle_axes,
    long_reductions_are_split,
    a_long_sum_loses_few_digits,
    an_extreme_is_found_anywhere_in_a_long_row,
    pooling,
);

fn every_reduction_of_every_type(on: &Runner) {
    for reduction in ["sum", "mean", "product", "min", "max"] {
        let reduce = format!("reduce {reduction} axes=[1]");
        operator(&reduce, &["f32[3, s0]"]).at(&[[7], [0]]).check(on);
    }
    operator("reduce mean axes=[1]", &["f16[3, 0]"]).check(on);
    operator("reduce sum axes=[0]", &["i8[70, 32]"]).check(on);
    operator("reduce product axes=[1]", &["u16[3, 5]"]).check(on);
    operator("reduce min axes=[1]", &["i64[3, 100]"]).check(on);
    operator("reduce sum axes=[1]", &["u8[2, 4096]"]).check(on);

    for (dtype, reduction) in iproduct!(numbers(), ["sum", "product", "max", "min"]) {
        operator(
            &format!("reduce {reduction} axes=[1]"),
            &[format!("{dtype}[20, s0]")],
        )
        .at(&[[5], [0], [37]])
        .sweep(on);
    }
}

fn every_set_of_axes(on: &Runner) {
    let sizes = [
        [3, 5, 7],
        [1, 1, 1],
        [0, 4, 2],
        [2, 49, 300],
        [1, 3000, 20],
        [40, 2, 1030],
    ];
    for axes in ["0", "1", "2", "0, 1", "0, 2", "1, 2", "0, 1, 2"] {
        operator(&format!("reduce sum axes=[{axes}]"), &["f16[5, 37, 24]"]).check(on);
        for reduction in ["sum", "mean", "max", "min"] {
            module(&format!(
                r#"%x = parameter "x" : f32[s0, s1, s2]
                %positive = abs %x
                %y = reduce {reduction} axes=[{axes}] %positive
                %z = sqrt %y
                return %z"#
            ))
            .at(&sizes)
            .sweep(on);
        }
    }
}

fn rows_and_columns_that_are_not_whole_vectors(on: &Runner) {
    for (reduction, ty) in [
        ("max axes=[1]", "f16[s0, s1]"),
        ("sum axes=[1]", "u8[s0, s1]"),
        ("min axes=[0, 1]", "f32[s0, s1]"),
        ("sum axes=[0]", "i32[s0, s1]"),
        ("sum axes=[0, 1]", "i32[s0, s1, 3]"),
        ("mean axes=[1]", "f16[3, s0, s1]"),
        ("max axes=[0]", "i64[s0, s1]"),
        ("sum axes=[3]", "u8[s0, s1, 4, 3]"),
    ] {
        operator(&format!("reduce {reduction}"), &[ty])
            .at(&[[333, 257], [1, 65], [7, 128]])
            .with([Tuning::units(1)])
            .check(on);
    }
}

fn short_rows_and_middle_axes(on: &Runner) {
    for (dtype, reduction) in iproduct!(["f32", "f64", "i64", "u8"], ["sum", "min"]) {
        let reduce = format!("reduce {reduction} axes=[1]");
        operator(&reduce, &[format!("{dtype}[s0, s1]")])
            .at(&[[1100, 2], [700, 3], [9, 4], [1031, 5], [23, 33], [3, 9000]])
            .sweep(on);
        operator(&reduce, &[format!("{dtype}[3, s0, s1]")])
            .at(&[[50, 96], [300, 3], [2, 2100], [9, 300]])
            .sweep(on);
    }
}

fn long_reductions_are_split(on: &Runner) {
    let sum = || operator("reduce sum axes=[0]", &["i32[s0]"]);
    sum().at(&[[300_001], [262_145]]).check(on);
    operator("reduce mean axes=[0]", &["f32[40000, 8]"]).check(on);

    let length = if on.is_hardware_gpu() {
        1 << 24
    } else {
        300_001
    };
    sum()
        .at(&[[length], [length - 1], [2]])
        .expect(VULKAN, |profiles| {
            profiles.iter().map(Vec::len).eq([2, 2, 1])
        })
        .check(on);
    operator("reduce mean axes=[0]", &[format!("f32[{}, 4]", length / 4)]).check(on);
    operator("top_k largest count=1", &[format!("u8[{length}]")]).check(on);
    operator("scan sum", &[format!("i32[{length}]")]).check(on);
}

fn a_long_sum_loses_few_digits(on: &Runner) {
    operator("reduce sum axes=[0]", &["f32[4194304]"])
        .given(0, Tensor::vector(vec![0.1_f32; 1 << 22]))
        .sweep(on);
}

fn an_extreme_is_found_anywhere_in_a_long_row(on: &Runner) {
    const LENGTH: usize = 5003;
    let places = [0, 1023, 1024, 2600, LENGTH - 1];
    for (reduction, peak) in [("max", 9.0), ("min", -9.0), ("max", f64::NAN)] {
        let element = |at: usize| match at % LENGTH == places[at / LENGTH] {
            true => peak,
            false => (at as f64).sin(),
        };
        operator(
            &format!("reduce {reduction} axes=[1]"),
            &[format!("f32[5, {LENGTH}]")],
        )
        .given(0, tensor(DType::F32, &[5, LENGTH], element))
        .sweep(on);
    }
}

fn pooling(on: &Runner) {
    let max =
        "window_reduce max size=[1, 3, 3, 1] stride=[1, 2, 2, 1] padding=[0:0, 1:1, 1:0, 0:0]";
    operator(max, &["f16[2, s0, 9, 16]"])
        .at(&[[8], [5]])
        .check(on);
    let sum = "window_reduce sum size=[1, 2, 3] dilation=[1, 2, 1] padding=[0:0, 0:1, 2:2]";
    operator(sum, &["f32[3, 7, 10]"]).check(on);

    let windows = [
        "size=[1, 3, 3, 1] stride=[1, 2, 2, 1] padding=[0:0, 1:1, 1:1, 0:0]",
        "size=[1, 1, 3, 1] padding=[0:0, 0:0, 1:1, 0:0]",
        "size=[1, 1, 2, 3] dilation=[1, 1, 2, 1] padding=[0:0, 0:0, 0:3, 2:2]",
    ];
    let dtypes = ["f32", "f16", "f64", "i8", "u8", "i64"];
    for (dtype, reduction, windows) in iproduct!(dtypes, ["max", "sum"], windows) {
        let pool = format!("window_reduce {reduction} {windows}");
        operator(&pool, &[format!("{dtype}[2, s0, 11, s1]")])
            .at(&[[9, 37], [1, 1]])
            .sweep(on);
    }
}
