//! The composites that gather, compact and eliminate, through the passes.

use tachylite_ir::{DType, Module, Op};
use tachylite_passes::{decompose, sink_transposes, vmap};

use crate::check::{F32_TOLERANCE, count, parse, rewritten, snapshot};
use crate::limits::Abilities;
use crate::precision::convert_to_f16;

const TAPS: &str = r#"
    %index = literal i32[2, 3] {0, 1, -1, 1, 2, 9}
    %weights = parameter "weights" : f32[2, 3]"#;

fn decomposed(module: &Module) -> tachylite_ir::Result<Module> {
    decompose(module, &Abilities::NONE)
}

#[test]
fn a_weighted_gather_becomes_a_gather_for_each_tap() {
    let body = r#"%x = parameter "x" : f16[s0, 4, 5]
        %y = gather_reduce max axis=1 %x, %index, %weights  return %y"#;
    snapshot!(decomposed, format!("{TAPS} {body}"));
}

#[test]
fn nonzero_becomes_a_scan_and_a_scatter() {
    let body = r#"%x = parameter "x" : bool[s0]  %y = nonzero %x  return %y"#;
    snapshot!(decomposed, body);
}

#[test]
fn a_gather_by_element_becomes_one_from_all_rows() {
    let body = r#"%x = parameter "x" : f32[s0, 2, 4]
        %index = literal i32[1, 2, 3] {0, 3, -1, 4, -5, 2}  %indices = broadcast [s0, 2, 3] %index
        %y = gather_elements %x, %indices  return %y"#;
    snapshot!(decomposed, body);
}

#[test]
fn determinants_and_inverses_become_steps_of_elimination() {
    for operator in ["determinant", "inverse"] {
        let body = format!(r#"%x = parameter "x" : f64[s0, 4, 4]  %y = {operator} %x  return %y"#);
        let module = rewritten(&decomposed, &body, F32_TOLERANCE);
        assert_eq!(count(&module, operator), 0);
    }
}

#[test]
fn a_transpose_sinks_through_a_weighted_gather() {
    let body = r#"%x = parameter "x" : f32[s0, 4, 5]  %planes = transpose [2, 0, 1] %x
        %wider = gather_reduce sum axis=2 %planes, %index, %weights
        %y = transpose [1, 2, 0] %wider  return %y"#;
    let module = rewritten(&sink_transposes, &format!("{TAPS} {body}"), F32_TOLERANCE);
    assert_eq!(count(&module, "transpose"), 0, "{module}");
}

#[test]
fn half_data_is_not_widened_for_weights_that_stay_wide() {
    let body = r#"%x = parameter "x" : f32[4, 4]  %squares = mul %weights, %weights
        %w = literal f32[4, 4] seed=1  %product = matmul %x, %w
        %y = gather_reduce sum axis=0 %product, %index, %squares  return %y"#;
    let module = rewritten(&convert_to_f16, &format!("{TAPS} {body}"), 3e-3);
    let gather = &module[module.outputs()[0]];
    let dtypes = Vec::from_iter(gather.inputs.iter().map(|&input| module.ty(input).dtype));
    assert_eq!(dtypes, [DType::F16, DType::I32, DType::F32]);
}

#[test]
fn a_batch_shares_the_taps_of_a_weighted_gather() {
    let body = r#"%x = parameter "x" : f32[4, 5]
        %y = gather_reduce sum axis=0 %x, %index, %weights  return %y"#;
    let module = vmap(&parse(&format!("{TAPS} {body}")), &[false, true], &7.into()).unwrap();
    let gather = &module[module.outputs()[0]];
    assert!(matches!(gather.op, Op::GatherReduce { axis: 1, .. }));
    assert_eq!(gather.ty.to_string(), "f32[7, 3, 5]");
}
