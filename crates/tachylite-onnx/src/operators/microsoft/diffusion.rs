//! What onnxruntime's optimiser makes of a diffusion model's U-Net and autoencoder. Channels go last.

use tachylite_frontend::Value;
use tachylite_ir::{Result, ScalarOp, bail};

use super::fused::plus;
use crate::import::Node;
use crate::operators::convolution::convolve;
use crate::operators::normalization::epsilon;

/// Unlike those of `NhwcFusedConv`, the weights have their input channels last too.
pub fn conv(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs().map(|x| x.move_axis(x.last_axis(), 1));
    Ok(convolve(node, x, weights)?.move_axis(1, x.last_axis()))
}

fn channel_axis(node: Node, x: Value) -> Result<usize> {
    x.spatial_rank()?;
    x.axis(if node.flag("channels_last", true) {
        -1
    } else {
        1
    })
}

/// Normalises `x`, and applies the node's scale, shift and activation.
fn normalized<'a>(node: Node<'a>, x: Value<'a>) -> Result<Value<'a>> {
    let channels = channel_axis(node, x)?;
    let x = x.move_axis(channels, 1).upcast();
    let [scale, shift] = [(1, "gamma"), (2, "beta")].map(|(position, name)| {
        node.input(position).require_shape(name, &[x.dim(1)]);
        node.input(position).per_channel(x)
    });
    let y = x.group_norm(node.positive("groups", None)?, epsilon(node)) * scale + shift;
    let y = match node.required("activation", Node::optional_int)? {
        0 => y,
        1 => y.swish(1.0),
        other => bail!(InvalidModel, "activation is {other}, not 0 or 1"),
    };
    Ok(y.cast(node.dtype_of(0)).move_axis(1, channels))
}

pub fn group_norm(node: Node) -> Result<Value> {
    normalized(node, node.input(0))
}

pub fn skip_group_norm(node: Node) -> Result<Vec<Value>> {
    let (x, skip) = (node.input(0), node.input(3));
    let channels = channel_axis(node, x)?;
    let skip = match skip.rank() {
        2 => skip.along(0, x.rank()).move_axis(1, channels),
        _ => skip,
    };
    let bias = node.optional(4).map(|bias| bias.along(channels, x.rank()));
    let sum = x + plus(skip, bias).broadcast_to(&x.shape());
    Ok(vec![normalized(node, sum)?, sum])
}

pub fn bias_add(node: Node) -> Value {
    let [x, bias, skip] = node.inputs();
    x + bias + skip
}

pub fn bias_split_gelu(node: Node) -> Result<Value> {
    let [x, bias] = node.inputs();
    let [linear, gate] = (x.upcast() + bias.upcast()).chunks(x.axis(-1)?);
    Ok((linear * gate.apply(ScalarOp::Gelu)).cast(x.dtype()))
}
