//! Products of dequantised tensors.

use tachylite_ir::{Module, Op, Result};
use tachylite_passes::{Unlimited, lower, simplify, use_integer_products};

use crate::check::{F32_TOLERANCE, rewritten, snapshot, splat};
use crate::limits::Abilities;

fn pass(module: &Module) -> Result<Module> {
    use_integer_products(&simplify(module)?, &Unlimited)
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

fn has_integer_product(module: &Module) -> bool {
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
fn only_symmetric_weights_with_a_scale_for_each_output_qualify() {
    for (codes, zero, weights, weights_zero, scales, qualifies) in [
        ("u8", "0.0", "i8", "0.0", "[2, 1, 1]", true),
        ("i8", "-128.0", "i8", "0.0", "[2, 1, 1]", true),
        ("i8", "5.0", "u8", "128.0", "[2, 1, 1]", true),
        ("u8", "0.5", "i8", "0.0", "[2, 1, 1]", false),
        ("u8", "-1.0", "i8", "0.0", "[2, 1, 1]", false),
        ("i16", "0.0", "i8", "0.0", "[2, 1, 1]", false),
        ("u8", "0.0", "i8", "1.0", "[2, 1, 1]", false),
        ("u8", "0.0", "i8", "0.0", "[1, 2, 1]", false),
    ] {
        let body = convolution(&input(codes, zero), weights, weights_zero, scales);
        let module = rewritten(&pass, &body, F32_TOLERANCE);
        assert_eq!(has_integer_product(&module), qualifies, "{module}");
    }
}

#[test]
fn views_may_stand_between_the_codes_and_a_matrix_product() {
    let body = format!(
        "{}  %rows = reshape [s0, 8] %x
         %w = literal transpose [1, 0] (
           mul (cast f32 (i8[3, 8] seed=1), broadcast [3, 8] (f32[3, 1] seed=2)))
         %y = matmul %rows, %w
         return %y",
        input("u8", "2.0")
    );
    assert!(has_integer_product(&rewritten(&pass, &body, F32_TOLERANCE)));
    let declined = |module: &Module| use_integer_products(module, &Abilities::NONE);
    assert!(!has_integer_product(&rewritten(
        &declined,
        &body,
        F32_TOLERANCE
    )));
}

#[test]
fn a_signed_residual_is_stored_once_as_the_unsigned_codes_that_the_product_takes() {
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
