//! Normalisations.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Dim, Norm, Op, Padding, Reduction, Result, Scalar, Tensor, Window};

use crate::import::Node;

pub fn epsilon(node: Node) -> f64 {
    node.float("epsilon", 1e-5_f32.into())
}

/// Normalises over the axes from `first` on, taken together.
pub fn normalize_from(x: Value, first: usize, norm: Norm, epsilon: f64) -> Value {
    let epsilon = Scalar::from(epsilon as f32);
    let rows = x.merge(first..x.rank());
    (rows.apply(Op::Normalize { norm, epsilon })).reshape(&x.shape())
}

/// The mean and the variance, with the axes kept.
pub fn moments<'a>(x: Value<'a>, axes: &[usize]) -> (Value<'a>, Value<'a>) {
    let mean = x.reduce_keepdims(Reduction::Mean, axes);
    (
        mean,
        (x - mean).square().reduce_keepdims(Reduction::Mean, axes),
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
    let (mut running, mut of_batch) = (Vec::new(), Vec::new());
    // Before opset 14, a node trained if it had outputs for the statistics.
    let is_test = node.flag("is_test", false) || !node.wants(1);
    if node.flag("training_mode", node.opset < 14 && !is_test) {
        let others = match node.flag("spatial", true) {
            true => (0..x.rank()).filter(|&axis| axis != 1).collect(),
            false => vec![0],
        };
        let (batch_mean, batch_variance) = moments(x.upcast(), &others);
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
    let y = x.with_upcast(|x| x * per_channel(factor, x) + per_channel(shift, x));
    Ok([vec![y], running, of_batch].concat())
}

/// A vector with one element for each channel, spread over `x`.
pub fn per_channel<'a>(vector: Value<'a>, x: Value<'a>) -> Value<'a> {
    let aligned = vector.cast(x.dtype()).along(x.last_axis().min(1), x.rank());
    aligned.broadcast_to(&x.shape())
}

pub fn rms_normalization(node: Node) -> Result<Vec<Value>> {
    let [x, scale] = node.inputs();
    let first = x.axis(node.int("axis", -1))?;
    let y = normalize_from(x, first, Norm::Rms, epsilon(node)).cast(scale.dtype()) * scale;
    // Only onnxruntime's own version of the operator has a second output.
    let squares = x.cast(node.dtype("stash_type", DType::F32)?).square();
    let power = squares.reduce_keepdims(Reduction::Mean, &Vec::from_iter(first..x.rank()));
    Ok(vec![y, 1.0 / (power + epsilon(node)).sqrt()])
}

pub fn instance_normalization(node: Node) -> Result<Value> {
    let [x, scale, bias] = node.inputs();
    x.axis(1)?;
    Ok(
        normalize_from(x, 2, Norm::Layer, epsilon(node)) * per_channel(scale, x)
            + per_channel(bias, x),
    )
}

/// An axis of channels as `[groups, channels of a group]`.
pub fn in_groups(x: Value, axis: usize, groups: usize) -> Value {
    let channels = x.dim(axis);
    (x.tracer).require_equal(&(channels.div_floor(groups) * groups), &channels, || {
        format!("{groups} groups do not divide axis {axis} of {x}")
    });
    x.split_into(axis, groups)
}

/// The scale and bias are for each channel, or as in opset 18 for each group.
pub fn group_normalization(node: Node) -> Result<Value> {
    let x = node.input(0);
    let groups = in_groups(x, 1, node.positive("num_groups", None)?);
    let y = normalize_from(groups, 2, Norm::Layer, epsilon(node)).reshape(&x.shape());
    let [scale, bias] = [1, 2].map(|position| {
        let vector = node.input(position);
        per_channel(
            vector.repeat_interleave(0, x.dim(1).div_floor(vector.dim(0))),
            x,
        )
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
        let (mean, variance) = moments(x, &axes);
        match node.flag("normalize_variance", true) {
            true => (x - mean) / (variance.sqrt() + node.float("epsilon", 1e-9)),
            false => x - mean,
        }
    }))
}

/// The `p`-norm, given a way to sum.
pub fn lp_norm<'a>(x: Value<'a>, p: usize, sum: impl FnOnce(Value<'a>) -> Value<'a>) -> Value<'a> {
    // `f32` holds the sixth power of any `f16` with room to sum them, but not the eighth.
    let terms = match x.dtype() {
        DType::F16 if p > 6 => x.cast(DType::F64),
        _ => x.upcast(),
    };
    let norm = match p {
        1 => sum(terms.abs()),
        2 => sum(terms.square()).sqrt(),
        _ => sum(terms.abs().pow(p as f64)).pow(1.0 / p as f64),
    };
    norm.cast(x.dtype())
}

pub fn lp_normalization(node: Node) -> Result<Value> {
    let x = node.input(0);
    let axes = [x.axis(node.int("axis", -1))?];
    let p = node.positive("p", Some(2))?;
    Ok(x.with_upcast(|x| {
        // Scaled first, so that the powers neither overflow nor vanish.
        let largest = x.abs().reduce_keepdims(Reduction::Max, &axes);
        let scaled = x / largest.only_if(largest.greater(0) & largest.less(f64::INFINITY), 1);
        let norm = lp_norm(scaled, p, |powers| {
            powers.reduce_keepdims(Reduction::Sum, &axes)
        });
        scaled / norm.replace_if(norm.equal(0), 1)
    }))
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
    bias.map_or(scaled, |bias| scaled + per_channel(bias, scaled))
}
