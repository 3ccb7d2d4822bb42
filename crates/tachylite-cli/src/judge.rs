//! Whether an output is the one that was expected.

use anyhow::{Result, ensure};
use tachylite::{DType, Precision, Tensor, Value};

use crate::text::{figure, type_of};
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
        verdict = judge_tensor(actual, expected, standard);
        verdict.detail = format!("{place:#} {}", verdict.detail)
            .trim_start()
            .to_owned();
    }
    Ok(verdict)
}

fn judge_tensor(actual: &Tensor, expected: &Tensor, standard: Standard) -> Verdict {
    if (actual.dtype(), actual.shape()) != (expected.dtype(), expected.shape()) {
        return Verdict::new(
            false,
            format!("{}, expected {}", type_of(actual), type_of(expected)),
        );
    }
    if !actual.dtype().is_float() {
        let equal = actual == expected;
        return Verdict::new(equal, if equal { "equal" } else { "not equal" });
    }
    let narrow = |precision| {
        precision != Precision::F32 || matches!(actual.dtype(), DType::F16 | DType::BF16)
    };
    let (actual, expected) = (actual.to_f64_vec(), expected.to_f64_vec());
    let differences = actual.iter().zip(&expected).map(|(actual, expected)| {
        let same = actual == expected || (actual.is_nan() && expected.is_nan());
        let difference = if same { 0.0 } else { (actual - expected).abs() };
        if difference.is_nan() {
            f64::INFINITY
        } else {
            difference
        }
    });
    let magnitudes = expected
        .iter()
        .map(|value| if value.is_finite() { value.abs() } else { 0.0 });
    match standard {
        Standard::Elements {
            precision,
            rtol,
            atol,
        } => {
            let usual = if narrow(precision) {
                (1e-2, 1e-3)
            } else {
                (1e-3, 1e-5)
            };
            let (rtol, atol) = (rtol.unwrap_or(usual.0), atol.unwrap_or(usual.1));
            match differences
                .zip(magnitudes)
                .position(|(off, size)| off > atol + rtol * size)
            {
                None => Verdict::new(true, "within tolerance"),
                Some(at) => Verdict::new(
                    false,
                    format!(
                        "element {at} is {}, expected {}",
                        figure(actual[at]),
                        figure(expected[at])
                    ),
                ),
            }
        }
        Standard::Whole { precision, limit } => {
            let (off, size, usual, measure) = if narrow(precision) {
                (
                    differences.fold(0.0, f64::hypot),
                    magnitudes.fold(0.0, f64::hypot),
                    2e-2,
                    "the norm",
                )
            } else {
                (
                    differences.fold(0.0, f64::max),
                    magnitudes.fold(0.0, f64::max),
                    1e-4,
                    "the largest value",
                )
            };
            let (error, limit) = (
                if off == 0.0 { 0.0 } else { off / size },
                limit.unwrap_or(usual),
            );
            Verdict::new(
                error <= limit,
                format!("off by {error:.1e} of {measure}; the limit is {limit:.0e}"),
            )
        }
    }
}

/// Parses an argument.
pub fn tolerance(text: &str) -> Result<f64> {
    let tolerance: f64 = text.parse()?;
    ensure!(tolerance >= 0.0, "a tolerance is zero or more");
    Ok(tolerance)
}
