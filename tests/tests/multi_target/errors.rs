//! Each mistake is an error that names its cause.

use insta::assert_snapshot;
use tachylite::{
    DType, Error, Extent, ModuleId, Operator, Options, Program, Result, Session, Tensor, ValueId,
};

use crate::by_hand::sum_of_three;
use crate::{Build, filled, on, run_one, shape};

fn message<T>(result: Result<T>) -> String {
    match result {
        Ok(_) => panic!("there is no error"),
        Err(error) => format!("{:?}: {error}", Error::kind(&error)),
    }
}

/// A program with the input `x: f32[8]`, and a module that negates such a tensor.
fn start() -> (Program, ModuleId, ValueId, ModuleId) {
    let mut program = Program::new();
    let main = program.main();
    let x = program.input(main, "x", &[8]).unwrap();
    let body = program.add_module("body");
    let input = program.input(body, "input", &[8]).unwrap();
    program
        .add_instruction(body, Operator::neg(), &[input])
        .unwrap();
    (program, main, x, body)
}

#[test]
fn regions_with_the_wrong_modules_or_inputs() -> Result<()> {
    let (mut program, main, x, body) = start();
    let short = program.input(main, "short", &[4])?;
    let whole = program.add_parameter(main, "whole", DType::I32, &shape(&[8]))?;
    let empty = program.add_module("empty");
    let mut region = |inputs: &[ValueId], modules: &[ModuleId]| {
        message(program.add_control(main, Operator::run_on_target(0), inputs, modules))
    };
    assert_snapshot!(region(&[x], &[]), @"InvalidModel: run_on_target: takes exactly one module, but gets 0");
    assert_snapshot!(region(&[x], &[body, body]), @"InvalidModel: run_on_target: takes exactly one module, but gets 2");
    assert_snapshot!(region(&[], &[body]), @r#"InvalidModel: run_on_target: the number of inputs is 0, but must be 1 for the module "body""#);
    assert_snapshot!(region(&[x, x], &[body]), @r#"InvalidModel: run_on_target: the number of inputs is 2, but must be 1 for the module "body""#);
    assert_snapshot!(region(&[short], &[body]), @r#"InvalidModel: run_on_target: the parameter "input" of the module "body" is f32[8], but gets f32[4]"#);
    assert_snapshot!(region(&[whole], &[body]), @r#"InvalidModel: run_on_target: the parameter "input" of the module "body" is f32[8], but gets i32[8]"#);
    assert_snapshot!(region(&[], &[empty]), @r#"InvalidModel: run_on_target: the module "empty" has no result"#);
    assert_snapshot!(region(&[x, short, whole], &[main]), @r#"InvalidModel: run_on_target: the module "main" cannot run inside itself"#);
    assert_snapshot!(message(program.add_control(main, Operator::neg(), &[x], &[body])), @"InvalidModel: neg: takes no module, but gets 1");

    // The program is none the worse for any of them.
    program.call(main, Operator::run_on_target(0), &[x], &[body])?;
    let inputs = [filled(&[8], 1.0), filled(&[4], 0.0), Tensor::vector([0; 8])];
    assert_eq!(
        run_one(&Session::new(program, &on("cpu"))?, &inputs)?,
        filled(&[8], -1.0)
    );
    Ok(())
}

#[test]
fn a_target_id_out_of_range() -> Result<()> {
    assert_snapshot!(message(Session::new(sum_of_three()?, &on("cpu"))), @"InvalidInput: run_on_target: the target id 1 is out of range: the ids are 0 to 0");
    assert_snapshot!(message(Session::new(sum_of_three()?, &Options::new().targets([]))), @"InvalidInput: the list of targets is empty");
    let session = Session::new(sum_of_three()?, &on("cpu,cpu"))?;
    assert_snapshot!(message(session.allocate(2, DType::F32, &[1])), @"InvalidInput: the target id 2 is out of range: the ids are 0 to 1");
    assert_snapshot!(message(session.allocate(0, DType::F32, &[1])), @"Unsupported: cpu has no device memory");
    Ok(())
}

#[test]
fn tuples_and_tensors_mixed_up() -> Result<()> {
    let (mut program, main, x, body) = start();
    let tuple = program.add_control(main, Operator::run_on_target(0), &[x], &[body])?;
    assert_snapshot!(message(program.add_instruction(main, Operator::get_tuple_elem(1), &[tuple])), @"InvalidModel: get_tuple_elem: the index 1 is out of range for (f32[8])");
    assert_snapshot!(message(program.add_instruction(main, Operator::get_tuple_elem(0), &[x])), @"InvalidModel: get_tuple_elem: the input is f32[8], not a tuple");
    assert_snapshot!(message(program.add_instruction(main, Operator::neg(), &[tuple])), @"InvalidModel: neg: %1 is the tuple (f32[8]), not a tensor");
    assert_snapshot!(message(program.add_return(main, &[tuple])), @"InvalidModel: %1 is the tuple (f32[8]), not a tensor");
    Ok(())
}

#[test]
fn control_flow_that_does_not_fit() -> Result<()> {
    let (mut program, main, x, body) = start();
    let condition = program.add_parameter(main, "condition", DType::Bool, &[])?;
    let limit = program.add_literal(main, Tensor::scalar(3_i64))?;
    let total = program.add_module("total");
    let input = program.input(total, "input", &[8])?;
    program.add_instruction(total, Operator::reduce_sum(&[0]), &[input])?;
    let shrink = program.add_module("shrink");
    program.add_parameter(shrink, "trip", DType::I64, &[])?;
    let carried = program.input(shrink, "carried", &[8])?;
    let half = program.add_instruction(shrink, Operator::slice(0, 0..4), &[carried])?;
    program.add_return(shrink, &[condition, half])?;

    let mut add = |operator, inputs: &[ValueId], modules: &[ModuleId]| {
        message(program.add_control(main, operator, inputs, modules))
    };
    assert_snapshot!(add(Operator::if_else(), &[condition, x], &[body, total]), @r#"InvalidModel: if_else: the branches disagree: "body" gives (f32[8]), but "total" gives (f32[])"#);
    assert_snapshot!(add(Operator::if_else(), &[condition, x], &[body]), @"InvalidModel: if_else: takes exactly two modules, but gets 1");
    assert_snapshot!(add(Operator::if_else(), &[x, x], &[body, body]), @"InvalidModel: if_else: the condition is f32[8], not one bool");
    assert_snapshot!(add(Operator::loop_while(), &[limit, condition, x], &[shrink]), @"InvalidModel: loop_while: the body carries (f32[4]), but starts from (f32[8])");
    assert_snapshot!(add(Operator::select_module(), &[x], &[]), @"InvalidModel: select_module: takes at least one module, but gets 0");
    assert_snapshot!(add(Operator::select_module(), &[x], &[body, total]), @"InvalidModel: select_module: the modules disagree: axis 0 of result 0 is not the same in all of them, and does not grow with an axis of an input");
    Ok(())
}

#[test]
fn values_used_where_they_do_not_exist() -> Result<()> {
    let (mut program, main, x, body) = start();
    let (_, _, foreign, _) = start();
    assert_snapshot!(message(program.add_instruction(main, Operator::neg(), &[foreign])), @"InvalidModel: neg: a module or value belongs to another program");
    let private = program.add_instruction(body, Operator::abs(), &[x])?;
    assert_snapshot!(message(program.add_instruction(main, Operator::neg(), &[private])), @r#"InvalidModel: neg: a value of the module "body" is used outside it"#);
    let sibling = program.add_module("sibling");
    program.add_instruction(sibling, Operator::neg(), &[private])?;
    assert_snapshot!(message(program.add_control(main, Operator::run_on_target(0), &[], &[sibling])), @r#"InvalidModel: run_on_target: a value of the module "body" is used outside it"#);
    program.call(main, Operator::run_on_target(0), &[x], &[body])?;
    assert_snapshot!(message(program.add_instruction(body, Operator::neg(), &[x])), @r#"InvalidModel: neg: the module "body" cannot change, since an instruction already runs it"#);
    assert_snapshot!(message(program.input(main, "x", &[1])), @r#"InvalidModel: the module "main" already has a parameter "x""#);
    assert_snapshot!(message(Session::new(Program::new(), &on("cpu"))), @r#"InvalidModel: the module "main" has no result"#);
    Ok(())
}

#[test]
fn parameters_that_are_missing_or_misshapen() -> Result<()> {
    let session = Session::new(sum_of_three()?, &on("cpu,ref"))?;
    let good = filled(&[8], 1.0);
    let run = |last: &[(&str, Tensor)]| {
        let first = [("x", good.clone()), ("y", good.clone())];
        message(session.run(first.iter().chain(last).cloned()))
    };
    assert_snapshot!(run(&[]), @r#"InvalidInput: the input "z", f32[8], is missing"#);
    assert_snapshot!(run(&[("w", good.clone())]), @r#"InvalidInput: there is no input "w"; the inputs are "x", "y", "z""#);
    assert_snapshot!(run(&[("y", good.clone())]), @r#"InvalidInput: the input "y" is given twice"#);
    assert_snapshot!(run(&[("z", filled(&[2, 4], 1.0))]), @r#"InvalidInput: the input "z" should be f32[8], but is f32[2, 4]"#);
    assert_snapshot!(run(&[("z", Tensor::vector([1_i64; 8]))]), @r#"InvalidInput: the input "z" should be f32[8], but is i64[8]"#);
    assert_snapshot!(message(session.run_ordered(&[good.into()])), @"InvalidInput: the model takes 3 inputs, not 1");
    assert_eq!(session.statistics().plans_compiled, 1);
    Ok(())
}

#[test]
fn sizes_that_turn_out_not_to_fit() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let [x, y] = ["x", "y"].map(|name| {
        program
            .add_parameter(main, name, DType::F32, &["length".into()])
            .unwrap()
    });
    let sum = program.add_instruction(main, Operator::add(), &[x, y])?;
    program.add_instruction(main, Operator::slice(0, 1..4), &[sum])?;

    let session = Session::new(&program, &on("cpu"))?;
    assert_snapshot!(message(session.check_lowering()), @"InvalidInput: nothing is compiled yet: run or prepare the session first");
    let run = |x: usize, y: usize| run_one(&session, &[filled(&[x], 1.0), filled(&[y], 1.0)]);
    assert_eq!(run(4, 4)?, filled(&[3], 2.0));
    assert_snapshot!(message(run(5, 6)), @r#"InvalidInput: the input "y" is f32[6], but its dim length is 5 elsewhere"#);
    assert_snapshot!(message(run(3, 3)), @"InvalidInput: cannot slice positions 1 to 3 from an axis of 3");
    assert_snapshot!(message(run(1, 1)), @"InvalidModel: slice: 3 positions from 1 by 1 leave axis 0 of f32[1]");

    assert_snapshot!(message(Session::new(&program, &on("cpu").dim("width", 4))), @r#"InvalidInput: no input has the dim "width"; the dims are "length""#);
    let pinned = Session::new(&program, &on("cpu").dim("length", 4))?;
    assert_snapshot!(message(run_one(&pinned, &[filled(&[5], 1.0), filled(&[5], 1.0)])), @r#"InvalidInput: the input "x" should be f32[4], but is f32[5]"#);

    let one = program.add_literal(main, Tensor::scalar(1.0_f32))?;
    program.add_instruction(main, Operator::broadcast(&[Extent::from("width")]), &[one])?;
    assert_snapshot!(message(Session::new(&program, &on("cpu"))), @"InvalidModel: the dim width is not an axis of any parameter of the main module");
    Ok(())
}

#[test]
fn options_that_name_nothing() -> Result<()> {
    let open = |options: Options| message(Session::new(sum_of_three().unwrap(), &options));
    assert_snapshot!(open(on("cpu,ref").pin_node("first", 0)), @r#"InvalidInput: cannot pin "first": no node has that name"#);
    assert_snapshot!(open(on("cpu,ref").pin_operator("Conv", 0)), @r#"InvalidInput: cannot pin "Conv": the model's operators are "add", "get_tuple_elem", "run_on_target""#);
    assert_snapshot!(open(on("cpu,ref").pin_operator("add", 2)), @r#"InvalidInput: cannot pin "add": the target id 2 is out of range: the ids are 0 to 1"#);
    assert_snapshot!(open(on("cpu,ref").split_batch("batch")), @r#"InvalidInput: there is no batch to split: no input has "batch", left open, as its first axis"#);
    assert_snapshot!(message(tachylite::Target::parse_list("gpu,,cpu")), @r#"InvalidInput: unknown target ""; give auto, or a list of cpu, gpu, gpu:N and ref"#);
    Ok(())
}
