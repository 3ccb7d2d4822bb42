//! Softmax, norms, weighted gathers and compaction. Their results are never empty here.

use tachylite_ir::{DType, Norm, Reduction, Result, element_count};

use crate::cancellation;
use crate::compute_type::{ComputeType, narrowed, widened, zeros};
use crate::contraction::dot;
use crate::movement::from_start;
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

pub(crate) fn gather_reduce(
    inputs: &[&View],
    reduction: Reduction,
    axis: usize,
    shape: &[usize],
) -> Result<View> {
    let (data, weights) = (widened::<f64>(inputs[0])?, widened::<f64>(inputs[2])?);
    let (indices, size) = (widened::<i128>(inputs[1])?, inputs[0].shape[axis]);
    let width = element_count(&inputs[0].shape[axis + 1..]);
    let points = element_count(&inputs[1].shape[1..]);
    let mut results = zeros::<f64>(element_count(shape))?;
    results.fill(reduction.identity(DType::F64).to_f64());
    for (row, results) in results.chunks_mut(width).enumerate() {
        cancellation::check_at(row)?;
        for tap in (row % points..indices.len()).step_by(points) {
            let position = from_start(indices[tap], size).clamp(0, size as i128 - 1) as usize;
            let elements = &data[(row / points * size + position) * width..];
            for (result, element) in results.iter_mut().zip(elements) {
                let term = if weights[tap] == 0.0 {
                    0.0
                } else {
                    weights[tap] * element
                };
                *result = match reduction {
                    Reduction::Sum => *result + term,
                    _ => result.larger(term),
                };
            }
        }
    }
    narrowed(inputs[2].dtype, shape, &results)
}

pub(crate) fn nonzero(flags: &View) -> Result<View> {
    let (bytes, mut positions) = (flags.dense()?.bytes, zeros::<i128>(flags.count())?);
    let found = (0..).zip(bytes.iter()).filter(|(_, flag)| **flag != 0);
    for (slot, (position, _)) in positions.iter_mut().zip(found) {
        *slot = position;
    }
    narrowed(DType::I64, &flags.shape, &positions)
}
