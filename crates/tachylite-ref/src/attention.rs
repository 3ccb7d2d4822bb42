//! Attention, a query at a time. Its results are never empty here.

use tachylite_ir::{Attention, PagedAttention, Result, Scalar, element_count};

use crate::cancellation;
use crate::composite::softmax;
use crate::compute_type::{narrowed, widened, zeros};
use crate::contraction::dot;
use crate::view::View;

fn score(query: &[f64], key: &[f64], scale: Scalar, softcap: Option<Scalar>) -> f64 {
    let score = scale.to_f64() * dot(query, key);
    (softcap.map(Scalar::to_f64)).map_or(score, |cap| cap * (score / cap).tanh())
}

/// The softmax of the scores. The sink takes its share of the weight away.
fn weights(mut scores: Vec<f64>, sink: Option<f64>) -> Vec<f64> {
    let count = scores.len();
    scores.extend(sink);
    softmax(&mut scores);
    scores.truncate(count);
    scores
}

fn accumulate<'a>(sums: &mut [f64], weights: &[f64], values: impl Iterator<Item = &'a [f64]>) {
    for (weight, value) in weights.iter().zip(values) {
        (sums.iter_mut().zip(value)).for_each(|(sum, value)| *sum += weight * value);
    }
}

fn optional(input: Option<&&View>) -> Result<Option<Vec<f64>>> {
    input.map(|input| widened(input)).transpose()
}

pub(crate) fn attention(inputs: &[&View], attention: &Attention, shape: &[usize]) -> Result<View> {
    let (query, key, value) = (inputs[0], inputs[1], inputs[2]);
    let (height, depth) = (query.size_from_end(2), query.size_from_end(1));
    let (length, width) = (value.size_from_end(2), value.size_from_end(1));
    let (queries, keys, values) = (widened(query)?, widened(key)?, widened::<f64>(value)?);
    let (mask, sinks) = (optional(inputs.get(3))?, optional(inputs.get(4))?);
    let mut results = zeros::<f64>(element_count(shape))?;
    for (row, result) in results.chunks_mut(width).enumerate() {
        cancellation::check()?;
        let (first, query) = (row / height * length, &queries[row * depth..][..depth]);
        let mut scores = zeros::<f64>(length)?;
        for (position, biased) in scores.iter_mut().enumerate() {
            let key = &keys[(first + position) * depth..][..depth];
            let bias = (mask.as_ref()).map_or(0.0, |mask| mask[row * length + position]);
            *biased = score(query, key, attention.scale, attention.softcap) + bias;
        }
        let mut weights = weights(scores, sinks.as_ref().map(|sinks| sinks[row]));
        if attention.zero_nan_rows && weights.iter().any(|weight| weight.is_nan()) {
            weights.fill(0.0);
        }
        accumulate(result, &weights, values[first * width..].chunks(width));
    }
    narrowed(query.dtype, shape, &results)
}

pub(crate) fn paged_attention(
    inputs: &[&View],
    attention: &PagedAttention,
    shape: &[usize],
) -> Result<View> {
    let inputs = attention.inputs(inputs)?;
    let (heads, height, width) = (shape[1], shape[2], shape[3]);
    let [slots, shared, depth] = [0, 1, 2].map(|axis| inputs.keys.shape[axis]);
    let (block_size, blocks) = (attention.block_size, inputs.block_table.shape[1]);
    let (queries, keys) = (widened(inputs.query)?, widened(inputs.keys)?);
    let values = widened::<f64>(inputs.values)?;
    let table = widened::<i128>(inputs.block_table)?;
    let lengths = widened::<i128>(inputs.lengths)?;
    let (bias, sinks) = (optional(inputs.bias)?, optional(inputs.sinks)?);
    let capacity = blocks * block_size;

    let mut results = zeros::<f64>(element_count(shape))?;
    for (row, result) in results.chunks_mut(width).enumerate() {
        cancellation::check()?;
        let (sequence, head) = (row / height / heads, row / height % heads);
        let length = lengths[sequence].clamp(0, capacity as i128);
        let own_position = length - height as i128 + (row % height) as i128;
        let is_seen = |&position: &usize| {
            let distance = own_position - position as i128;
            (!attention.causal || distance >= 0)
                && (attention.window).is_none_or(|window| distance < window as i128)
        };
        let seen = Vec::from_iter((0..length as usize).filter(is_seen));
        let cache_row = |position: usize| {
            let block = table[sequence * blocks + position / block_size];
            let block = block.clamp(0, (slots / block_size) as i128 - 1) as usize;
            (block * block_size + position % block_size) * shared + head / (heads / shared)
        };
        let query = &queries[row * depth..][..depth];
        let scores = Vec::from_iter(seen.iter().map(|&position| {
            let key = &keys[cache_row(position) * depth..][..depth];
            let bias = (bias.as_ref()).map_or(0.0, |bias| bias[row * capacity + position]);
            score(query, key, attention.scale, attention.softcap) + bias
        }));
        if scores.iter().any(|&score| score != f64::NEG_INFINITY) {
            let weights = weights(scores, sinks.as_ref().map(|sinks| sinks[row]));
            let value = |&position: &usize| &values[cache_row(position) * width..][..width];
            accumulate(result, &weights, seen.iter().map(value));
        }
    }
    narrowed(inputs.query.dtype, shape, &results)
}
