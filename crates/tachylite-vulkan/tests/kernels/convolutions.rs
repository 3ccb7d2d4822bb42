//! Convolutions in one to three dimensions.

use crate::check::{Check, module, operator};

/// Checks a convolution by constant weights in both `f32` and `f16`.
#[track_caller]
fn check(attributes: &str, input: &str, weights: &str, amend: fn(Check) -> Check) {
    for dtype in ["f32", "f16"] {
        let (input, weights) = (
            format!("{dtype}{input}"),
            format!("literal {dtype}{weights} seed=1"),
        );
        amend(operator(&format!("conv {attributes}"), &[&input, &weights])).run();
    }
}

#[test]
fn padded_and_pointwise() {
    let padded = "channels_last size=[3, 3] padding=[1:1, 1:1]";
    check(
        padded,
        "[2, 7, 9, 24]",
        "[40, 3, 3, 24]",
        Check::with_other_tilings,
    );
    check(
        "channels_last size=[1, 1]",
        "[s0, 5, 5, 16]",
        "[24, 1, 1, 16]",
        |check| check.at(&[[3], [0]]),
    );
}

#[test]
fn a_picture_of_symbolic_size() {
    let stem = "channels_first size=[5, 5] stride=[2, 2] padding=[2:2, 2:1]";
    check(stem, "[1, 3, s0, s1]", "[16, 3, 5, 5]", |check| {
        check.at(&[[15, 12], [9, 16]])
    });
}

#[test]
fn grouped_strided_and_dilated() {
    let line = "channels_first size=[3] stride=[2] dilation=[2] padding=[3:0] groups=2";
    check(line, "[2, 10, 17]", "[6, 5, 3]", |check| check);
    let narrow = "channels_last size=[3, 3] padding=[1:1, 1:1] groups=16";
    check(
        narrow,
        "[1, 6, 6, 64]",
        "[64, 3, 3, 4]",
        Check::with_other_tilings,
    );
    let volume = "channels_last size=[2, 3, 2] stride=[1, 2, 1] padding=[1:0, 0:0, 0:1] groups=2";
    check(volume, "[1, 3, 7, 4, 48]", "[80, 2, 3, 2, 24]", |check| {
        check
    });
    let multiplied = "channels_last size=[2] groups=3";
    check(multiplied, "[2, 9, 3]", "[6, 2, 1]", |check| check);
}

#[test]
fn depthwise() {
    let square = "channels_last size=[3, 3] padding=[1:1, 1:1] groups=24";
    check(
        square,
        "[2, 7, 9, 24]",
        "[24, 3, 3, 1]",
        Check::with_other_tilings,
    );
    let strided = "channels_last size=[3, 3] stride=[2, 2] padding=[0:1, 0:1] groups=16";
    check(strided, "[1, 10, s0, 16]", "[16, 3, 3, 1]", |check| {
        check.at(&[[13]]).with_other_tilings()
    });
    let dilated = "channels_first size=[7, 5] dilation=[1, 2] padding=[3:3, 4:4] groups=5";
    check(dilated, "[1, 5, 8, 8]", "[5, 1, 7, 5]", |check| check);
}

#[test]
fn weights_that_are_inputs() {
    for dtype in ["f32", "f16"] {
        let input = format!("{dtype}[1, 6, 6, 8]");
        for (groups, weights) in [(2, "[12, 3, 3, 4]"), (8, "[8, 3, 3, 1]")] {
            let conv = format!("conv channels_last size=[3, 3] groups={groups}");
            operator(&conv, &[&input, &format!("{dtype}{weights}")]).run();
        }
    }
}

#[test]
fn integers() {
    let conv = "conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=2 accumulator=i32";
    operator(conv, &["u8[1, 5, 5, 16]", "literal i8[6, 3, 3, 8] seed=1"]).run();
    operator(conv, &["i8[1, 4, 5, 6]", "i8[4, 3, 3, 3]"]).run();
    operator(conv, &["u8[1, 4, 5, 6]", "literal i8[4, 3, 3, 3] seed=1"]).run();
    let depthwise = "conv channels_last size=[3, 3] padding=[1:1, 1:1] groups=6 accumulator=i32";
    let kernels = operator(depthwise, &["u8[2, 5, 7, 6]", "i8[6, 3, 3, 1]"]).run();
    assert!(kernels.iter().all(|name| name.contains("depthwise")));
}

#[test]
fn padding_is_zero_after_the_prologue() {
    module(
        "%x = parameter \"x\" : f32[1, 3, 8, 8]
         %residual = parameter \"residual\" : f16[1, 8, 8, 8]
         %w = literal f16[8, 3, 3, 3] seed=1
         %grown = exp %x
         %half = cast f16 %grown
         %conv = conv channels_first size=[3, 3] padding=[1:1, 1:1] %half, %w
         %y = add %conv, %residual
         return %y",
    )
    .run();
}
