//! Results of ONNX's operators that neither its node tests nor onnxruntime can vouch for.

mod attention;
mod classifiers;
mod experts;
mod overflow;
mod recurrent_state;
mod scans;
mod settings;
mod sizes;

use tachylite::compare::{Tolerance, ordered};
use tachylite::{Element, Model, Options, Session, Target, Tensor, f16};
use tachylite_tests::onnx_file::{Message, open_model};
use tachylite_tests::{oracle, run, targets};

fn tensor<T: Element>(shape: &[usize], elements: &[T]) -> Tensor {
    Tensor::new(shape, elements.to_vec()).unwrap()
}

fn in_f16(shape: &[usize], elements: &[f32]) -> Tensor {
    tensor(
        shape,
        &Vec::from_iter(elements.iter().copied().map(f16::from_f32)),
    )
}

/// Asserts that the oracle and each target give this first output, floats to an `f16`'s last place.
#[track_caller]
fn assert_model_gives(model: &Model, inputs: &[Tensor], wanted: &Tensor) {
    let with_fallback = |target| Options::new().targets([target, Target::reference()]);
    let targets = targets().into_iter().map(with_fallback);
    for options in targets.chain([oracle()]) {
        let session = Session::new(model, &options).unwrap();
        let target = &session.targets()[0].name;
        let outputs = run(&session, inputs).unwrap_or_else(|error| panic!("{target}: {error}"));
        match wanted.dtype().is_float() {
            true => ordered(&outputs[0], wanted, Tolerance::new(1e-3, 1e-6))
                .unwrap_or_else(|mismatch| panic!("{target}: {mismatch}")),
            false => assert_eq!(&outputs[0], wanted, "{target}"),
        }
    }
}

/// The same for one node, whose inputs are `a`, `b`, ... and whose output is `y`.
#[track_caller]
fn assert_gives(node: Message, inputs: &[Tensor], wanted: &Tensor) {
    assert_model_gives(&open_model([node], 17, inputs), inputs, wanted);
}
