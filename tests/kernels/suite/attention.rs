//! Fused attention.

use itertools::iproduct;
use tachylite_ir::{DType, Tensor};
use tachylite_kernel_tests::{Runner, Tuning, VULKAN, module, on_every_target, operator, tensor};

use crate::FLOATS;

on_every_target!(
    any_number_of_queries_and_keys,
    masked_with_symbolic_lengths,
    heads_of_awkward_sizes,
    few_queries_over_a_kv_cache_that_grows,
    few_queries_over_a_kv_cache_whose_first_keys_are_masked,
    rows_that_the_mask_hides_in_part_or_whole,
    heads_are_read_and_written_in_place,
);

fn any_number_of_queries_and_keys(on: &Runner) {
    let sizes = [
        [20, 20],
        [1, 1],
        [1, 131],
        [2, 19],
        [0, 4],
        [3, 0],
        [101, 67],
        [7, 700],
    ];
    for (features, values) in [(32, 32), (7, 70), (64, 64)] {
        let operands = [("s0", features), ("s1", features), ("s1", values)];
        let operands = operands.map(|(length, width)| format!("f32[2, 3, {length}, {width}]"));
        operator("attention scale=0.7", &operands)
            .at(&sizes)
            .sweep(on);
    }
    // So many queries are cut into blocks.
    module(
        r#"%q = parameter "q" : f32[1, s0, 8]
        %k = parameter "k" : f32[1, s0, 8]
        %y = attention scale=3 %q, %k, %k
        return %y"#,
    )
    .at(&[[700]])
    .sweep(on);
    // A cooperative group takes several of these.
    let operands = [
        "f32[3, 130, 16]",
        "f32[3, 45, 16]",
        "f32[3, 45, 40]",
        "f32[3, 130, 45]",
    ];
    operator("attention scale=0.5", &operands)
        .with_other_tilings()
        .check(on);
}

fn masked_with_symbolic_lengths(on: &Runner) {
    for dtype in ["f32", "f16", "bf16"] {
        let shapes = ["[2, s0, 32]", "[2, s1, 32]", "[2, s1, 32]", "[2, s0, s1]"];
        operator(
            "attention scale=0.7",
            &shapes.map(|shape| format!("{dtype}{shape}")),
        )
        .at(&[[19, 150], [32, 256]])
        .with_other_tilings()
        .check(on);
    }
}

fn heads_of_awkward_sizes(on: &Runner) {
    for operands in [
        ["f16[3, 9, 20]", "f16[3, 9, 20]", "f16[3, 9, 7]"],
        ["f32[3, 9, 3]", "f32[3, 9, 3]", "f32[3, 9, 10]"],
        ["f16[9, 8]", "f16[0, 8]", "f16[0, 8]"],
        ["f16[3, 5, 20]", "f16[3, 9, 20]", "f16[3, 9, 7]"],
        ["f16[1, 1, 128]", "f16[1, 70, 128]", "f16[1, 70, 128]"],
        ["f32[3, 5, 3]", "f32[3, 9, 3]", "f32[3, 9, 10]"],
        ["f32[2, 300]", "f32[4, 300]", "f32[4, 300]"],
        ["f16[2, 8]", "f16[0, 8]", "f16[0, 8]"],
    ] {
        operator("attention scale=0.25", &operands).check(on);
    }
}

fn few_queries_over_a_kv_cache_that_grows(on: &Runner) {
    for (dtype, queries) in [("f32", 1), ("f16", 3)] {
        module(&format!(
            r#"%query = parameter "query" : {dtype}[2, {queries}, 48]
            %keys = parameter "keys" : {dtype}[s0, 2, 48]
            %values = parameter "values" : {dtype}[s0, 2, 40]
            %mask = parameter "mask" : {dtype}[2, {queries}, s0]
            %key = transpose [1, 0, 2] %keys
            %value = transpose [1, 0, 2] %values
            %y = attention scale=0.9 %query, %key, %value, %mask
            return %y"#
        ))
        .at(&[[513], [1024], [5], [0]])
        .with([Tuning::units(64)])
        .expect(VULKAN, |profiles| {
            (profiles[..2].concat().iter()).all(|name| name.contains("split-KV"))
        })
        .check(on);
    }
}

fn few_queries_over_a_kv_cache_whose_first_keys_are_masked(on: &Runner) {
    let wave = |position: usize| ((position * position) as f64).sin();
    let padding = tensor(DType::F32, &[1, 1, 300], |key| match key {
        ..150 => f64::NEG_INFINITY,
        _ => wave(key),
    });
    module(
        r#"%q = parameter "q" : f32[3, 4, 24]
        %cache = parameter "cache" : f32[300, 3, 24]
        %padding = parameter "padding" : f32[1, 1, 300]
        %k = transpose [1, 0, 2] %cache
        %mask = broadcast [3, 4, 300] %padding
        %y = attention scale=2 %q, %k, %k, %mask
        return %y"#,
    )
    .given(0, tensor(DType::F32, &[3, 4, 24], wave))
    .given(1, tensor(DType::F32, &[300, 3, 24], wave))
    .given(2, padding)
    .sweep(on);
}

fn rows_that_the_mask_hides_in_part_or_whole(on: &Runner) {
    let kinds = [
        (DType::F32, "", f64::NEG_INFINITY),
        (DType::F16, "zero_nan_rows", f64::NEG_INFINITY),
        // Exporters hide keys with the lowest number too, which leaves a hidden row an even mix.
        (DType::BF16, "", half::bf16::MIN.to_f64()),
    ];
    for ((dtype, flag, hidden), rows) in iproduct!(kinds, [3, 9]) {
        // Row 0 sees nothing, row 1 only the last key, and the rest everything.
        let mask = tensor(dtype, &[rows, 80], |at| if at < 159 { hidden } else { 0.0 });
        let shapes = [[rows, 16], [80, 16], [80, 16], [rows, 80]];
        let operands = shapes.map(|shape| format!("{dtype}{shape:?}"));
        operator(&format!("attention scale=1.0 {flag}"), &operands)
            .given(3, mask)
            .check(on);
    }

    let hidden = f32::NEG_INFINITY;
    let mask = [[hidden; 3], [0.0, hidden, 1.0], [f32::MIN; 3]].concat();
    for flag in ["", "zero_nan_rows"] {
        module(&format!(
            r#"%mask = parameter "mask" : f32[3, 3]
            %x = literal f32[3, 5] seed=1
            %q = sub %x, %x
            %y = attention scale=1 {flag} %q, %x, %x, %mask
            return %y"#
        ))
        .given(0, Tensor::new([3, 3], &mask[..]).unwrap())
        .sweep(on);
    }
}

fn heads_are_read_and_written_in_place(on: &Runner) {
    module(
        r#"%x = parameter "x" : f16[s0, 3, 2, 64]
        %mask = parameter "mask" : f16[1, 1, s0]
        %masks = broadcast [2, s0, s0] %mask
        %0 = slice axis=1 start=0 length=1 %x
        %1 = slice axis=1 start=2 length=1 %x
        %2 = reshape [s0, 2, 64] %0
        %3 = reshape [s0, 2, 64] %1
        %query = transpose [1, 0, 2] %2
        %key = transpose [1, 0, 2] %3
        %heads = attention scale=0.125 %query, %key, %query, %masks
        %y = transpose [1, 0, 2] %heads
        return %y"#,
    )
    .at(&[[70]])
    .with_other_tilings()
    .runs_only(VULKAN, "attention")
    .check(on);

    for dtype in FLOATS {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[2, s0, 4, 3, 16]
            %padding = parameter "padding" : {dtype}[2, 1, 1, s0]
            %heads = transpose [3, 0, 2, 1, 4] %x
            %first = slice axis=0 start=0 length=1 %heads
            %second = slice axis=0 start=1 length=1 %heads
            %third = slice axis=0 start=2 length=1 %heads
            %q = reshape [2, 4, s0, 16] %first
            %k = reshape [2, 4, s0, 16] %second
            %v = reshape [2, 4, s0, 16] %third
            %mask = broadcast [2, 4, s0, s0] %padding
            %mixed = attention scale=0.25 %q, %k, %v, %mask
            %y = transpose [0, 2, 1, 3] %mixed
            return %y"#
        ))
        .at(&[[35], [1]])
        .refused_if(VULKAN, dtype == "f64")
        .sweep(on);
    }
}
