//! Softmax and norms, a row at a time. Their results are never empty here.

use tachylite_ir::{Norm, Result};

use crate::cancellation;
use crate::compute_type::{ComputeType, narrowed, widened};
use crate::contraction::dot;
use crate::view::View;

/// Changes each row along the last axis.
pub(crate) fn map_rows(input: &View, change: impl Fn(&mut [f64])) -> Result<View> {
    let mut values = widened(input)?;
    for (index, row) in values.chunks_mut(input.size_from_end(1)).enumerate() {
        cancellation::check_at(index)?;
        change(row);
    }
    narrowed(input.dtype, &input.shape, &values)
}

pub(crate) fn softmax(row: &mut [f64]) {
    let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::larger);
    row.iter_mut().for_each(|x| *x = (*x - largest).exp());
    let sum: f64 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= sum);
}

pub(crate) fn log_softmax(row: &mut [f64]) {
    let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::larger);
    row.iter_mut().for_each(|x| *x -= largest);
    // The 1 of a largest element is left out of the sum, where it would swamp the other terms.
    let ties = row.iter().filter(|&&x| x == 0.0).count() as f64 - 1.0;
    let lesser: f64 = row.iter().filter(|&&x| x != 0.0).map(|x| x.exp()).sum();
    let logarithm = (lesser + ties).ln_1p();
    row.iter_mut().for_each(|x| *x -= logarithm);
}

pub(crate) fn normalize(row: &mut [f64], norm: Norm, epsilon: f64) {
    let length = row.len() as f64;
    if norm == Norm::Layer {
        let mean = row.iter().sum::<f64>() / length;
        row.iter_mut().for_each(|x| *x -= mean);
    }
    let deviation = (dot(row, row) / length + epsilon).sqrt();
    row.iter_mut().for_each(|x| *x /= deviation);
}
