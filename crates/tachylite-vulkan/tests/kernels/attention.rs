//! Flash attention.

use itertools::iproduct;
use tachylite_ir::{DType, Scalar};

use tachylite_vulkan::VulkanOptions;

use crate::check::{module, operator, options, tensor};

#[test]
fn masked_with_symbolic_lengths() {
    for dtype in ["f32", "f16", "bf16"] {
        let shapes = ["[2, s0, 32]", "[2, s1, 32]", "[2, s1, 32]", "[2, s0, s1]"];
        let inputs = shapes.map(|shape| format!("{dtype}{shape}"));
        operator(
            "attention scale=0.7",
            &inputs.each_ref().map(String::as_str),
        )
        .at(&[[19, 150], [32, 256]])
        .with_other_tilings()
        .run();
    }
}

#[test]
fn enough_queries_for_a_team_to_take_several() {
    let inputs = [
        "f32[3, 130, 16]",
        "f32[3, 45, 16]",
        "f32[3, 45, 40]",
        "f32[3, 130, 45]",
    ];
    operator("attention scale=0.5", &inputs)
        .with_other_tilings()
        .run();
}

#[test]
fn few_queries_over_a_cache_that_grows() {
    let wide_device = VulkanOptions {
        compute_units: 64.try_into().ok(),
        ..options()
    };
    for (dtype, queries) in [("f32", 1), ("f16", 3)] {
        let kernels = module(&format!(
            r#"%query = parameter "query" : {dtype}[2, {queries}, 48]
               %keys = parameter "keys" : {dtype}[s0, 2, 48]
               %values = parameter "values" : {dtype}[s0, 2, 40]
               %mask = parameter "mask" : {dtype}[2, {queries}, s0]
               %key = transpose [1, 0, 2] %keys  %value = transpose [1, 0, 2] %values
               %y = attention scale=0.9 %query, %key, %value, %mask
               return %y"#
        ))
        .at(&[[513], [1024], [5], [0]])
        .with([wide_device.clone()])
        .run();
        let is_split = |name: &String| name.contains("split-KV");
        assert!(kernels.iter().take(2).all(is_split), "{kernels:?}");
    }
}

#[test]
fn heads_of_awkward_sizes() {
    let attention = |inputs| operator("attention scale=0.25", inputs);
    attention(&["f16[3, 9, 20]", "f16[3, 9, 20]", "f16[3, 9, 7]"]).run();
    attention(&["f32[3, 9, 3]", "f32[3, 9, 3]", "f32[3, 9, 10]"]).run();
    attention(&["f16[9, 8]", "f16[0, 8]", "f16[0, 8]"]).run();
    attention(&["f16[3, 5, 20]", "f16[3, 9, 20]", "f16[3, 9, 7]"]).run();
    attention(&["f16[1, 1, 128]", "f16[1, 70, 128]", "f16[1, 70, 128]"]).run();
    attention(&["f32[3, 5, 3]", "f32[3, 9, 3]", "f32[3, 9, 10]"]).run();
    attention(&["f32[2, 300]", "f32[4, 300]", "f32[4, 300]"]).run();
    attention(&["f16[2, 8]", "f16[0, 8]", "f16[0, 8]"]).run();
}

#[test]
fn rows_that_the_mask_hides_in_part_or_whole() {
    let kinds = [
        (DType::F32, "", f64::NEG_INFINITY),
        (DType::F16, "zero_nan_rows", f64::NEG_INFINITY),
        // Exporters hide keys with the lowest number too, which leaves a hidden row an even mix.
        (DType::BF16, "", half::bf16::MIN.to_f64()),
    ];
    for ((dtype, flag, hidden), rows) in iproduct!(kinds, [3, 9]) {
        // Row 0 sees nothing, row 1 only the last key, and the rest everything.
        let mask = (0..rows * 80).map(|position| match position {
            159.. => Scalar::from_f64(dtype, 0.0),
            _ => Scalar::from_f64(dtype, hidden),
        });
        let inputs = [[rows, 16], [80, 16], [80, 16], [rows, 80]];
        let inputs = inputs.map(|shape| format!("{dtype}{shape:?}"));
        let attention = format!("attention scale=1.0 {flag}");
        operator(&attention, &inputs.each_ref().map(String::as_str))
            .given(3, tensor(dtype, &[rows, 80], mask))
            .run();
    }
}

#[test]
fn heads_are_split_and_merged_in_place() {
    let kernels = module(
        "%x = parameter \"x\" : f16[s0, 3, 2, 64]
         %mask = parameter \"mask\" : f16[1, 1, s0]
         %masks = broadcast [2, s0, s0] %mask
         %0 = slice axis=1 start=0 length=1 %x
         %1 = slice axis=1 start=2 length=1 %x
         %2 = reshape [s0, 2, 64] %0
         %3 = reshape [s0, 2, 64] %1
         %query = transpose [1, 0, 2] %2
         %key = transpose [1, 0, 2] %3
         %heads = attention scale=0.125 %query, %key, %query, %masks
         %y = transpose [1, 0, 2] %heads
         return %y",
    )
    .at(&[[70]])
    .with_other_tilings()
    .run();
    assert!(kernels.iter().all(|name| name.starts_with("attention")));
}
