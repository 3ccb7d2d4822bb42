//! Whether an output is the one that was expected.

use anyhow::{Result, ensure};
use tachylite::compare::{self, Mismatch, Tolerance};
use tachylite::{Precision, Tensor, Value};

use crate::values::leaves;

/// How close floats have to be. Everything else has to be equal.
#[derive(Clone, Copy)]
pub enum Standard {
    /// Each element by itself, as ONNX's tests have it.
    Elements {
        precision: Precision,
        rtol: Option<f64>,
        atol: Option<f64>,
    },
    /// The output as a whole. After many layers an element near zero has no digits of its own.
    Whole {
        precision: Precision,
        limit: Option<f64>,
    },
}

pub struct Verdict {
    pub passed: bool,
    pub detail: String,
}

impl Verdict {
    fn new(passed: bool, detail: impl Into<String>) -> Self {
        Self {
            passed,
            detail: detail.into(),
        }
    }
}

/// The verdict on the first tensor that is wrong, or else on the last.
pub fn judge(actual: &Value, expected: &Value, standard: Standard) -> Result<Verdict> {
    let (actual, expected) = (leaves(actual)?, leaves(expected)?);
    let (found, wanted) = (actual.len(), expected.len());
    let mut verdict = Verdict::new(
        found == wanted,
        format!("{found} tensors, expected {wanted}"),
    );
    for ((place, actual), (_, expected)) in actual.iter().zip(&expected) {
        if !verdict.passed {
            break;
        }
        verdict = judge_tensor(actual, expected, standard)
            .unwrap_or_else(|mismatch| Verdict::new(false, mismatch.to_string()));
        verdict.detail = format!("{place:#} {}", verdict.detail)
            .trim_start()
            .to_owned();
    }
    Ok(verdict)
}

fn judge_tensor(
    actual: &Tensor,
    expected: &Tensor,
    standard: Standard,
) -> Result<Verdict, Mismatch> {
    match standard {
        Standard::Elements {
            precision,
            rtol,
            atol,
        } => {
            let usual = if coarseness(precision, expected).is_some() {
                (1e-2, 1e-3)
            } else {
                (1e-3, 1e-5)
            };
            let tolerance = Tolerance::new(rtol.unwrap_or(usual.0), atol.unwrap_or(usual.1));
            compare::ordered(actual, expected, tolerance)?;
            Ok(Verdict::new(true, "within tolerance"))
        }
        Standard::Whole { precision, limit } => {
            let deviation = compare::deviation(actual, expected)?;
            let (error, measure, usual) = match coarseness(precision, expected) {
                Some(usual) => (deviation.norm, "the norm", usual),
                None => (deviation.largest, "the largest value", 1e-4),
            };
            if error == 0.0 {
                return Ok(Verdict::new(true, "equal"));
            }
            let (limit, rms) = (limit.unwrap_or(usual), deviation.rms);
            let detail =
                format!("off by {error:.1e} of {measure} (limit {limit:e}), RMS {rms:.1e}");
            Ok(Verdict::new(error <= limit, detail))
        }
    }
}

/// The share of its norm by which a deep model's output is usually off, unless it has `f32`'s digits.
fn coarseness(precision: Precision, expected: &Tensor) -> Option<f64> {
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
