//! Folders in the layout of ONNX's backend tests.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tachylite::compare::{Tolerance, ordered};
use tachylite::{DType, Model, Options, Port, Session, Value, onnx};

/// The `input` or `output` values of a data set.
pub fn read(data_set: &Path, role: &str, ports: &[Port]) -> Result<Vec<Value>> {
    let read = |(index, port)| onnx::read_value(data_set.join(format!("{role}_{index}.pb")), port);
    Ok(ports
        .iter()
        .enumerate()
        .map(read)
        .collect::<Result<_, _>>()?)
}

/// Runs every data set of a folder in one session, and gives that session.
pub fn check(
    folder: &Path,
    options: &Options,
    tolerance: &dyn Fn(DType) -> Tolerance,
) -> Result<Session> {
    let model = Model::load(folder.join("model.onnx"))?;
    let session = Session::new(&model, options)?;
    let data_sets = (0..).map(|number| folder.join(format!("test_data_set_{number}")));
    let data_sets: Vec<_> = data_sets.take_while(|data_set| data_set.exists()).collect();
    ensure!(!data_sets.is_empty(), "there is no data set");
    for (number, data_set) in data_sets.iter().enumerate() {
        let outputs = session.run_ordered(&read(data_set, "input", model.inputs())?)?;
        let expected = read(data_set, "output", model.outputs())?;
        for ((name, actual), expected) in outputs.names().zip(&outputs).zip(&expected) {
            compare(actual, expected, tolerance)
                .with_context(|| format!("data set {number}, output {name:?}"))?;
        }
    }
    Ok(session)
}

fn compare(actual: &Value, expected: &Value, tolerance: &dyn Fn(DType) -> Tolerance) -> Result<()> {
    match (actual, expected) {
        (Value::Tensor(actual), Value::Tensor(expected)) => {
            Ok(ordered(actual, expected, tolerance(expected.dtype()))?)
        }
        (Value::Sequence(actual), Value::Sequence(expected)) if actual.len() == expected.len() => {
            (actual.iter().zip(expected))
                .try_for_each(|(actual, expected)| compare(actual, expected, tolerance))
        }
        (Value::Optional(Some(actual)), Value::Optional(Some(expected))) => {
            compare(actual, expected, tolerance)
        }
        (Value::Map(actual), Value::Map(expected)) if actual.keys() == expected.keys() => compare(
            &actual.values().into(),
            &expected.values().into(),
            tolerance,
        ),
        (Value::Optional(None), Value::Optional(None)) => Ok(()),
        _ => bail!("{actual:?} is not {expected:?}"),
    }
}
