//! Normalisations and the softmax family.

use tachylite_ir::{DType, Norm, Op, Reduction, Result, Scalar};

use crate::import::Node;
use crate::vocabulary::Value;

fn epsilon(node: Node) -> f64 {
    node.float("epsilon", 1e-5_f32.into())
}

/// Normalises over the axes from `first` on, taken together.
pub fn normalize_from(x: Value, first: usize, norm: Norm, epsilon: f64) -> Value {
    let epsilon = Scalar::from(epsilon as f32);
    let rows = x.merge(first..x.rank());
    (rows.apply(Op::Normalize { norm, epsilon })).reshape(&x.shape())
}

/// The mean and the variance, with the axes kept.
fn moments<'a>(x: Value<'a>, axes: &[usize]) -> (Value<'a>, Value<'a>) {
    let mean = x.reduce_keeping(Reduction::Mean, axes);
    (
        mean,
        (x - mean).square().reduce_keeping(Reduction::Mean, axes),
    )
}

pub fn layer_normalization(node: Node) -> Result<Vec<Value>> {
    let [x, scale] = node.inputs();
    let first = x.axis(node.int("axis", -1))?;
    let y = normalize_from(x, first, Norm::Layer, epsilon(node)) * scale;
    let y = node.optional(2).map_or(y, |bias| y + bias);
    let stash = node.dtype("stash_type", DType::F32)?;
    let (mean, variance) = moments(x.cast(stash), &Vec::from_iter(first..x.rank()));
    Ok(vec![y, mean, 1.0 / (variance + epsilon(node)).sqrt()])
}

pub fn batch_normalization(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0);
    let dtype = x.dtype().accumulator();
    let [_, scale, bias, mut mean, mut variance] = node.inputs();
    let mut running = Vec::new();
    if node.flag("training_mode", false) {
        let others: Vec<_> = (0..x.rank()).filter(|&axis| axis != 1).collect();
        let (batch_mean, batch_variance) = moments(x.widened(), &others);
        let momentum = node.float("momentum", 0.9_f32.into());
        for (kept, current) in [(&mut mean, batch_mean), (&mut variance, batch_variance)] {
            let current = current.flatten().cast(kept.dtype());
            running.push(*kept * momentum + current * (1.0 - momentum));
            *kept = current;
        }
    }
    let factor = scale.cast(dtype) / (variance.cast(dtype) + epsilon(node)).sqrt();
    let shift = bias.cast(dtype) - mean.cast(dtype) * factor;
    let y = x * per_channel(factor, x) + per_channel(shift, x);
    Ok([vec![y], running].concat())
}

/// A vector with one element for each channel, spread over `x`.
pub fn per_channel<'a>(vector: Value<'a>, x: Value<'a>) -> Value<'a> {
    let aligned = vector.cast(x.dtype()).along(x.last_axis().min(1), x.rank());
    aligned.broadcast_to(&x.shape())
}

/// Applies a function of rows. Before opset 13 a row is all the axes from `axis` on.
fn along_rows<'a>(
    node: Node<'a>,
    of_rows: impl FnOnce(Value<'a>) -> Value<'a>,
) -> Result<Value<'a>> {
    let x = node.input(0);
    if node.opset >= 13 {
        return Ok(x.on_axis(x.axis(node.int("axis", -1))?, of_rows));
    }
    let first = x.axis(node.int("axis", x.last_axis().min(1) as i64))?;
    Ok(of_rows(x.merge(first..x.rank())).reshape(&x.shape()))
}

pub fn softmax(node: Node) -> Result<Value> {
    along_rows(node, |rows| rows.apply(Op::Softmax))
}
