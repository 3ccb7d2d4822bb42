//! A few calls, made in code or by a saved file, that stand for exponentially much.

use anyhow::Result;
use tachylite::{DType, ErrorKind, Extent, Model, ModuleId, Operator, Program, Session, Tensor};
use tachylite_tests::run;

use crate::{cpu, forge, open, saved};

/// The most that can nest in the main module.
const LEVELS: usize = 47;

/// Has a module take a truth value, and branch on it into the `bodies`, or negate it if there are none.
fn write(program: &mut Program, module: ModuleId, bodies: &[ModuleId]) -> tachylite::Result<()> {
    let flag = program.add_parameter(module, "flag", DType::Bool, &[])?;
    match bodies {
        [] => program.add_instruction(module, Operator::not(), &[flag]),
        _ => program.add_control(module, Operator::if_else(), &[flag, flag], bodies),
    }?;
    Ok(())
}

/// Nested branches. The second of each pair is the first again if `doubles`, and else a leaf.
fn nested(levels: usize, doubles: bool) -> tachylite::Result<Program> {
    let (mut program, mut bodies) = (Program::new(), Vec::new());
    for _ in 0..levels {
        let [inner, leaf] = ["inner", "leaf"].map(|name| program.add_module(name));
        write(&mut program, inner, &bodies)?;
        write(&mut program, leaf, &[])?;
        bodies = vec![inner, if doubles { inner } else { leaf }];
    }
    let main = program.main();
    write(&mut program, main, &bodies)?;
    Ok(program)
}

#[track_caller]
fn assert_refused<T>(outcome: tachylite::Result<T>, reason: &str) {
    let error = outcome.err().expect("a refusal");
    assert!(error.to_string().contains(reason), "{error}");
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[test]
fn modules_that_double_at_each_level_are_refused_but_depth_is_not() -> Result<()> {
    assert_refused(nested(LEVELS, true), "used more than once");
    let mut file = Vec::new();
    for (levels, doubles) in [(5, true), (LEVELS, false)] {
        file = saved(&Session::new(nested(levels, doubles)?, &cpu())?)?;
        let outputs = run(&open(file.clone())?, &[Tensor::scalar(true)])?;
        assert_eq!(outputs, [Tensor::scalar(false)]);
    }
    for inner in (1..2 * LEVELS).step_by(2).filter(|&inner| inner != 9) {
        let [old, new] = [inner + 1, inner].map(|other| format!("\"modules\":[{inner},{other}]"));
        file = forge(file, old.as_bytes(), new.as_bytes());
    }
    assert_refused(Model::from_bytes(file), "used more than once");
    Ok(())
}

#[test]
fn a_layer_may_be_used_thousands_of_times() -> Result<()> {
    let mut program = Program::new();
    let (main, layer) = (program.main(), program.add_module("layer"));
    let [mut outer, mut inner] =
        [main, layer].map(|module| program.add_parameter(module, "x", DType::F32, &[]).unwrap());
    for _ in 0..200 {
        inner = program.add_instruction(layer, Operator::neg(), &[inner])?;
    }
    for _ in 0..2000 {
        let results = program.add_control(main, Operator::run_on_target(0), &[outer], &[layer])?;
        outer = program.add_instruction(main, Operator::get_tuple_elem(0), &[results])?;
    }
    Ok(())
}

#[test]
fn sizes_whose_formulas_explode_are_refused() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let many = program.add_parameter(main, "many", DType::F32, &vec![Extent::Unknown; 48])?;
    let padded = program.add_instruction(main, Operator::pad(&[(0, 1); 48], 0.0), &[many]);
    assert_refused(padded, "the formula of a size");

    let vector = program.add_parameter(main, "vector", DType::F32, &[Extent::Unknown])?;
    let square = |vector, _| {
        let [column, row] = [
            [Extent::Unknown, Extent::Fixed(1)],
            [Extent::Fixed(1), Extent::Unknown],
        ]
        .map(|shape| program.add_instruction(main, Operator::reshape(&shape), &[vector]));
        program.add_instruction(main, Operator::matmul(), &[column?, row?])
    };
    assert_refused((0..48).try_fold(vector, square), "the formula of a size");
    Ok(())
}
