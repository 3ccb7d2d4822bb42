//! An infinity or NaN in the input changes only the results that depend on it, as the reference has it.

use tachylite_ir::{Scalar, Sizes};
use tachylite_vulkan::VulkanOptions;

use crate::check::{Check, has_feature, is_hardware, module, operator, options, tensor};

/// The check with two each of NaN and of both infinities, spread over its first input.
fn marked(check: Check) -> Check {
    let clean = check.inputs(&Sizes::default()).remove(0);
    let (dtype, mut elements) = (clean.dtype(), clean.to_f64_vec());
    let (mut random, share) = (fastrand::Rng::with_seed(5), elements.len() / 6);
    let marks = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].repeat(2);
    for (part, mark) in elements.chunks_mut(share).zip(marks) {
        part[random.usize(..share)] = mark;
    }
    let elements = elements.iter().map(|&x| Scalar::from_f64(dtype, x));
    check.given(0, tensor(dtype, clean.shape(), elements))
}

fn grouped(dtype: &str, pixels: &str, [groups, inputs, outputs]: [usize; 3]) -> Check {
    let conv = format!("conv channels_last size=[3, 3] padding=[1:1, 1:1] groups={groups}");
    let input = format!("{dtype}[{pixels}, {}]", groups * inputs);
    let weights = format!(
        "literal {dtype}[{}, 3, 3, {inputs}] seed=1",
        groups * outputs
    );
    marked(operator(&conv, &[&input, &weights]))
}

#[test]
fn merged_groups() {
    grouped("f16", "2, 9, 10", [16, 4, 4])
        .with_other_tilings()
        .run();
    for sizes in [[3, 1, 2], [10, 3, 5]] {
        grouped("f16", "1, 9, 7", sizes).run();
    }
    if is_hardware() {
        for sizes in [[32, 4, 4], [32, 8, 8], [4, 16, 16], [6, 2, 1]] {
            for dtype in ["f16", "bf16", "f32"] {
                grouped(dtype, "2, 28, 28", sizes).run();
            }
        }
    }
}

#[test]
fn merged_groups_whose_weights_are_not_packed() {
    // Tensors beyond this limit take 64-bit offsets, which only the unpacked shader has.
    let limited = [0, 3].map(|tiling_rank| VulkanOptions {
        allocation_limit: Some(128 << 10),
        tiling_rank,
        ..options()
    });
    if has_feature("sparse binding") {
        let conv = "conv channels_last size=[2, 2] groups=8";
        let check = operator(
            conv,
            &["f16[1, 47, 45, 32]", "literal f16[16, 2, 2, 4] seed=1"],
        );
        let kernels = marked(check).with(limited).run();
        assert!(!kernels.concat().contains("packed"), "{kernels:?}");
    }
}

#[test]
fn merged_groups_between_a_prologue_and_a_clamp() {
    marked(module(
        "%x = parameter \"x\" : f16[1, 24, 8, 9]
         %residual = parameter \"residual\" : f16[1, 24, 8, 9]
         %w = literal f16[24, 4, 1, 1] seed=1
         %floor = literal f16[1, 1, 1, 1] {0}
         %zeros = broadcast [1, 24, 8, 9] %floor
         %negated = neg %x
         %sums = conv channels_first size=[1, 1] groups=6 %negated, %w
         %joined = add %sums, %residual
         %y = max %joined, %zeros
         return %y",
    ))
    .run();
}

#[test]
fn depths_that_are_padded() {
    for dtype in ["f32", "f16"] {
        grouped(dtype, "2, 9, 10", [1, 3, 9]).run();
        grouped(dtype, "1, 9, 10", [5, 1, 1]).run();
        let weights = format!("literal {dtype}[37, 11] seed=1");
        marked(operator("matmul", &[&format!("{dtype}[19, 37]"), &weights])).run();
    }
}
