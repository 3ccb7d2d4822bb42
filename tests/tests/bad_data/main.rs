//! Data that a model cannot take is an error, on every target and wherever its check is fused.

mod features;
mod indices;
mod kernels;
mod lengths;
mod loops;
mod recovery;

use tachylite::{ErrorKind, Model, Options, Session, Target, Tensor};
use tachylite_tests::{only, oracle, run, targets};

/// The oracle, and each target alone.
fn everywhere() -> Vec<Options> {
    let targets = targets().into_iter().chain([Target::reference()]);
    targets
        .map(|target| only(&target))
        .chain([oracle()])
        .collect()
}

fn ids(shape: &[usize], elements: &[i64]) -> Tensor {
    Tensor::new(shape, elements.to_vec()).unwrap()
}

/// Asserts that a run fails with exactly this message.
#[track_caller]
fn assert_refuses(session: &Session, inputs: &[Tensor], message: &str) {
    let target = &session.targets()[0].name;
    let error = run(session, inputs).expect_err(target);
    assert_eq!(
        (error.kind(), &*error.to_string()),
        (ErrorKind::InvalidInput, message),
        "{target}"
    );
}

/// Asserts that everywhere each of the bad inputs fails with its message, and that the good ones
/// give the wanted output afterwards.
#[track_caller]
fn assert_checks(
    model: impl Into<Model>,
    bad: &[(&[Tensor], &str)],
    good: &[Tensor],
    wanted: &Tensor,
) {
    let model = model.into();
    for options in everywhere() {
        let session = Session::new(&model, &options).unwrap();
        for (inputs, message) in bad {
            assert_refuses(&session, inputs, message);
            assert_eq!(&run(&session, good).unwrap()[0], wanted);
        }
    }
}
