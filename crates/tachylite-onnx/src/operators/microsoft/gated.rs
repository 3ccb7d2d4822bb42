//! The gates around linear attention and around a shared expert.

use tachylite_frontend::Value;
use tachylite_ir::{DType, Norm, Result};

use crate::import::Node;

pub fn rms_norm(node: Node) -> Result<Value> {
    let [x, scale, gate] = node.inputs();
    let ([width], last) = (scale.sizes()?, x.axis(-1)?);
    require!(node.tracer.less(0, &width), "the scale {scale} is empty");
    node.tracer.require_multiple(&x.dim(last), &width, || {
        format!("the scale {scale} does not divide the last axis of {x}")
    });
    gate.require_shape("gate", &x.shape());
    let rows = [x.dim(last).div_floor(&width), width];
    let [rows, gate] = [x, gate].map(|x| x.upcast().split_axis(last, &rows));
    let gate = match node.choice("activation", &["silu", "swish", "sigmoid"])? {
        "sigmoid" => gate.sigmoid(),
        _ => gate.swish(1.0),
    };
    let y = rows.normalize(Norm::Rms, node.float("epsilon", 1e-5)) * scale.upcast() * gate;
    Ok(y.cast(x.dtype()).reshape(&x.shape()))
}

/// The log decay and the update rate of the gated delta rule.
pub fn decay_and_rate(node: Node) -> Result<Vec<Value>> {
    let [a, bias, scale] = node.inputs();
    let heads = [a.dim(a.axis(-1)?)];
    bias.require_shape("dt_bias", &heads);
    scale.require_shape("decay_scale", &heads);
    let decay = (a.cast(DType::F32) + bias).softplus() * scale;
    let rate = node.wants(1).then(|| {
        node.input(3).require_shape("input b", &a.shape());
        node.input(3).sigmoid()
    });
    Ok([decay.cast(a.dtype())].into_iter().chain(rate).collect())
}

pub fn add(node: Node) -> Result<Value> {
    let [x, y, gate] = node.inputs();
    let gate = (node.optional(3)).map_or(gate, |weights| gate.matmul(weights).sigmoid());
    y.require_shape("input Y", &x.shape());
    gate.require_shape("gate", &x.keepdims_shape(&[x.axis(-1)?]));
    Ok(x + y * gate)
}
