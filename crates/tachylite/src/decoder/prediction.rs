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
        check_numbers(Scalar::elements_of(&outputs[1]).all(|logit| !logit.to_f64().is_nan()))?;
        Ok((outputs[0]
            .as_slice::<i64>()?
            .iter()
            .map(|&token| token as u32))
        .collect())
    }

    /// The first token with the highest logit.
    fn from_logits(logits: Vec<f32>) -> Result<Self> {
        // Unlike one search that remembers a position, each of these loops becomes vector code.
        check_numbers(
            logits
                .iter()
                .fold(!logits.is_empty(), |all, logit| all & !logit.is_nan()),
        )?;
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        Ok(logits.iter().take_while(|&&logit| logit != highest).count() as u32)
    }
}

fn check_numbers(are_numbers: bool) -> Result<()> {
    ensure!(
        are_numbers,
        InvalidInput,
        "the model gave a logit that is not a number; if it overflows in f16, try bf16 or f32"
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
        assert_eq!(u32::from_logits(vec![-1.0, 2.0, 0.0, 2.0]).unwrap(), 1);
        assert!(u32::from_logits(vec![1.0, f32::NAN]).is_err());
        assert!(u32::from_logits(Vec::new()).is_err());
    }
}
