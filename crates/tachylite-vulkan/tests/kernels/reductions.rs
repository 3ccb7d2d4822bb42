//! Reductions, pooling, softmax and norms.

use tachylite_ir::Tensor;

use crate::check::{module, on_one_unit, operator};

#[test]
fn every_reduction() {
    for reduction in ["sum", "mean", "product", "min", "max"] {
        operator(&format!("reduce {reduction} axes=[1]"), &["f32[3, s0]"])
            .at(&[[7], [0]])
            .run();
    }
}

#[test]
fn the_mean_of_an_axis_that_is_always_empty_is_nan() {
    operator("reduce mean axes=[1]", &["f16[3, 0]"]).run();
}

#[test]
fn every_set_of_axes() {
    for axes in ["0", "1", "2", "0, 1", "0, 2", "1, 2", "0, 1, 2"] {
        operator(&format!("reduce sum axes=[{axes}]"), &["f16[5, 37, 24]"]).run();
    }
}

#[test]
fn integers_wrap() {
    operator("reduce sum axes=[0]", &["i8[70, 32]"]).run();
    operator("reduce product axes=[1]", &["u16[3, 5]"]).run();
    operator("reduce min axes=[1]", &["i64[3, 100]"]).run();
    operator("reduce sum axes=[1]", &["u8[2, 4096]"]).run();
}

#[test]
fn nan_propagates() {
    let input = Tensor::new([2, 3], vec![1.0, f32::NAN, 3.0, -1.0, -2.0, -3.0]).unwrap();
    let maximum = operator("reduce max axes=[1]", &["f32[2, 3]"]);
    maximum.given(0, input).run();
}

#[test]
fn long_sums() {
    operator("reduce sum axes=[0]", &["i32[s0]"])
        .at(&[[300_001], [262_145]])
        .run();
    operator("reduce mean axes=[0]", &["f32[40000, 8]"]).run();
}

#[test]
fn rows_and_columns_that_are_not_whole_vectors() {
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
            .with([on_one_unit()])
            .run();
    }
}

#[test]
fn pooling() {
    let windows = "size=[1, 3, 3, 1] stride=[1, 2, 2, 1] padding=[0:0, 1:1, 1:0, 0:0]";
    operator(
        &format!("window_reduce max {windows}"),
        &["f16[2, s0, 9, 16]"],
    )
    .at(&[[8], [5]])
    .run();
    let windows = "size=[1, 2, 3] dilation=[1, 2, 1] padding=[0:0, 0:1, 2:2]";
    operator(&format!("window_reduce sum {windows}"), &["f32[3, 7, 10]"]).run();
}

#[test]
fn rows_of_every_length() {
    for op in [
        "softmax",
        "normalize layer epsilon=1e-5",
        "normalize rms epsilon=1e-6",
    ] {
        operator(op, &["f16[5, 768]"]).with_other_tilings().run();
        operator(op, &["f32[131, 3]"]).run();
        operator(op, &["f32[3, s0]"]).at(&[[1001], [1], [0]]).run();
    }
    operator("softmax", &["bf16[2, 50257]"]).run();
}

#[test]
fn softmax_of_huge_and_masked_rows() {
    let hidden = f32::NEG_INFINITY;
    let rows = [[1e4, 1e4, 0.0], [hidden, 1.0, 2.0], [hidden; 3], [-3e38; 3]];
    let input = Tensor::new([4, 3], rows.concat()).unwrap();
    operator("softmax", &["f32[4, 3]"]).given(0, input).run();
}

#[test]
fn a_norm_with_a_residual_a_scale_and_two_results() {
    module(
        "%x = parameter \"x\" : f32[s0, 100]
         %residual = parameter \"residual\" : f32[s0, 100]
         %scale = literal f32[1, 100] seed=1
         %scales = broadcast [s0, 100] %scale
         %sum = add %x, %residual
         %normal = normalize layer epsilon=1e-5 %sum
         %y = mul %normal, %scales
         return %y, %normal",
    )
    .at(&[[9]])
    .run();
}
