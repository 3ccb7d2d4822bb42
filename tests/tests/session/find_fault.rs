//! Finding the instruction at which a model goes wrong.

use tachylite::compare::deviation;
use tachylite::{Fault, Precision, Result, Target, Tensor};
use tachylite_tests::{compile, only, values};

/// In f16, the squares of large inputs overflow as the second matmul takes them in. The model
/// carries on from there, beside a value that is right.
const OVERFLOWING: &str = r#"module main {
    %x = parameter "x" : f32[s0, 2]
    %w = literal f32[2, 2] {0.5, 0.25, 0.5, 0.75}
    %first = matmul %x, %w from MatMul "first"
    %side = abs %first from Abs "side"
    %squares = mul %first, %first from Mul "squares"
    %second = matmul %squares, %w from MatMul "second"
    %third = matmul %second, %w from MatMul "third"
    %sum = add %third, %side from Add "sum"
    return %side, %sum
}"#;

fn find_fault(precision: Precision, element: f32) -> Result<Option<Fault>> {
    let session = compile(
        OVERFLOWING,
        &only(&Target::reference()).precision(precision),
    )?;
    let inputs = values(&[Tensor::new([3, 2], [element; 6])?]);
    session.find_fault(&inputs, |actual, expected| {
        deviation(actual, expected).is_ok_and(|deviation| deviation.norm < 1e-2)
    })
}

#[test]
fn the_first_wrong_instruction_is_named() -> Result<()> {
    let fault = find_fault(Precision::F16, 500.0)?.unwrap();
    assert_eq!(fault.node, "MatMul \"second\"");
    assert_eq!(fault.instruction, "%5 = matmul : f32[s0, 2]");
    assert_eq!(fault.actual.as_slice::<f32>()?, [f32::INFINITY; 6]);
    assert_eq!(fault.expected.as_slice::<f32>()?, [250_000.0; 6]);
    Ok(())
}

#[test]
fn a_right_model_has_no_fault() -> Result<()> {
    assert!(find_fault(Precision::F16, 5.0)?.is_none());
    assert!(find_fault(Precision::Original, 500.0)?.is_none());
    Ok(())
}
