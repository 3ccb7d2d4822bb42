//! Gather, concat and pad.

use tachylite_ir::Tensor;

use crate::check::{module, operator};

#[test]
fn gather_along_each_axis() {
    let indices = Tensor::new([2, 4], vec![0_i64, 4, -1, -5, 5, -6, i64::MAX, i64::MIN]).unwrap();
    for (axis, data) in [(0, "f16[5, 24]"), (1, "u8[3, 5, 7]"), (2, "f64[2, 3, 5]")] {
        let gather = operator(&format!("gather axis={axis}"), &[data, "i64[2, 4]"]);
        gather.given(1, indices.clone()).run();
    }
}

#[test]
fn gather_from_a_symbolic_axis_that_may_be_empty() {
    operator("gather axis=0", &["f32[s0, 4]", "i32[3]"])
        .at(&[[3], [0]])
        .given(1, Tensor::vector(vec![1_i32, -1, 9]))
        .run();
}

#[test]
fn concat() {
    operator("concat axis=1", &["f16[3, 8]", "f16[3, 0]", "f16[3, 24]"]).run();
    operator("concat axis=1", &["bool[3, 5]", "bool[3, 2]"]).run();
    operator("concat axis=1", &["f32[2, s0, 8]", "f32[2, s1, 8]"])
        .at(&[[3, 1], [0, 2], [4, 0], [0, 0]])
        .run();
}

#[test]
fn more_arguments_than_push_constants_hold() {
    operator("concat axis=0", &["i16[s0, 3]"; 20])
        .at(&[[2]])
        .run();
}

#[test]
fn pad_applies_after_the_prologue() {
    module(
        "%x = parameter \"x\" : f32[s0, 3, 8]
         %grown = exp %x
         %padded = pad padding=[1:0, 0:2, 4:8] value=-2.0 %grown
         %y = neg %padded
         return %y",
    )
    .at(&[[2], [0]])
    .run();
    operator("pad padding=[0:0, 1:2] value=7", &["i8[2, 5]"]).run();
}
