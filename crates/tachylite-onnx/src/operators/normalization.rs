//! Normalisations.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Norm, Op, Padding, Reduction, Result, Tensor, Window};

use crate::import::Node;

pub fn epsilon(node: Node) -> f64 {
    node.float("epsilon", 1e-5_f32.into())
}

pub fn layer_normalization(node: Node) -> Result<Vec<Value>> {
    let [x, scale] = node.inputs();
    let first = x.axis(node.int("axis", -1))?;
    let y = x.normalize_from(first, Norm::Layer, epsilon(node)) * scale;
    let y = node.optional(2).map_or(y, |bias| y + bias);
    let stash = node.dtype("stash_type", DType::F32)?;
    let (mean, variance) = x.cast(stash).moments(&Vec::from_iter(first..x.rank()));
    Ok(vec![y, mean, 1.0 / (variance + epsilon(node)).sqrt()])
}

pub fn batch_normalization(node: Node) -> Result<Vec<Value>> {
    let x = node.input(0);
    let dtype = x.dtype().accumulator();
    let [_, scale, bias, mut mean, mut variance] = node.inputs();
    let (mut running, mut of_batch) = (Vec::new(), Vec::new());
    // Before opset 14, a node trained if it had outputs for the statistics.
    let is_test = node.flag("is_test", false) || !node.wants(1);
    if node.flag("training_mode", node.opset < 14 && !is_test) {
        let others = match node.flag("spatial", true) {
            true => (0..x.rank()).filter(|&axis| axis != 1).collect(),
            false => vec![0],
        };
        let (batch_mean, batch_variance) = x.upcast().moments(&others);
        let momentum = node.float("momentum", 0.9_f32.into());
        for (kept, current) in [(&mut mean, batch_mean), (&mut variance, batch_variance)] {
            let current = current.reshape(&kept.shape()).cast(kept.dtype());
            running.push(*kept * momentum + current * (1.0 - momentum));
            of_batch.push(current);
            *kept = current;
        }
    }
    let factor = scale.cast(dtype) / (variance.cast(dtype) + epsilon(node)).sqrt();
    let shift = bias.cast(dtype) - mean.cast(dtype) * factor;
    let y = x.with_upcast(|x| x * factor.per_channel(x) + shift.per_channel(x));
    Ok([vec![y], running, of_batch].concat())
}

pub fn rms_normalization(node: Node) -> Result<Vec<Value>> {
    let [x, scale] = node.inputs();
    let first = x.axis(node.int("axis", -1))?;
    let y = x
        .normalize_from(first, Norm::Rms, epsilon(node))
        .cast(scale.dtype())
        * scale;
    // Only onnxruntime's own version of the operator has a second output.
    let squares = x.cast(node.dtype("stash_type", DType::F32)?).square();
    let power = squares.reduce_keepdims(Reduction::Mean, &Vec::from_iter(first..x.rank()));
    Ok(vec![y, 1.0 / (power + epsilon(node)).sqrt()])
}

pub fn instance_normalization(node: Node) -> Result<Value> {
    let [x, scale, bias] = node.inputs();
    x.axis(1)?;
    Ok(
        x.normalize_from(2, Norm::Layer, epsilon(node)) * scale.per_channel(x)
            + bias.per_channel(x),
    )
}

/// The scale and bias are for each channel, or as in opset 18 for each group.
pub fn group_normalization(node: Node) -> Result<Value> {
    let x = node.input(0);
    let y = x.group_norm(node.positive("num_groups", None)?, epsilon(node));
    let [scale, bias] = [1, 2].map(|position| {
        let vector = node.input(position);
        (vector.repeat_interleave(0, x.dim(1).div_floor(vector.dim(0)))).per_channel(x)
    });
    Ok(y * scale + bias)
}

pub fn mean_variance_normalization(node: Node) -> Result<Value> {
    let x = node.input(0);
    // The two flags are from before opset 9, when the operator was experimental.
    let axes = match node.ints("axes").unwrap_or(&[0, 2, 3]) {
        axes if axes.is_empty() || node.flag("across_channels", false) => (0..x.rank()).collect(),
        axes => x.axes(axes)?,
    };
    Ok(x.with_upcast(|x| {
        let (mean, variance) = x.moments(&axes);
        match node.flag("normalize_variance", true) {
            true => (x - mean) / (variance.sqrt() + node.float("epsilon", 1e-9)),
            false => x - mean,
        }
    }))
}

pub fn lp_normalization(node: Node) -> Result<Value> {
    let x = node.input(0);
    let axis = x.axis(node.int("axis", -1))?;
    Ok(x.lp_normalize(axis, node.positive("p", Some(2))?))
}

pub fn local_response(node: Node) -> Result<Value> {
    let (x, size) = (node.input(0), node.positive("size", None)?);
    let mut windows = vec![Window::UNIT; x.rank()];
    let (before, after) = (Dim::from((size - 1) / 2), Dim::from(size / 2));
    windows[x.axis(1)?] = Window {
        size,
        padding: Padding { before, after },
        ..Window::UNIT
    };
    Ok(x.with_upcast(|x| {
        let sums = x.square().apply(Op::WindowReduce {
            reduction: Reduction::Sum,
            windows,
        });
        let base = sums * (node.float("alpha", 1e-4) / size as f64) + node.float("bias", 1.0);
        x / base.pow(node.float("beta", 0.75))
    }))
}

/// An operator that never left the experimental stage, but is in models converted from Core ML.
pub fn image_scaler(node: Node) -> Value {
    let scaled = node.input(0) * node.float("scale", 1.0);
    let bias = node
        .floats("bias")
        .map(|bias| node.tracer.constant(Tensor::vector(bias)));
    bias.map_or(scaled, |bias| scaled + bias.per_channel(scaled))
}
