//! A target that has only its crate and its line in the registry, driven through the public API.

use tachylite_mock::MEMORY_BYTES;

use crate::{
    DType, ErrorKind, Model, Operator, Options, Program, Reason, Result, Session, Target, Tensor,
};

/// Three quarters of a mock device hold one weight of this length, and not two.
const LENGTH: usize = MEMORY_BYTES as usize / 2 / size_of::<f32>();

fn on(targets: &str) -> Result<Options> {
    Ok(Options::new().targets(Target::parse_list(targets)?))
}

fn filled(value: f32) -> Tensor {
    Tensor::vector(vec![value; LENGTH])
}

/// `(x + 2) * 3 - 4`, in which each constant is a weight of the full length.
fn chain() -> Result<Program> {
    let mut program = Program::new();
    let main = program.main();
    let mut value = program.add_parameter(main, "x", DType::F32, &[LENGTH.into()])?;
    let operators = [Operator::add(), Operator::mul(), Operator::sub()];
    for (operator, constant) in operators.into_iter().zip([2.0, 3.0, 4.0]) {
        let weight = program.add_literal(main, filled(constant))?;
        value = program.add_instruction(main, operator, &[value, weight])?;
    }
    Ok(program)
}

/// Unoptimised, so that the weights stay as they are written.
fn session(options: Options) -> Result<Session> {
    Session::new(chain()?, &options.optimize(false))
}

fn region_targets(session: &Session) -> Vec<String> {
    let plan = &session.plans()[0];
    Vec::from_iter(plan.regions().iter().map(|region| region.target.clone()))
}

#[test]
fn its_devices_are_listed_and_its_names_parse() -> Result<()> {
    let mut lists = crate::devices().into_iter();
    let devices = lists.find(|list| list.kind == "mock").unwrap().devices?;
    let listed = Vec::from_iter(devices.iter().map(|device| device.target.clone()));
    assert_eq!(listed, Target::parse_list("mock, mock:1")?);
    assert_eq!(listed[1].to_string(), "mock:1");
    assert!(listed[1].is_device() && !listed[1].is_gpu());
    assert_eq!(devices[1].memory_bytes, MEMORY_BYTES);

    for wrong in ["mock1", "mock:", "cpu:0"] {
        let error = wrong.parse::<Target>().unwrap_err().to_string();
        assert!(error.ends_with("ref, mock and mock:N"), "{error}");
    }
    assert_eq!(
        session(on("mock:2")?).unwrap_err().kind(),
        ErrorKind::Device
    );
    Ok(())
}

#[test]
fn default_budgets_spread_a_model_over_two_memories_and_the_host() -> Result<()> {
    let spread = session(on("mock:0,mock:1,cpu")?)?;
    assert_eq!(region_targets(&spread), ["mock:0", "mock:1", "cpu"]);
    assert_eq!(
        spread.run([("x", filled(1.0))])?[0].as_tensor()?,
        &filled(5.0)
    );
    // Into and out of each device.
    let statistics = spread.statistics();
    assert_eq!(
        (statistics.copies, statistics.bytes_copied),
        (4, 2 * MEMORY_BYTES)
    );

    assert_eq!(region_targets(&session(on("mock")?)?), ["mock:0"]);
    Ok(())
}

#[test]
fn nothing_is_copied_between_targets_that_share_a_device() -> Result<()> {
    for (targets, copies) in [("mock:0,mock:0", 2), ("mock:0,mock:1", 4)] {
        let unlimited = Target::parse_list(targets)?.into_iter();
        let unlimited = unlimited.map(|target| target.weight_budget(u64::MAX));
        let session = session(Options::new().targets(unlimited).pin_operator("sub", 1))?;
        assert_eq!(
            session.run([("x", filled(1.0))])?[0].as_tensor()?,
            &filled(5.0)
        );
        assert_eq!(region_targets(&session).len(), 2);
        assert_eq!(session.statistics().copies, copies, "{targets}");
    }
    Ok(())
}

#[test]
fn what_it_does_not_support_falls_back() -> Result<()> {
    let mut program = Program::new();
    let x = program.add_parameter(program.main(), "x", DType::F64, &[])?;
    program.add_instruction(program.main(), Operator::neg(), &[x])?;
    let plan = &Session::new(&program, &on("mock,cpu")?)?.plans()[0];
    let fallback = &plan.fallbacks()[0];
    assert_eq!(
        (&*fallback.wanted, fallback.reason),
        ("mock:0", Reason::Unsupported)
    );

    let error = Session::new(&program, &on("mock")?).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    Ok(())
}

#[test]
fn buffers_stay_on_it_from_one_session_to_the_next() -> Result<()> {
    let resident = Options::new().targets(["mock".parse::<Target>()?.offload_copy(false)]);
    let first = session(resident.clone())?;
    let input = first.upload(0, &filled(1.0))?;
    let middle = first.run([("x", input)])?[0].as_buffer()?.clone();
    assert_eq!(first.statistics().copies, 0);
    drop(first);

    let second = session(resident)?;
    let output = second.allocate(0, DType::F32, &[LENGTH])?;
    second.run_into(&[(&middle).into()], std::slice::from_ref(&output))?;
    assert_eq!(output.download()?, filled(17.0));
    assert_eq!(second.statistics().copies, 0);
    // Other tests may hold more.
    assert!(second.gpu_memory(0)?.held_bytes >= MEMORY_BYTES);

    let error = session(on("mock:1")?)?.run([("x", middle)]).unwrap_err();
    assert!(
        error.to_string().contains("wrong device: mock:0"),
        "{error}"
    );
    Ok(())
}

#[test]
fn a_state_grows_on_it_and_is_never_copied() -> Result<()> {
    let mut program = Program::new();
    let main = program.main();
    let past = program.add_parameter(main, "past", DType::F32, &["length".into()])?;
    let new = program.add_parameter(main, "new", DType::F32, &[2.into()])?;
    program.add_instruction(main, Operator::concat(0), &[past, new])?;
    let session = Session::new(program, &on("mock")?)?;

    let mut state = session.new_state([("output_0", "past")])?;
    let expected = Vec::from_iter((0..400).map(|index| index as f32));
    // This outgrows the first allocation.
    for rows in expected.chunks(2) {
        session.run_with_state(&mut state, [("new", Tensor::vector(rows))])?;
    }
    assert_eq!(
        session.statistics().bytes_copied,
        size_of_val(&expected[..]) as u64
    );
    state.truncate(399)?;
    assert_eq!(state.get("past")?, Some(Tensor::vector(&expected[..399])));
    Ok(())
}

#[test]
fn a_batch_is_split_among_its_devices() -> Result<()> {
    let mut program = Program::new();
    let x = program.add_parameter(program.main(), "x", DType::F32, &["batch".into()])?;
    program.add_instruction(program.main(), Operator::neg(), &[x])?;
    let session = Session::new(program, &on("mock:0,mock:1")?.split_batch("batch"))?;
    let outputs = session.run([("x", filled(1.0))])?;
    assert_eq!(outputs[0].as_tensor()?, &filled(-1.0));
    let plans = session.plans();
    let targets = plans.iter().map(|plan| &plan.regions()[0].target);
    assert!(targets.eq(["mock:0", "mock:1"]));
    Ok(())
}

#[test]
fn a_saved_model_keeps_its_name_and_settings() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.tachy");
    let targets = ["mock:1".parse::<Target>()?.weight_budget(0), Target::cpu()];
    session(Options::new().targets(targets.clone()))?.save(&path)?;
    assert_eq!(Model::load(&path)?.options().get_targets(), targets);
    assert_eq!(Session::load(&path)?.targets()[0].name, "mock:1");
    Ok(())
}
