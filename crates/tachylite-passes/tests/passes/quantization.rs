//! QDQ lowering: matmuls and convolutions of dequantised tensors.

use tachylite_ir::{Module, Op, Result};
use tachylite_passes::{Unlimited, lower, lower_qdq, simplify};

use crate::check::{F32_TOLERANCE, count, rewritten, snapshot, splat};
use crate::limits::Abilities;

fn pass(module: &Module) -> Result<Module> {
    lower_qdq(&simplify(module)?, &Unlimited)
}

/// `%x`, of shape `[s0, 2, 4]`, from codes of the given type.
fn input(dtype: &str, zero: &str) -> String {
    format!(
        r#"%codes = parameter "codes" : {dtype}[s0, 2, 4] {} {}
           %floats = cast f32 %codes  %centred = sub %floats, %zero  %x = mul %centred, %scale"#,
        splat("zero", zero, "s0, 2, 4"),
        splat("scale", "0.25", "s0, 2, 4")
    )
}

/// A padded convolution whose weights have the given zero point, and scales of the given shape.
fn convolution(input: &str, weights: &str, zero: &str, scales: &str) -> String {
    format!(
        "{input}
         %w = literal mul (
           sub (cast f32 ({weights}[2, 2, 3] seed=1), broadcast [2, 2, 3] (f32[1, 1, 1] {{{zero}}})),
           broadcast [2, 2, 3] (f32{scales} {{0.5, 3.0}}))
         %y = conv channels_first size=[3] padding=[1:1] %x, %w
         return %y"
    )
}

fn multiplies_integers(module: &Module) -> bool {
    module.iter().any(|(value, instruction)| {
        matches!(instruction.op, Op::Conv(_) | Op::MatMul { .. })
            && module.ty(value).dtype.is_integer()
    })
}

#[test]
fn a_convolution_pads_with_the_zero_point() {
    snapshot!(
        pass,
        convolution(&input("u8", "3.0"), "i8", "0.0", "[2, 1, 1]")
    );
}

#[test]
fn only_bytes_with_whole_zero_points_and_a_scale_for_each_output_qualify() {
    for (codes, zero, weights, weights_zero, scales, qualifies) in [
        ("u8", "0.0", "i8", "0.0", "[2, 1, 1]", true),
        ("i8", "-128.0", "i8", "0.0", "[2, 1, 1]", true),
        ("i8", "5.0", "u8", "128.0", "[2, 1, 1]", true),
        ("u8", "0.5", "i8", "0.0", "[2, 1, 1]", false),
        ("u8", "-1.0", "i8", "0.0", "[2, 1, 1]", false),
        ("i16", "0.0", "i8", "0.0", "[2, 1, 1]", false),
        ("u8", "0.0", "i8", "1.0", "[2, 1, 1]", true),
        ("i8", "7.0", "u8", "3.0", "[2, 1, 1]", true),
        ("u8", "0.0", "i8", "1.5", "[2, 1, 1]", false),
        ("u8", "0.0", "u8", "-1.0", "[2, 1, 1]", false),
        ("u8", "0.0", "i8", "0.0", "[1, 2, 1]", false),
    ] {
        let body = convolution(&input(codes, zero), weights, weights_zero, scales);
        let module = rewritten(&pass, &body, F32_TOLERANCE);
        assert_eq!(multiplies_integers(&module), qualifies, "{module}");
    }
}

#[test]
fn views_may_stand_between_the_codes_and_a_matmul() {
    let body = format!(
        "{}  %rows = reshape [s0, 8] %x
         %w = literal transpose [1, 0] (
           mul (cast f32 (i8[3, 8] seed=1), broadcast [3, 8] (f32[3, 1] seed=2)))
         %y = matmul %rows, %w
         return %y",
        input("u8", "2.0")
    );
    assert!(multiplies_integers(&rewritten(&pass, &body, F32_TOLERANCE)));
    let declined = |module: &Module| lower_qdq(module, &Abilities::NONE);
    assert!(!multiplies_integers(&rewritten(
        &declined,
        &body,
        F32_TOLERANCE
    )));
}

#[test]
fn a_signed_residual_is_stored_once_as_the_unsigned_codes_that_the_matmul_takes() {
    let numbers = [("step", "0.01"), ("zero", "-20.0")];
    let numbers = numbers
        .map(|(name, number)| splat(name, number, "s0, 4"))
        .join(" ");
    snapshot!(
        |module: &_| lower(&simplify(module)?, &Unlimited),
        format!(
            r#"%x = parameter "x" : f32[s0, 4] {numbers}
               %normal = normalize rms epsilon=1e-5 %x
               %steps = div %normal, %step  %whole = round %steps  %moved = add %whole, %zero
               %codes = cast i8 %moved
               %floats = cast f32 %codes  %centred = sub %floats, %zero  %real = mul %centred, %step
               %w = literal mul (cast f32 (i8[4, 4] seed=1), broadcast [4, 4] (f32[1, 4] seed=2))
               %product = matmul %real, %w
               %y = add %product, %real
               return %y"#
        )
    );
}

#[test]
fn a_zero_point_of_grouped_weights_is_made_up_for_in_each_group() {
    let body = format!(
        "{}  %w = literal mul (
           sub (cast f32 (u8[6, 1, 3] seed=1), broadcast [6, 1, 3] (u8_zero)),
           broadcast [6, 1, 3] (f32[6, 1, 1] seed=2))
         %y = conv channels_first size=[3] padding=[1:1] groups=2 %x, %w
         return %y",
        input("u8", "3.0")
    );
    let body = body.replace("u8_zero", "f32[6, 1, 1] {0.0, 1.0, 2.0, 3.0, 4.0, 5.0}");
    assert!(multiplies_integers(&rewritten(&pass, &body, F32_TOLERANCE)));
}

#[test]
fn unsigned_weights_of_an_integer_matmul_become_signed() {
    snapshot!(
        pass,
        r#"%x = parameter "x" : u8[s0, 4]  %w = literal u8[4, 2] seed=1
           %y = matmul accumulator=i32 %x, %w
           return %y"#
    );
}

#[test]
fn siblings_make_one_integer_matmul() {
    let weights = |seed: u32| {
        format!("mul (cast f32 (i8[4, 3] seed={seed}), broadcast [4, 3] (f32[1, 3] seed={seed}))")
    };
    let body = format!(
        "{}  %wa = literal {}  %wb = literal {}
         %a = matmul %x, %wa  %b = matmul %x, %wb  %y = attention scale=0.5 %a, %b, %b
         return %y",
        input("u8", "2.0"),
        weights(1),
        weights(2)
    );
    let lowered = rewritten(&|module| lower(module, &Unlimited), &body, F32_TOLERANCE).to_string();
    assert_eq!(lowered.matches("matmul").count(), 1, "{lowered}");
    assert!(lowered.contains("matmul accumulator=i32"), "{lowered}");
}

#[test]
fn a_bias_a_rectifier_and_a_quantisation_become_one_scale_and_shift() {
    snapshot!(
        pass,
        format!(
            "{} {} {}
             %w = literal mul (cast f32 (i8[4, 3] seed=1), broadcast [4, 3] (f32[1, 3] seed=2))
             %b = literal f32[1, 1, 3] seed=3  %bias = broadcast [s0, 2, 3] %b
             %product = matmul %x, %w  %sum = add %product, %bias  %lit = max %sum, %nought
             %steps = div %lit, %step  %whole = round %steps  %y = cast u8 %whole
             return %y",
            input("u8", "0.0"),
            splat("nought", "0.0", "s0, 2, 3"),
            splat("step", "0.03", "s0, 2, 3")
        )
    );
}

#[test]
fn pooling_between_equal_quantisations_works_on_the_codes() {
    let body = |step: &str| {
        format!(
            "{} {} {}
             %pooled = window_reduce max size=[1, 1, 2] stride=[1, 1, 2] %x
             %steps = div %pooled, %step  %whole = round %steps  %moved = add %whole, %three
             %y = cast u8 %moved
             return %y",
            input("u8", "3.0"),
            splat("step", step, "s0, 2, 2"),
            splat("three", "3.0", "s0, 2, 2")
        )
    };
    assert_eq!(rewritten(&pass, &body("0.25"), 0.0).len(), 2);
    assert_eq!(count(&rewritten(&pass, &body("0.5"), 0.0), "round"), 1);
}

#[test]
fn only_the_rows_that_are_taken_of_a_table_are_dequantised() {
    snapshot!(
        simplify,
        r#"%ids = parameter "ids" : i64[s0, s1]
           %table = literal reshape [300, 64] (mul (
             cast f32 (i8[300, 2, 32] seed=1), broadcast [300, 2, 32] (f32[300, 2, 1] seed=2)))
           %rows = gather axis=0 %table, %ids
           return %rows"#
    );
}
