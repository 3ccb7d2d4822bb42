//! The builder's operators give values that are worked out without them, on every target, with fixed
//! sizes and with named ones, and after saving and loading.

mod attention;
mod elementwise;
mod indexing;
mod layers;
mod mistakes;
mod movement;

use tachylite::{DType, Extent, Model, Operator, Options, Program, Result, Session, Tensor};
use tachylite_tests::{only, oracle, run, targets};

/// An operator with its inputs, and the shape and elements that it should give.
struct Case {
    operator: Operator,
    inputs: Vec<Tensor>,
    shape: Vec<usize>,
    elements: Vec<f64>,
}

fn case<Number: Into<f64>>(
    operator: Operator,
    inputs: &[&Tensor],
    shape: &[usize],
    elements: impl IntoIterator<Item = Number>,
) -> Case {
    Case {
        operator,
        inputs: inputs.iter().copied().cloned().collect(),
        shape: shape.to_vec(),
        elements: elements.into_iter().map(Into::into).collect(),
    }
}

fn floats(shape: &[usize], elements: impl IntoIterator<Item = impl Into<f64>>) -> Tensor {
    let elements = elements.into_iter().map(|element| element.into() as f32);
    Tensor::new(shape, Vec::from_iter(elements)).unwrap()
}

fn ints(shape: &[usize], elements: &[i32]) -> Tensor {
    Tensor::new(shape, elements.to_vec()).unwrap()
}

/// 0, 1, 2, ... in row-major order.
fn counting(shape: &[usize]) -> Tensor {
    floats(shape, 0..shape.iter().product::<usize>() as i32)
}

/// Numbers from −1 to 1 that depend only on the seed.
fn random(shape: &[usize], seed: u64) -> Tensor {
    let mut numbers = fastrand::Rng::with_seed(seed);
    let count = shape.iter().product::<usize>();
    floats(shape, (0..count).map(|_| numbers.f64() * 2.0 - 1.0))
}

/// A program with an output for each operator. An axis whose size is among `named` is named for it.
fn build<'a>(
    operators: impl IntoIterator<Item = (&'a Operator, &'a [Tensor])>,
    named: &[usize],
) -> Result<Program> {
    let mut program = Program::new();
    let (main, mut outputs) = (program.main(), Vec::new());
    let extent = |size: &usize| match named.contains(size) {
        true => Extent::Named(format!("size_{size}")),
        false => Extent::Fixed(*size),
    };
    for (operator, inputs) in operators {
        let mut parameters = Vec::new();
        for (position, input) in inputs.iter().enumerate() {
            let name = format!("{}_{position}", outputs.len());
            let shape = Vec::from_iter(input.shape().iter().map(extent));
            parameters.push(program.add_parameter(main, &name, input.dtype(), &shape)?);
        }
        outputs.push(program.add_instruction(main, operator.clone(), &parameters)?);
    }
    program.add_return(main, &outputs)?;
    Ok(program)
}

fn everywhere() -> Vec<Options> {
    targets().iter().map(only).chain([oracle()]).collect()
}

/// The model that saving gives. Nothing has run, so the file holds calls and no plan.
fn reloaded(program: Program) -> Result<Model> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.tachy");
    Session::new(program, &oracle())?.save(&path)?;
    Model::load(path)
}

/// Runs the cases as one program with fixed sizes, and as a reloaded one in which some are `named`.
#[track_caller]
fn check(named: &[usize], cases: &[Case]) {
    let operators = || cases.iter().map(|case| (&case.operator, &case.inputs[..]));
    let fixed = Model::from(build(operators(), &[]).unwrap());
    let loaded = reloaded(build(operators(), named).unwrap()).unwrap();
    let inputs = Vec::from_iter(cases.iter().flat_map(|case| case.inputs.clone()));
    for (model, options) in [fixed, loaded].iter().flat_map(|model| {
        everywhere()
            .into_iter()
            .map(move |options| (model, options))
    }) {
        let session = Session::new(model, &options).unwrap();
        let outputs = run(&session, &inputs).unwrap();
        assert_eq!(outputs.len(), cases.len());
        for (case, output) in cases.iter().zip(outputs) {
            assert_close(case, &output, &session.targets()[0].name);
        }
    }
}

#[track_caller]
fn assert_close(case: &Case, output: &Tensor, target: &str) {
    let (actual, wanted) = (output.to_f64_vec(), &case.elements);
    let tolerance = if output.dtype() == DType::F16 {
        2e-3
    } else {
        1e-5
    };
    let is_close = |(actual, wanted): (&f64, &f64)| {
        (actual - wanted).abs() <= tolerance * (1.0 + wanted.abs())
    };
    assert!(
        output.shape() == case.shape
            && actual.len() == wanted.len()
            && actual.iter().zip(wanted).all(is_close),
        "{target}: {:?}\ngives {:?} {actual:?}\nand not {:?} {wanted:?}",
        case.operator,
        output.shape(),
        case.shape
    );
}
