//! Comparing outputs with expected ones, at tolerances that suit the precision.

use anyhow::{Result, ensure};
use tachylite::compare::{self, Mismatch, Tolerance};
use tachylite::{Precision, Tensor, Value};

use crate::values::leaves;

/// How close floats have to be. Everything else has to be equal.
#[derive(Clone, Copy)]
pub enum Criterion {
    /// Each element by itself, as ONNX's tests have it.
    Elements {
        precision: Precision,
        rtol: Option<f64>,
        atol: Option<f64>,
    },
    /// The output as a whole. After many layers, the relative error of an element near zero means nothing.
    Whole {
        precision: Precision,
        limit: Option<f64>,
    },
}

pub struct Outcome {
    pub passed: bool,
    pub detail: String,
}

impl Outcome {
    fn new(passed: bool, detail: impl Into<String>) -> Self {
        Self {
            passed,
            detail: detail.into(),
        }
    }
}

/// The outcome on the first tensor that is wrong, or else on the last.
pub fn compare_values(actual: &Value, expected: &Value, criterion: Criterion) -> Result<Outcome> {
    let (actual, expected) = (leaves(actual)?, leaves(expected)?);
    let (found, wanted) = (actual.len(), expected.len());
    let mut outcome = Outcome::new(
        found == wanted,
        format!("{found} tensors, expected {wanted}"),
    );
    for ((indices, actual), (_, expected)) in actual.iter().zip(&expected) {
        if !outcome.passed {
            break;
        }
        outcome = compare_tensors(actual, expected, criterion)
            .unwrap_or_else(|mismatch| Outcome::new(false, mismatch.to_string()));
        outcome.detail = format!("{indices:#} {}", outcome.detail)
            .trim_start()
            .to_owned();
    }
    Ok(outcome)
}

fn compare_tensors(
    actual: &Tensor,
    expected: &Tensor,
    criterion: Criterion,
) -> Result<Outcome, Mismatch> {
    match criterion {
        Criterion::Elements {
            precision,
            rtol,
            atol,
        } => {
            let usual = if low_precision_tolerance(precision, expected).is_some() {
                (1e-2, 1e-3)
            } else {
                (1e-3, 1e-5)
            };
            let tolerance = Tolerance::new(rtol.unwrap_or(usual.0), atol.unwrap_or(usual.1));
            compare::ordered(actual, expected, tolerance)?;
            Ok(Outcome::new(true, "within tolerance"))
        }
        Criterion::Whole { precision, limit } => {
            let deviation = compare::deviation(actual, expected)?;
            let (error, measure, usual) = match low_precision_tolerance(precision, expected) {
                Some(usual) => (deviation.norm, "the norm", usual),
                None => (deviation.largest, "the largest value", 1e-4),
            };
            if error == 0.0 {
                return Ok(Outcome::new(true, "equal"));
            }
            let (limit, rms) = (limit.unwrap_or(usual), deviation.rms);
            let detail =
                format!("off by {error:.1e} of {measure} (limit {limit:e}), RMS {rms:.1e}");
            Ok(Outcome::new(error <= limit, detail))
        }
    }
}

/// The error that a deep model's output may have relative to its norm, if its precision is below `f32`'s.
fn low_precision_tolerance(precision: Precision, expected: &Tensor) -> Option<f64> {
    match precision {
        Precision::Int4 => Some(4e-1),
        // This is a cosine of 0.98.
        Precision::Int8 => Some(2e-1),
        Precision::BF16 => Some(1e-1),
        Precision::F16 => Some(2e-2),
        _ => (expected.dtype().bits() <= 16).then_some(2e-2),
    }
}

/// Parses an argument.
pub fn tolerance(text: &str) -> Result<f64> {
    let tolerance: f64 = text.parse()?;
    ensure!(tolerance >= 0.0, "a tolerance is zero or more");
    Ok(tolerance)
}
