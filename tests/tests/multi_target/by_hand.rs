//! Regions that the user places.

use insta::assert_snapshot;
use tachylite::{
    DType, ErrorKind, Operator, Options, Program, Reason, Result, Session, Target, Tensor,
};

use crate::{Build, counting, filled, need_gpu, on, region_targets, run_one, shape};

/// The CPU, target 1, adds x and y; the GPU, target 0, adds z.
pub fn sum_of_three() -> Result<Program> {
    let mut program = Program::new();
    let main = program.main();
    let [x, y, z] = ["x", "y", "z"].map(|name| program.input(main, name, &[8]).unwrap());
    let [on_cpu, on_gpu] = ["on_cpu", "on_gpu"].map(|name| program.add_module(name));
    for module in [on_cpu, on_gpu] {
        let terms = [
            program.input(module, "a", &[8])?,
            program.input(module, "b", &[8])?,
        ];
        let sum = program.add_instruction(module, Operator::add(), &terms)?;
        program.add_return(module, &[sum])?;
    }
    let partial = program.call(main, Operator::run_on_target(1), &[x, y], &[on_cpu])?;
    let total = program.call(
        main,
        Operator::run_on_target(None),
        &[partial, z],
        &[on_gpu],
    )?;
    program.add_return(main, &[total])?;
    Ok(program)
}

#[test]
fn the_cpu_adds_two_and_the_gpu_adds_a_third() -> Result<()> {
    need_gpu!();
    let targets = [
        Target::gpu().offload_copy(true),
        Target::cpu().offload_copy(false),
    ];
    let session = Session::new(sum_of_three()?, &Options::new().targets(targets))?;
    session.check_lowering()?;
    let inputs = [("z", 3.0), ("x", 1.0), ("y", 2.0)];
    let outputs = session.run(inputs.map(|(name, value)| (name, filled(&[8], value))))?;
    assert_eq!(outputs[0].as_slice::<f32>()?, [6.0; 8]);
    assert_eq!(session.statistics().copies, 3);
    assert_eq!(session.statistics().bytes_copied, 3 * 32);
    assert_snapshot!(session.plans()[0]);
    assert_snapshot!("drawing", session.plans()[0].to_dot());
    Ok(())
}

#[test]
fn a_module_uses_a_literal_of_main() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let literal = program.add_literal(main, Tensor::vector([4.0_f32, 16.0, 64.0]))?;
    let body = program.add_module("on_ref");
    program.add_instruction(body, Operator::rsqrt(), &[literal])?;
    program.call(main, Operator::run_on_target(0), &[], &[body])?;

    let expected = Tensor::vector([0.5_f32, 0.25, 0.125]);
    let folded = Session::new(&program, &on("ref"))?;
    assert_eq!(run_one(&folded, &[])?, expected);
    let as_written = Session::new(&program, &on("ref").optimize(false))?;
    assert_eq!(run_one(&as_written, &[])?, expected);
    as_written.check_lowering()?;
    assert_snapshot!(as_written.plans()[0]);
    Ok(())
}

#[test]
fn a_tuple_that_comes_last_gives_all_its_members() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let x = program.input(main, "x", &[2])?;
    let body = program.add_module("body");
    let negated = program.add_instruction(body, Operator::neg(), &[x])?;
    program.add_return(body, &[negated, x, negated])?;
    program.add_control(main, Operator::run_on_target(None), &[], &[body])?;

    let outputs = Session::new(program, &on("cpu"))?.run([("x", filled(&[2], 1.0))])?;
    let expected = [-1.0, 1.0, -1.0].map(|value| filled(&[2], value));
    assert_eq!(outputs.to_tensors()?, expected);
    assert!(outputs.names().eq(["output_0", "output_1", "output_2"]));
    Ok(())
}

#[test]
fn the_gpu_runs_inside_the_cpu_inside_the_gpu() -> Result<()> {
    need_gpu!();
    let mut program = Program::new();
    let main = program.main();
    let [outer, middle, inner] = ["outer", "middle", "inner"].map(|name| program.add_module(name));
    let x = program.input(main, "x", &[4])?;
    let doubled = program.with_constant(outer, Operator::mul(), x, 2.0)?;
    let raised = program.with_constant(middle, Operator::add(), doubled, 1.0)?;
    // This uses values from one and from three levels out.
    program.add_instruction(inner, Operator::mul(), &[raised, x])?;
    let product = program.call(middle, Operator::run_on_target(0), &[], &[inner])?;
    program.add_instruction(middle, Operator::neg(), &[product])?;
    let negated = program.call(outer, Operator::run_on_target(1), &[], &[middle])?;
    program.add_instruction(outer, Operator::add(), &[negated, doubled])?;
    program.call(main, Operator::run_on_target(0), &[], &[outer])?;

    let session = Session::new(program, &on("gpu,cpu"))?;
    let expected =
        Tensor::vector([0.0_f32, 1.0, 2.0, 3.0].map(|x| 0.0 - (2.0 * x + 1.0) * x + 2.0 * x));
    assert_eq!(run_one(&session, &[counting(&[4])])?, expected);
    assert_eq!(region_targets(&session), [0, 1, 0, 1, 0]);
    // x goes up once for two regions, and `doubled` stays up although the CPU reads it too.
    assert_eq!(session.statistics().copies, 6);
    session.check_lowering()?;
    assert_snapshot!(session.plans()[0]);
    Ok(())
}

#[test]
fn a_value_passes_through_eight_devices() -> Result<()> {
    need_gpu!();
    let mut program = Program::new();
    let main = program.main();
    let mut value = program.input(main, "x", &[4])?;
    let step = program.add_module("step");
    let input = program.input(step, "input", &[4])?;
    program.with_constant(step, Operator::add(), input, 1.0)?;
    for target_id in 0..8 {
        value = program.call(main, Operator::run_on_target(target_id), &[value], &[step])?;
    }

    let session = Session::new(program, &Options::new().targets(vec![Target::gpu(); 8]))?;
    assert_eq!(run_one(&session, &[filled(&[4], 0.5)])?, filled(&[4], 8.5));
    assert_eq!(region_targets(&session), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(session.statistics().copies, 16);
    Ok(())
}

#[test]
fn an_instruction_that_leaves_its_region_fails_the_check() -> Result<()> {
    need_gpu!();
    let mut program = Program::new();
    let main = program.main();
    let x = program.add_parameter(main, "x", DType::F64, &shape(&[1]))?;
    let body = program.add_module("body");
    program.add_instruction(body, Operator::sin().named("wave"), &[x])?;
    program.call(main, Operator::run_on_target(0), &[], &[body])?;

    let session = Session::new(&program, &on("gpu,cpu"))?;
    let output = run_one(&session, &[Tensor::vector([1.0_f64])])?;
    assert!((output.to_f64_vec()[0] - 1.0_f64.sin()).abs() < 1e-15);
    assert_eq!(
        session.plans()[0].fallbacks()[0].reason,
        Reason::Unsupported
    );
    let message = session.check_lowering().unwrap_err().to_string();
    assert!(
        message.starts_with("a region was not lowered for gpu:0: sin \"wave\" runs on cpu"),
        "{message}"
    );
    let alone = Session::new(&program, &on("gpu")).unwrap_err();
    assert_eq!(alone.kind(), ErrorKind::Unsupported);
    Ok(())
}

/// Six boxes in three groups that overlap, suppressed in a region of target 0. The results are the
/// chosen boxes, and those plus one, computed on target 1.
fn suppression() -> Result<Program> {
    let mut program = Program::new();
    let main = program.main();
    let boxes = program.input(main, "boxes", &[1, 6, 4])?;
    let threshold = program.input(main, "threshold", &[])?;
    let choose = program.add_module("choose");
    let scores = Tensor::new([1, 1, 6], [0.9_f32, 0.75, 0.6, 0.95, 0.5, 0.3])?;
    let [scores, limit, overlap] = [scores, Tensor::scalar(4_i64), Tensor::scalar(0.5_f32)]
        .map(|tensor| program.add_literal(choose, tensor).unwrap());
    let inputs = [boxes, scores, limit, overlap, threshold];
    program.add_instruction(choose, Operator::non_max_suppression(), &inputs)?;
    let chosen = program.call(main, Operator::run_on_target(0), &[], &[choose])?;
    let count_from_one = program.add_module("count_from_one");
    let one = program.add_literal(count_from_one, Tensor::scalar(1_i64))?;
    program.add_instruction(count_from_one, Operator::add(), &[chosen, one])?;
    let raised = program.call(main, Operator::run_on_target(1), &[], &[count_from_one])?;
    program.add_return(main, &[chosen, raised])?;
    Ok(program)
}

fn check_suppression(targets: &str) -> Result<Session> {
    let session = Session::new(suppression()?, &on(targets))?;
    let corners = [0.0_f32, 0.1, -0.1, 10.0, 10.1, 100.0].map(|left| [0.0, left, 1.0, left + 1.0]);
    let boxes = Tensor::new([1, 6, 4], corners.concat())?;
    let cases: [(f32, &[i64]); 4] = [(0.0, &[3, 0, 5]), (0.4, &[3, 0]), (0.92, &[3]), (0.99, &[])];
    for (threshold, kept) in cases {
        let outputs = session.run([
            ("boxes", boxes.clone()),
            ("threshold", Tensor::scalar(threshold)),
        ])?;
        let rows = |offset: i64| {
            let rows = kept
                .iter()
                .flat_map(|&number| [offset, offset, number + offset]);
            Tensor::new([kept.len(), 3], rows.collect::<Vec<_>>())
        };
        assert_eq!(
            outputs.to_tensors()?,
            [rows(0)?, rows(1)?],
            "above {threshold}"
        );
    }
    assert_eq!(session.statistics().plans_compiled, 1);
    session.check_lowering()?;
    Ok(session)
}

#[test]
fn suppression_gives_as_many_rows_as_it_keeps() -> Result<()> {
    check_suppression("cpu,ref")?;
    check_suppression("ref,cpu").map(drop)
}

#[test]
fn suppression_runs_inside_a_gpu_region() -> Result<()> {
    need_gpu!();
    check_suppression("cpu,gpu")?;
    assert_snapshot!(check_suppression("gpu,cpu")?.plans()[0]);
    Ok(())
}

#[test]
fn each_use_of_a_module_has_its_own_sizes() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let choose = program.add_module("choose");
    let limit = program.add_parameter(choose, "limit", DType::I64, &[])?;
    let corners = [0.0_f32, 2.0, 4.0].map(|left| [0.0, left, 1.0, left + 1.0]);
    let constants = [
        Tensor::new([1, 3, 4], corners.concat())?,
        filled(&[1, 1, 3], 1.0),
        Tensor::scalar(0.5_f32),
    ];
    let [boxes, scores, half] =
        constants.map(|tensor| program.add_literal(choose, tensor).unwrap());
    program.add_instruction(
        choose,
        Operator::non_max_suppression(),
        &[boxes, scores, limit, half, half],
    )?;
    let parts = ["first", "second"].map(|name| {
        let limit = program.add_parameter(main, name, DType::I64, &[]).unwrap();
        program
            .call(main, Operator::run_on_target(0), &[limit], &[choose])
            .unwrap()
    });
    let joined = program.add_instruction(main, Operator::concat(0), &parts)?;
    program.add_instruction(main, Operator::slice(1, 2..3), &[joined])?;

    let output = run_one(
        &Session::new(program, &on("cpu"))?,
        &[3_i64, 2].map(Tensor::scalar),
    )?;
    assert_eq!(output, Tensor::new([5, 1], [0_i64, 1, 2, 0, 1])?);
    Ok(())
}
