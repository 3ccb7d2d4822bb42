//! The whole models that `cargo xtask test` exports, with onnxruntime's outputs for two shapes.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tachylite::compare::deviation;
use tachylite::{Model, Session, Tensor, onnx};

/// How far an output may be from the expected one.
#[derive(Clone, Copy)]
pub enum Accuracy {
    /// No element is off by more than 1e-4 of the largest expected value.
    Fine,
    /// The difference has at most 2e-2 of the expected norm. This is for f16, and for quantised
    /// models, where a sum that rounds the other way moves an element by a whole step.
    Coarse,
}

impl Accuracy {
    /// Fails if the difference is beyond the limit.
    pub fn check(self, actual: &Tensor, expected: &Tensor) -> Result<()> {
        let deviation = deviation(actual, expected)?;
        let (error, limit) = match self {
            Self::Fine => (deviation.largest, 1e-4),
            Self::Coarse => (deviation.norm, 2e-2),
        };
        ensure!(
            error <= limit,
            "off by {error:.2e}, where the limit is {limit:e}"
        );
        Ok(())
    }
}

/// A model's folder in `TACHYLITE_MODELS`.
pub struct Exported(PathBuf);

impl Exported {
    /// If the variable is not set, this says so past the harness's capture.
    pub fn find(name: &str) -> Option<Self> {
        Some(Self(crate::prepared("TACHYLITE_MODELS", name)?.join(name)))
    }

    /// Reads the model.
    pub fn model(&self) -> Result<Model> {
        Ok(Model::load(self.0.join("model.onnx"))?)
    }

    /// Runs a session of this model on both data sets.
    pub fn check(&self, session: &Session, accuracy: Accuracy) -> Result<()> {
        (0..2).try_for_each(|number| self.check_data_set(number, session, accuracy))
    }

    /// Data set 0 has the shape that benchmarks time; 1 differs from it in every dynamic axis.
    pub fn check_data_set(
        &self,
        number: usize,
        session: &Session,
        accuracy: Accuracy,
    ) -> Result<()> {
        let read = |kind: &str, index: usize| {
            let file = self
                .0
                .join(format!("test_data_set_{number}/{kind}_{index}.pb"));
            anyhow::Ok(onnx::read_tensor(file)?.1)
        };
        let model = session.model();
        let inputs = (0..model.inputs().len()).map(|index| read("input", index));
        let outputs = crate::run(session, &inputs.collect::<Result<Vec<_>>>()?)?;
        for (index, port) in model.outputs().iter().enumerate() {
            accuracy
                .check(&outputs[index], &read("output", index)?)
                .with_context(|| format!("data set {number}, output {port}"))?;
        }
        Ok(())
    }
}
