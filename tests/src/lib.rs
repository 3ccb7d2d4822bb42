//! What the suites that cross crates have in common: the targets to test, and programs as text.

pub mod models;

#[cfg(doctest)]
mod manual;

pub mod backend;
pub mod onnx_file;

use tachylite::compare::{Tolerance, ordered};
use tachylite::{Options, Program, Result, Session, Target, Tensor, Value};

pub use tachylite_graphs::{Case, RandomGraph, seeds, small_numbers};

/// The best Vulkan device, if there is one. Its absence is reported, or fails the test.
pub fn gpu() -> Option<Target> {
    tachylite_vulkan::testing::has_device().then(Target::gpu)
}

/// The CPU, and the [`gpu`] if there is one.
pub fn targets() -> Vec<Target> {
    [Target::cpu()].into_iter().chain(gpu()).collect()
}

/// The options for one target with nothing behind it.
pub fn only(target: &Target) -> Options {
    Options::new().targets([target.clone()])
}

/// The options of the oracle: the reference evaluator, and no optional pass.
pub fn oracle() -> Options {
    only(&Target::reference()).optimize(false)
}

/// A session for a program in the IR's text form.
pub fn compile(text: &str, options: &Options) -> Result<Session> {
    Session::new(text.parse::<Program>()?, options)
}

/// The outputs for inputs in order, on the host.
pub fn run(session: &Session, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    session.run_ordered(&values(inputs))?.to_tensors()
}

/// Tensors as a session takes them.
pub fn values(tensors: &[Tensor]) -> Vec<Value> {
    tensors.iter().cloned().map(Value::from).collect()
}

/// The oracle's outputs.
#[track_caller]
pub fn expected(text: &str, inputs: &[Tensor]) -> Vec<Tensor> {
    let outputs = compile(text, &oracle()).and_then(|session| run(&session, inputs));
    outputs.unwrap_or_else(|error| panic!("ref: {error}\n{text}"))
}

/// Asserts that a session gives these outputs, and that its first target computed them all.
#[track_caller]
pub fn assert_gives(session: &Session, inputs: &[Tensor], wanted: &[Tensor], tolerance: Tolerance) {
    let target = &session.targets()[0].name;
    let actual = run(session, inputs).unwrap_or_else(|error| panic!("{target}: {error}"));
    let plans = session.prepare(&values(inputs)).expect("it has just run");
    assert_eq!(plans[0].fallbacks(), [], "{target} did not run it all");
    assert_eq!(actual.len(), wanted.len());
    for (position, (actual, wanted)) in actual.iter().zip(wanted).enumerate() {
        if let Err(mismatch) = ordered(actual, wanted, tolerance) {
            panic!("{target}: output {position}: {mismatch}\n{}", plans[0]);
        }
    }
}

/// Asserts that each of the [`targets`] agrees with the oracle on each set of inputs.
#[track_caller]
pub fn assert_agree(text: &str, cases: &[Vec<Tensor>], tolerance: Tolerance) {
    let wanted: Vec<_> = cases.iter().map(|inputs| expected(text, inputs)).collect();
    for target in targets() {
        let session = compile(text, &only(&target)).unwrap_or_else(|error| panic!("{error}"));
        for (inputs, wanted) in cases.iter().zip(&wanted) {
            assert_gives(&session, inputs, wanted, tolerance);
        }
    }
}
