//! Softmax, layer norm and RMS norm.

use itertools::iproduct;
use tachylite_ir::Tensor;
use tachylite_kernel_tests::{Runner, VULKAN, module, on_every_target, operator};

use crate::FLOATS;

on_every_target!(
    short_and_long_rows,
    between_a_prologue_and_an_epilogue,
    softmax_of_huge_and_masked_rows,
);

const OPERATORS: [&str; 3] = [
    "softmax",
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

fn softmax_of_huge_and_masked_rows(on: &Runner) {
    let hidden = f32::NEG_INFINITY;
    let rows = [[1e4, 1e4, 0.0], [hidden, 1.0, 2.0], [hidden; 3], [-3e38; 3]];
    operator("softmax", &["f32[4, 3]"])
        .given(0, Tensor::new([4, 3], rows.concat()).unwrap())
        .check(on);
}
