//! Gathered matmuls through the passes.

use tachylite_ir::{Module, Op, Quantized};
use tachylite_passes::{Scope, decompose, hoist_slices, optimize, quantize_weights, simplify};

use crate::check::{F32_TOLERANCE, count, rewritten, snapshot};
use crate::limits::Abilities;

/// `%chosen` has two matrices for each of `s0` tokens.
const GATHERED: &str = r#"
    %index = parameter "index" : i64[s0, 2]  %stack = literal f32[5, 4, 6] seed=1
    %chosen = gather axis=0 %stack, %index"#;

const BY_INDEX: &str = r#"
    %x = parameter "x" : f32[s0, 64]  %index = parameter "index" : i32[s0]
    %stack = literal f32[5, 64, 56] seed=1  %y = gather_matmul %x, %stack, %index"#;

#[test]
fn rows_times_gathered_matrices() {
    let body = r#"%x = parameter "x" : f32[s0, 2, 3, 4]  %y = matmul %x, %chosen  return %y"#;
    snapshot!(optimize, format!("{GATHERED} {body}"));
}

#[test]
fn gathered_matrices_are_found_on_either_side_and_through_views() {
    for (body, found) in [
        (r#"f32[s0, 2, 6, 1]  %y = matmul %chosen, %x  return %y"#, 1),
        (
            r#"f32[2*s0, 1, 6]  %flat = reshape [2*s0, 4, 6] %chosen
               %turned = transpose [0, 2, 1] %flat  %y = matmul %x, %turned  return %y"#,
            1,
        ),
        (
            r#"f32[s0, 2, 1, 6]  %cut = reshape [s0, 2, 6, 4] %chosen  %y = matmul %x, %cut
               return %y"#,
            0,
        ),
        (
            r#"f32[2, s0, 1, 4]  %mixed = transpose [1, 0, 2, 3] %chosen  %y = matmul %x, %mixed
               return %y"#,
            0,
        ),
    ] {
        let body = format!(r#"{GATHERED} %x = parameter "x" : {body}"#);
        let module = rewritten(&optimize, &body, F32_TOLERANCE);
        assert_eq!(count(&module, "gather_matmul"), found, "{module}");
    }
}

#[test]
fn a_target_without_the_kernel_gathers_and_multiplies() {
    snapshot!(
        |module: &_| decompose(module, &Abilities::NONE),
        format!("{BY_INDEX} return %y")
    );
}

#[test]
fn a_slice_of_the_rows_is_hoisted() {
    let last = "%last = slice axis=0 start=s0 - 1 length=1 %y  return %last";
    snapshot!(hoist_slices, format!("{BY_INDEX} {last}"));
}

#[test]
fn a_stack_is_quantised_along_its_depth() {
    let head = "%head = literal f32[56, 3] seed=2  %z = matmul %y, %head  return %z";
    let quantize = |module: &Module| simplify(&quantize_weights(module, 4, Scope::ALL)?);
    let module = rewritten(&quantize, &format!("{BY_INDEX} {head}"), 0.1);
    let form = |weights: &Quantized| (weights.bits(), weights.scales().block.clone());
    let forms = module.iter().filter_map(|(_, line)| match &line.op {
        Op::Literal(weights) => weights.as_quantized().map(form),
        _ => None,
    });
    assert_eq!(Vec::from_iter(forms), [(4, vec![1, 32, 1])]);
}
