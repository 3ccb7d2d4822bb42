//! Softmax, norms and attention, a row at a time. Their results are never empty here.

use tachylite_ir::{Attention, Norm, Result, element_count};

use crate::cancellation;
use crate::compute_type::{ComputeType, narrowed, widened, zeros};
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

pub(crate) fn normalize(row: &mut [f64], norm: Norm, epsilon: f64) {
    let length = row.len() as f64;
    if norm == Norm::Layer {
        let mean = row.iter().sum::<f64>() / length;
        row.iter_mut().for_each(|x| *x -= mean);
    }
    let deviation = (dot(row, row) / length + epsilon).sqrt();
    row.iter_mut().for_each(|x| *x /= deviation);
}

pub(crate) fn attention(inputs: &[&View], attention: &Attention, shape: &[usize]) -> Result<View> {
    let (query, key, value) = (inputs[0], inputs[1], inputs[2]);
    let (height, depth) = (query.size_from_end(2), query.size_from_end(1));
    let (length, width) = (value.size_from_end(2), value.size_from_end(1));
    let (queries, keys, values) = (widened(query)?, widened(key)?, widened::<f64>(value)?);
    let mask = inputs.get(3).map(|mask| widened::<f64>(mask)).transpose()?;
    let scale = attention.scale.to_f64();
    let (mut results, mut weights) = (zeros::<f64>(element_count(shape))?, zeros::<f64>(length)?);
    for (row, result) in results.chunks_mut(width).enumerate() {
        cancellation::check()?;
        let first = row / height * length;
        for (position, weight) in weights.iter_mut().enumerate() {
            let key = &keys[(first + position) * depth..][..depth];
            let bias = (mask.as_ref()).map_or(0.0, |mask| mask[row * length + position]);
            *weight = scale * dot::<f64>(&queries[row * depth..][..depth], key) + bias;
        }
        softmax(&mut weights);
        if attention.zero_nan_rows && weights.iter().any(|weight| weight.is_nan()) {
            weights.fill(0.0);
        }
        for (weight, value) in weights.iter().zip(values[first * width..].chunks(width)) {
            (result.iter_mut().zip(value)).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    narrowed(query.dtype, shape, &results)
}
