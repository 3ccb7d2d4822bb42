//! What a caller wants of a step: the logits, or only the likeliest token.

use half::f16;
use half::slice::HalfFloatSliceExt;
use tachylite_ir::{DType, Result, Scalar, Tensor, ensure};

/// The leading outputs of a paged step, which have a row for each sequence.
pub(super) const LOGITS: usize = 0;
pub(super) const TOKEN: usize = 1;
pub(super) const HIGHEST_LOGIT: usize = 2;
pub(super) const PREDICTIONS: usize = 3;

pub(super) trait Prediction: Sized {
    /// The outputs of a paged step that it is made of.
    const OUTPUTS: &[usize];

    /// One prediction for each of so many sequences, from those outputs.
    fn from_outputs(outputs: &[Tensor], count: usize) -> Result<Vec<Self>>;

    fn from_logits(logits: Vec<f32>) -> Result<Self>;
}

impl Prediction for Vec<f32> {
    const OUTPUTS: &[usize] = &[LOGITS];

    fn from_outputs(outputs: &[Tensor], count: usize) -> Result<Vec<Self>> {
        let width = outputs[0].len() / count;
        (0..count)
            .map(|row| floats(&outputs[0], row * width, width))
            .collect()
    }

    fn from_logits(logits: Vec<f32>) -> Result<Self> {
        Ok(logits)
    }
}

impl Prediction for u32 {
    const OUTPUTS: &[usize] = &[TOKEN, HIGHEST_LOGIT];

    fn from_outputs(outputs: &[Tensor], _: usize) -> Result<Vec<Self>> {
        Scalar::elements_of(&outputs[1]).try_for_each(|logit| check_highest(logit.to_f64()))?;
        Ok((outputs[0]
            .as_slice::<i64>()?
            .iter()
            .map(|&token| token as u32))
        .collect())
    }

    fn from_logits(logits: Vec<f32>) -> Result<Self> {
        likeliest_token(&logits)
    }
}

/// The first token with the highest logit.
pub(crate) fn likeliest_token(logits: &[f32]) -> Result<u32> {
    let highest = highest_logit(logits)?;
    Ok(logits.iter().take_while(|&&logit| logit != highest).count() as u32)
}

/// Fails unless the logits have a softmax.
pub(crate) fn highest_logit(logits: &[f32]) -> Result<f32> {
    // Neither fold has an early exit, and so each is vectorised.
    let highest = match logits.iter().fold(false, |any, logit| any | logit.is_nan()) {
        true => f32::NAN,
        false => logits.iter().copied().fold(f32::NEG_INFINITY, f32::max),
    };
    check_highest(highest.into()).map(|()| highest)
}

/// Takes the maximum of some logits, which is NaN if any is.
fn check_highest(highest: f64) -> Result<()> {
    ensure!(
        highest < f64::INFINITY,
        InvalidInput,
        "the model gave a logit that is NaN or infinite; if it overflows in f16, try bf16 or f32"
    );
    ensure!(
        highest.is_finite(),
        InvalidInput,
        "every token is forbidden"
    );
    Ok(())
}

/// A run of a tensor's elements as `f32`.
pub(super) fn floats(tensor: &Tensor, start: usize, count: usize) -> Result<Vec<f32>> {
    Ok(match tensor.dtype() {
        DType::F32 => tensor.as_slice()?[start..][..count].to_vec(),
        DType::F16 => tensor.as_slice::<f16>()?[start..][..count].to_f32_vec(),
        _ => (Scalar::elements_of(tensor).skip(start).take(count))
            .map(|element| element.to_f64() as f32)
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_the_highest_logits_wins() {
        assert_eq!(likeliest_token(&[-1.0, 2.0, 0.0, 2.0]).unwrap(), 1);
        let infinity = f32::INFINITY;
        for logits in [&[1.0, f32::NAN][..], &[infinity, 1.0], &[-infinity; 2], &[]] {
            assert!(likeliest_token(logits).is_err(), "{logits:?}");
        }
    }
}
