//! Control flow whose bodies are on different targets.

use insta::assert_snapshot;
use tachylite::{DType, Extent, ModuleId, Operator, Program, Result, Session, Tensor, ValueId};

use crate::{Build, counting, filled, need_gpu, on, region_targets, run_one};

/// A module that computes `operator(value, constant)` on a target.
fn leaf(
    program: &mut Program,
    target_id: usize,
    operator: Operator,
    value: ValueId,
    constant: f32,
) -> Result<ModuleId> {
    let body = program.add_module(&format!("body_{target_id}"));
    program.with_constant(body, operator, value, constant)?;
    program.placed(&format!("leaf_{target_id}"), body, target_id)
}

#[test]
fn if_runs_one_branch_on_the_gpu_and_one_on_the_cpu() -> Result<()> {
    need_gpu!();
    let mut program = Program::new();
    let main = program.main();
    let condition = program.add_parameter(main, "condition", DType::Bool, &[])?;
    let (x, y) = (
        program.input(main, "x", &[2, 3])?,
        program.input(main, "y", &[2, 3])?,
    );
    let branches = [
        leaf(&mut program, 0, Operator::add(), x, 1.0)?,
        leaf(&mut program, 1, Operator::mul(), y, 2.0)?,
    ];
    program.call(main, Operator::if_else(), &[condition], &branches)?;

    let session = Session::new(program, &on("gpu,cpu"))?;
    let run = |condition| {
        run_one(
            &session,
            &[
                Tensor::scalar(condition),
                filled(&[2, 3], 1.0),
                filled(&[2, 3], 2.0),
            ],
        )
    };
    assert_eq!(run(false)?, filled(&[2, 3], 4.0));
    assert_eq!(session.statistics().copies, 0);
    assert_eq!(run(true)?, filled(&[2, 3], 2.0));
    assert_eq!(session.statistics().copies, 2);
    session.check_lowering()?;
    assert_snapshot!(session.plans()[0]);
    Ok(())
}

#[test]
fn nested_ifs_reach_four_targets() -> Result<()> {
    need_gpu!();
    let mut program = Program::new();
    let main = program.main();
    let [outer, inner] =
        ["outer", "inner"].map(|name| program.add_parameter(main, name, DType::Bool, &[]).unwrap());
    let x = program.input(main, "x", &[3])?;
    let halves = [0, 2].map(|first| {
        let leaves = [first, first + 1]
            .map(|id| leaf(&mut program, id, Operator::mul(), x, id as f32 + 2.0).unwrap());
        let half = program.add_module(&format!("half_{first}"));
        program
            .call(half, Operator::if_else(), &[inner], &leaves)
            .unwrap();
        half
    });
    program.call(main, Operator::if_else(), &[outer], &halves)?;

    let session = Session::new(program, &on("gpu,cpu,ref,ref"))?;
    for (outer, inner, expected) in [
        (true, true, 20.0),
        (true, false, 30.0),
        (false, true, 40.0),
        (false, false, 50.0),
    ] {
        let inputs = [
            Tensor::scalar(outer),
            Tensor::scalar(inner),
            filled(&[3], 10.0),
        ];
        assert_eq!(run_one(&session, &inputs)?, filled(&[3], expected));
    }
    assert_eq!(region_targets(&session), [0, 1, 2, 3]);
    session.check_lowering()?;
    assert_snapshot!(session.plans()[0]);
    Ok(())
}

#[test]
fn select_module_chooses_by_batch_size() -> Result<()> {
    need_gpu!();
    let mut program = Program::new();
    let main = program.main();
    let data = program.add_parameter(main, "data", DType::F32, &["batch".into(), 4.into()])?;
    let candidates = [1, 2, 3, 4].map(|batch| {
        let body = program.add_module("body");
        let input = program.input(body, "input", &[batch, 4]).unwrap();
        program
            .with_constant(body, Operator::add(), input, 10.0 * batch as f32)
            .unwrap();
        let candidate = program.add_module(&format!("batch_{batch}"));
        let input = program.input(candidate, "input", &[batch, 4]).unwrap();
        program
            .call(
                candidate,
                Operator::run_on_target(batch - 1),
                &[input],
                &[body],
            )
            .unwrap();
        candidate
    });
    let selected = program.call(main, Operator::select_module(), &[data], &candidates)?;
    assert_eq!(
        program.type_of(selected)?,
        (DType::F32, vec!["batch".into(), 4.into()])
    );
    program.add_instruction(main, Operator::neg(), &[selected])?;

    let session = Session::new(program, &on("cpu,gpu,ref,ref"))?;
    for batch in [2, 1, 3, 4] {
        let output = run_one(&session, &[filled(&[batch, 4], 1.0)])?;
        assert_eq!(output, filled(&[batch, 4], -1.0 - 10.0 * batch as f32));
    }
    // Only a batch of 2 goes to the GPU and back.
    assert_eq!(session.statistics().copies, 2);
    for batch in [0, 5] {
        let error = run_one(&session, &[filled(&[batch, 4], 1.0)]).unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("select_module: no module takes (f32[{batch}, 4])")
        );
    }
    session.check_lowering()?;
    assert_snapshot!(session.plans()[0]);
    Ok(())
}

#[test]
fn select_module_results_may_be_multiples_of_the_batch() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let data = program.add_parameter(main, "data", DType::F32, &["batch".into(), 3.into()])?;
    let candidates = [2, 5].map(|batch| {
        let candidate = program.add_module("flatten");
        let input = program.input(candidate, "input", &[batch, 3]).unwrap();
        program
            .add_instruction(candidate, Operator::reshape(&[Extent::Unknown]), &[input])
            .unwrap();
        candidate
    });
    let flat = program.call(main, Operator::select_module(), &[data], &candidates)?;
    program.add_instruction(main, Operator::abs(), &[flat])?;

    let session = Session::new(program, &on("cpu"))?;
    assert_eq!(run_one(&session, &[counting(&[5, 3])])?, counting(&[15]));
    assert_eq!(run_one(&session, &[counting(&[2, 3])])?, counting(&[6]));
    Ok(())
}

/// Adds `step` to `start` on target 0, at most `limit` times, and stops once the sum reaches 100
/// if `checker`, the target that looks, is given.
fn accumulate(checker: Option<usize>) -> Result<Program> {
    let mut program = Program::new();
    let main = program.main();
    let limit = program.add_parameter(main, "limit", DType::I64, &[])?;
    let (start, step) = (
        program.input(main, "start", &[4])?,
        program.input(main, "step", &[4])?,
    );
    let always = program.add_literal(main, Tensor::scalar(true))?;

    let body = program.add_module("body");
    program.add_parameter(body, "trip", DType::I64, &[])?;
    let sum = program.input(body, "sum", &[4])?;
    let add = program.add_module("add");
    program.add_instruction(add, Operator::add(), &[sum, step])?;
    let next = program.call(body, Operator::run_on_target(0), &[], &[add])?;
    let proceeds = match checker {
        None => always,
        Some(target_id) => {
            let check = program.add_module("check");
            let total = program.add_instruction(check, Operator::reduce_sum(&[0]), &[next])?;
            program.with_constant(check, Operator::less(), total, 100.0)?;
            program.call(body, Operator::run_on_target(target_id), &[], &[check])?
        }
    };
    program.add_return(body, &[proceeds, next])?;
    program.call(
        main,
        Operator::loop_while(),
        &[limit, always, start],
        &[body],
    )?;
    Ok(program)
}

#[test]
fn a_loop_keeps_its_values_on_the_gpu() -> Result<()> {
    need_gpu!();
    let session = Session::new(accumulate(None)?, &on("gpu"))?;
    let run = |limit: i64| {
        run_one(
            &session,
            &[Tensor::scalar(limit), filled(&[4], 1.0), filled(&[4], 2.0)],
        )
    };
    assert_eq!(run(0)?, filled(&[4], 1.0));
    assert_eq!(run(-3)?, filled(&[4], 1.0));
    assert_eq!(session.statistics().copies, 0);
    assert_eq!(run(10)?, filled(&[4], 21.0));
    assert_eq!(session.statistics().copies, 3);
    Ok(())
}

#[test]
fn the_cpu_decides_when_a_gpu_loop_ends() -> Result<()> {
    need_gpu!();
    let session = Session::new(accumulate(Some(1))?, &on("gpu,cpu"))?;
    let inputs = [
        Tensor::scalar(i64::MAX),
        filled(&[4], 0.0),
        filled(&[4], 10.0),
    ];
    assert_eq!(run_one(&session, &inputs)?, filled(&[4], 30.0));
    // Two inputs go up, and each of three sums comes down, the last of them only once.
    assert_eq!(session.statistics().copies, 5);
    session.check_lowering()?;
    assert_snapshot!(session.plans()[0]);
    Ok(())
}

#[test]
fn control_flow_inside_a_region_stays_on_its_target() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let condition = program.add_parameter(main, "condition", DType::Bool, &[])?;
    let x = program.input(main, "x", &[2])?;
    let branches = [Operator::neg(), Operator::abs()].map(|operator| {
        let branch = program.add_module("branch");
        let input = program.input(branch, "input", &[2]).unwrap();
        program.add_instruction(branch, operator, &[input]).unwrap();
        branch
    });
    let region = program.add_module("region");
    program.call(region, Operator::if_else(), &[condition, x], &branches)?;
    program.call(main, Operator::run_on_target(1), &[], &[region])?;

    let session = Session::new(program, &on("cpu,ref"))?;
    assert_eq!(region_targets(&session), [1, 1]);
    let output = run_one(&session, &[Tensor::scalar(true), filled(&[2], 3.0)])?;
    assert_eq!(output, filled(&[2], -3.0));
    Ok(())
}
