//! Conversion to `f16`.

use tachylite_ir::{DType, Module, Result};
use tachylite_passes::{Scope, convert_to_half};

use crate::check::{rewritten, splat};

/// A few roundings to `f16`.
const TOLERANCE: f64 = 3e-3;

pub fn convert_to_f16(module: &Module) -> Result<Module> {
    convert_to_half(module, DType::F16, Scope::ALL)
}

#[test]
fn layers_become_half_between_inputs_and_outputs_that_do_not() {
    let body = r#"
        %x = parameter "x" : f32[s0, 4]
        %early = tanh %x
        %w = literal f32[4, 4] seed=1  %product = matmul %early, %w
        %sum = add %product, %early
        %y = normalize layer epsilon=1e-5 %sum
        return %y"#;
    insta::assert_snapshot!(rewritten(&convert_to_f16, body, TOLERANCE));
}

#[test]
fn what_could_overflow_stays_wide() {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 4] {}
           %w = literal f32[4, 4] seed=1  %product = matmul %x, %w
           %large = mul %product, %scale
           %squares = mul %large, %large
           %total = reduce sum axes=[1] %squares
           %y = sqrt %total
           return %y"#,
        splat("scale", "1000.0", "s0, 4")
    );
    insta::assert_snapshot!(rewritten(&convert_to_f16, &body, TOLERANCE));
}

#[test]
fn a_mask_of_the_lowest_f32_stays_finite() {
    let body = format!(
        r#"%x = parameter "x" : f32[s0, 4]  %seen = parameter "seen" : bool[1, s0] {} {}
           %m = select %seen, %zero, %lowest  %mask = broadcast [s0, s0] %m
           %y = attention scale=0.5 %x, %x, %x, %mask
           return %y"#,
        splat("zero", "0.0", "1, s0"),
        splat("lowest", "-3.4e38", "1, s0")
    );
    insta::assert_snapshot!(rewritten(&convert_to_f16, &body, TOLERANCE));
}
