//! Softmax, layer norm and RMS norm.

use itertools::iproduct;
use tachylite_ir::{DType, Tensor};
use tachylite_kernel_tests::{
    Runner, Tolerance, VULKAN, module, on_every_target, operator, tensor,
};

use crate::FLOATS;

on_every_target!(
    short_and_long_rows,
    between_a_prologue_and_an_epilogue,
    short_lines_and_outer_axes,
    softmax_of_huge_and_masked_rows,
    a_log_softmax_keeps_the_digits_of_a_near_certainty,
);

const OPERATORS: [&str; 4] = [
    "softmax",
    "log_softmax",
    "normalize layer epsilon=1e-5",
    "normalize rms epsilon=1e-6",
];

fn short_and_long_rows(on: &Runner) {
    for op in OPERATORS {
        operator(op, &["f16[5, 768]"])
            .with_other_tilings()
            .check(on);
        operator(op, &["f32[131, 3]"]).check(on);
        operator(op, &["f32[3, s0]"])
            .at(&[[1001], [1], [0]])
            .check(on);
    }
    operator("softmax", &["bf16[2, 50257]"]).check(on);
}

fn between_a_prologue_and_an_epilogue(on: &Runner) {
    module(
        r#"%x = parameter "x" : f32[s0, 100]
        %residual = parameter "residual" : f32[s0, 100]
        %scale = literal f32[1, 100] seed=1
        %scales = broadcast [s0, 100] %scale
        %sum = add %x, %residual
        %normal = normalize layer epsilon=1e-5 %sum
        %y = mul %normal, %scales
        return %y, %normal"#,
    )
    .at(&[[9]])
    .check(on);

    for (dtype, op) in iproduct!(FLOATS, OPERATORS) {
        module(&format!(
            r#"%x = parameter "x" : {dtype}[s0, s1]
            %row = parameter "row" : {dtype}[1, s1]
            %gain = broadcast [s0, s1] %row
            %negated = neg %x
            %y = {op} %negated
            %z = mul %y, %gain
            return %z"#
        ))
        .at(&[[5, 33], [1, 1], [0, 3], [3, 0], [70, 384], [2, 9001]])
        .refused_if(VULKAN, dtype == "f64")
        .sweep(on);
    }
}

fn short_lines_and_outer_axes(on: &Runner) {
    for (dtype, op) in iproduct!(["f32", "f16"], OPERATORS) {
        operator(op, &[format!("{dtype}[s0, s1]")])
            .at(&[[1100, 2], [700, 3], [9, 4], [40, 7], [131, 31]])
            .sweep(on);
        module(&format!(
            r#"%x = parameter "x" : {dtype}[2, s0, s1]
            %rows = transpose [0, 2, 1] %x  %result = {op} %rows  %y = transpose [0, 2, 1] %result
            return %y"#
        ))
        .at(&[[2, 1100], [21, 70], [256, 17], [257, 17], [40, 3]])
        .sweep(on);
    }
}

fn softmax_of_huge_and_masked_rows(on: &Runner) {
    let hidden = f32::NEG_INFINITY;
    let rows = [
        [1e4, 1e4, 0.0],
        [hidden, 1.0, 2.0],
        [hidden; 3],
        [-3e38; 3],
        [1.0, f32::NAN, 2.0],
        [1.0, f32::INFINITY, 2.0],
    ];
    for (op, copies) in iproduct!(["softmax", "log_softmax"], [1, 4]) {
        let shape = [rows.len() * copies, 3];
        operator(op, &[format!("f32{shape:?}")])
            .given(0, Tensor::new(shape, rows.concat().repeat(copies)).unwrap())
            .check(on);
    }
}

fn a_log_softmax_keeps_the_digits_of_a_near_certainty(on: &Runner) {
    for length in [3, 45] {
        let score = |at: usize| match at % length {
            1 => 0.0,
            _ => -2.0 * (at / length) as f64,
        };
        operator("log_softmax", &[format!("f32[40, {length}]")])
            .given(0, tensor(DType::F32, &[40, length], score))
            .within(Tolerance::OfElement { floor: 1e-37 })
            .check(on);
    }
}
