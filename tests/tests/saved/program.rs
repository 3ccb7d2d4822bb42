//! Programs built in code.

use anyhow::Result;
use tachylite::{
    DType, Extent, Model, Operator as Op, Options, Program, Session, Target, Tensor, ValueId,
    Windows,
};
use tachylite_tests::{gpu, run};

use crate::{in_tests, open, saved};

pub fn options() -> Options {
    let targets = [Target::cpu(), Target::reference()];
    Options::new().targets(targets).pin_node("pinned", 1)
}

fn inputs() -> [Tensor; 1] {
    let elements = (1..=12).map(|number| number as f32 / 5.0);
    [Tensor::new([3, 4], Vec::from_iter(elements)).unwrap()]
}

/// A program with an output for each operator that the builder had in the format's first version.
pub fn every_operator() -> Result<Program> {
    let mut program = Program::new();
    let main = program.main();
    let x = program.add_parameter(main, "x", DType::F32, &["rows".into(), 4.into()])?;
    let half = program.add_literal(main, Tensor::scalar(0.5_f32))?;
    let two = program.add_literal(main, Tensor::scalar(2_i64))?;
    let flags = program.add_literal(main, Tensor::vector([true, false, false, true]))?;
    let matrix = program.add_literal(main, Tensor::new([4, 1], [1.0_f32, 2.0, 3.0, 4.0])?)?;
    let taps = program.add_literal(main, Tensor::new([1, 1, 2], [1.0_f32, -2.0])?)?;
    let boxes = Tensor::new([1, 2, 4], [0.0_f32, 0.0, 1.0, 1.0, 2.0, 2.0, 3.0, 3.0])?;
    let boxes = program.add_literal(main, boxes)?;
    // A call that fails is no part of the program.
    assert!(program.add_instruction(main, Op::add(), &[x, two]).is_err());
    let lines = Op::reshape(&[Extent::Unknown, 1.into(), 4.into()]);
    let lines = program.add_instruction(main, lines, &[x])?;
    let small = program.add_instruction(main, Op::less(), &[x, half])?;
    let scores = program.add_instruction(main, Op::reduce_max(&[0]), &[x])?;
    let scores = program.add_instruction(main, Op::slice(0, 1..3), &[scores])?;
    let scores_shape = [1.into(), 1.into(), 2.into()];
    let scores = program.add_instruction(main, Op::broadcast(&scores_shape), &[scores])?;

    let windows = Windows::new()
        .strides(&[2])
        .dilations(&[3])
        .padding(&[(1, 0)]);
    let unary = [
        Op::neg,
        Op::abs,
        Op::sign,
        Op::floor,
        Op::ceil,
        Op::round,
        Op::sqrt,
        Op::rsqrt,
        Op::exp,
        Op::log,
        Op::sin,
        Op::cos,
        Op::atan,
        Op::tanh,
        Op::erf,
        Op::sigmoid,
        Op::gelu,
        Op::cumulative_sum,
        Op::softmax,
    ];
    let with_arguments = [
        Op::cast(DType::F16).named("pinned"),
        Op::transpose(&[1, 0]),
        Op::pad(&[(0, 1), (2, 0)], f64::NEG_INFINITY),
        Op::reduce_sum(&[1]),
        Op::reduce_mean(&[0, 1]),
        Op::reduce_product(&[0]),
        Op::reduce_min(&[1]),
        Op::top_k(2),
        Op::layer_norm(0.1),
        Op::rms_norm(0.2),
        Op::max_pool(&[2], Windows::new()),
    ];
    let binary = [
        Op::add,
        Op::sub,
        Op::mul,
        Op::div,
        Op::rem,
        Op::pow,
        Op::min,
        Op::max,
        Op::equal,
        Op::less_equal,
    ];
    let groups: [(Vec<Op>, &[ValueId]); 11] = [
        (unary.map(|make| make()).into(), &[x]),
        (with_arguments.into(), &[x]),
        (binary.map(|make| make()).into(), &[x, half]),
        (vec![Op::and(), Op::or(), Op::xor()], &[small, flags]),
        (vec![Op::not()], &[small]),
        (vec![Op::select()], &[flags, x, half]),
        (vec![Op::concat(1)], &[x, x]),
        (vec![Op::gather(1)], &[x, two]),
        (vec![Op::matmul()], &[x, matrix]),
        (vec![Op::conv(windows, 1)], &[lines, taps]),
        (
            vec![Op::non_max_suppression()],
            &[boxes, scores, two, half, half],
        ),
    ];
    let mut outputs = add_control_flow(&mut program, x, two)?;
    for (operators, inputs) in groups {
        for operator in operators {
            outputs.push(program.add_instruction(main, operator, inputs)?);
        }
    }
    program.add_return(main, &outputs)?;
    Ok(program)
}

fn add_control_flow(program: &mut Program, x: ValueId, trips: ValueId) -> Result<Vec<ValueId>> {
    let main = program.main();
    let yes = program.add_literal(main, Tensor::scalar(true))?;
    let [first, second, chosen, body] =
        ["first", "second", "chosen", "body"].map(|name| program.add_module(name));
    program.add_instruction(first, Op::exp(), &[x])?;
    program.add_instruction(second, Op::sin(), &[x])?;
    let rows = program.add_parameter(chosen, "three", DType::F32, &[3.into(), 4.into()])?;
    program.add_instruction(chosen, Op::cos(), &[rows])?;
    program.add_parameter(body, "trip", DType::I64, &[])?;
    let carried = program.add_parameter(body, "sum", DType::F32, &["rows".into(), 4.into()])?;
    let sum = program.add_instruction(body, Op::add(), &[carried, x])?;
    program.add_return(body, &[yes, sum])?;
    let tuples = [
        program.add_control(main, Op::run_on_target(1), &[], &[second])?,
        program.add_control(main, Op::if_else(), &[yes], &[first, second])?,
        program.add_control(main, Op::select_module(), &[x], &[chosen])?,
        program.add_control(main, Op::loop_while(), &[trips, yes, x], &[body])?,
    ];
    let member = |tuple| Ok(program.add_instruction(main, Op::get_tuple_elem(0), &[tuple])?);
    tuples.into_iter().map(member).collect()
}

/// Asserts that a model is [`every_operator`], with its options.
fn assert_is_the_program(loaded: &Session) -> Result<()> {
    let original = Session::new(every_operator()?, &options())?;
    assert_eq!(loaded.model().inputs(), original.model().inputs());
    assert_eq!(loaded.model().outputs(), original.model().outputs());
    assert_eq!(run(loaded, &inputs())?, run(&original, &inputs())?);
    Ok(())
}

#[test]
fn every_operator_is_saved_with_a_plan_or_without() -> Result<()> {
    let session = Session::new(every_operator()?, &options())?;
    assert_is_the_program(&open(saved(&session)?)?)?;
    run(&session, &inputs())?;
    assert_is_the_program(&open(saved(&session)?)?)
}

#[test]
fn a_program_of_version_1_opens() -> Result<()> {
    assert_is_the_program(&Session::load(in_tests(
        "fixtures/version-1-program.tachy",
    ))?)
}

/// Release 0.1.0 saved these programs, which give `x - y` and `x * x`. The first broadcasts `x` to its
/// own shape, and the second `y` too.
#[test]
fn a_no_op_broadcast_of_version_1_finds_its_input_or_says_that_it_cannot() -> Result<()> {
    let session = Session::load(in_tests("fixtures/version-1-no-op-broadcast.tachy"))?;
    let pair = |values: [f32; 2]| Tensor::new([2], values);
    let outputs = run(&session, &[pair([5.0, 3.0])?, pair([1.0, 4.0])?])?;
    assert_eq!(outputs, [pair([4.0, -1.0])?, pair([25.0, 9.0])?]);

    let ambiguous = Session::load(in_tests("fixtures/version-1-ambiguous-broadcasts.tachy"));
    let message = ambiguous.err().map(|error| error.to_string());
    assert!(message.is_some_and(|message| message.contains("`broadcast` that changes nothing")));
    Ok(())
}

#[test]
fn regions_keep_their_targets_and_may_be_given_others() -> Result<()> {
    let Some(gpu) = gpu() else { return Ok(()) };
    let mut program = Program::new();
    let mut value = program.add_parameter(program.main(), "x", DType::F32, &[2.into()])?;
    for target_id in [1, 0] {
        let (main, region) = (program.main(), program.add_module("square"));
        program.add_instruction(region, Op::mul(), &[value, value])?;
        let tuple = program.add_control(main, Op::run_on_target(target_id), &[], &[region])?;
        value = program.add_instruction(main, Op::get_tuple_elem(0), &[tuple])?;
    }
    let targets = [
        gpu.weight_budget(1 << 20).cooperative_matrices(false),
        Target::cpu(),
    ];
    let file = saved(&Session::new(
        program,
        &Options::new().targets(targets.clone()),
    )?)?;
    let model = Model::from_bytes(file)?;
    assert_eq!(model.options().get_targets(), targets);

    let without_a_gpu = model.options().targets([Target::cpu(), Target::cpu()]);
    for (options, copies) in [(model.options(), 2), (without_a_gpu, 0)] {
        let session = Session::new(&model, &options)?;
        let outputs = run(&session, &[Tensor::vector([2.0_f32, 3.0])])?;
        assert_eq!(outputs, [Tensor::vector([16.0_f32, 81.0])]);
        assert_eq!(session.statistics().copies, copies);
    }
    Ok(())
}
