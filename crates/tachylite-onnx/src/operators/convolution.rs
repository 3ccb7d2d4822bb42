//! Convolutions.

use tachylite_frontend::Value;
use tachylite_ir::{Conv, ConvLayout, Op, Result, Window};

use super::activation::swish;
use super::normalization::per_channel;
use super::window::{spatial_rank, windows};
use crate::import::Node;

/// The spatial sizes of the weights, which are compiled in.
pub fn kernel_of(x: Value, weights: Value) -> Result<Vec<usize>> {
    require!(
        spatial_rank(x)? + 2 == weights.rank(),
        "the ranks of the input {x} and the weights {weights} differ"
    );
    let sizes = weights.dims(2..);
    Ok(sizes
        .iter()
        .map(|size| weights.tracer.pin(size) as usize)
        .collect())
}

pub fn convolve<'a>(
    x: Value<'a>,
    weights: Value<'a>,
    windows: Vec<Window>,
    groups: usize,
) -> Value<'a> {
    x.tracer
        .require_equal(&x.dim(1), &(weights.dim(1) * groups), || {
            format!("channels differ: the input {x}, and {groups} groups of the weights {weights}")
        });
    let outputs = weights.dim(0);
    x.tracer
        .require_equal(&(outputs.div_floor(groups) * groups), &outputs, || {
            format!("{groups} groups do not divide the output channels of the weights {weights}")
        });
    let conv = Conv {
        windows,
        groups,
        layout: ConvLayout::ChannelsFirst,
        accumulator: x.accumulator(),
    };
    x.tracer.add(Op::Conv(conv), &[x, weights])
}

/// The convolution that the node's attributes describe.
pub fn convolve_as<'a>(node: Node<'a>, x: Value<'a>, weights: Value<'a>) -> Result<Value<'a>> {
    let windows = windows(node, x, &kernel_of(x, weights)?)?;
    Ok(convolve(
        x,
        weights,
        windows,
        node.positive("group", Some(1))?,
    ))
}

pub fn with_bias<'a>(y: Value<'a>, bias: Option<Value<'a>>) -> Value<'a> {
    bias.map_or(y, |bias| y + per_channel(bias, y))
}

pub fn conv(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    Ok(with_bias(convolve_as(node, x, weights)?, node.optional(2)))
}

pub fn causal_conv(node: Node) -> Result<Vec<Value>> {
    let ([x, weights], tracer) = (node.inputs(), node.tracer);
    let [batch, channels, length] = x.sizes()?;
    let size = kernel_of(x, weights)?[0];
    let dilation = node.positive("dilation", Some(1))?;
    let window = Window {
        size,
        dilation,
        ..Window::UNIT
    };
    let kept = window.span() - 1;
    let past = node
        .optional(3)
        .unwrap_or_else(|| tracer.zeros(x.dtype(), &[batch, channels.clone(), kept.clone()]));
    let samples = tracer.concat(&[past, x], 2);
    let sums = convolve(
        samples.upcast(),
        weights.upcast(),
        vec![window],
        tracer.pin(&channels).max(1) as usize,
    );
    let y = with_bias(sums, node.optional(2));
    let y = match node.choice("activation", &["none", "silu", "swish"])? {
        "none" => y,
        _ => swish(y, 1.0),
    };
    Ok(vec![y.cast(x.dtype()), samples.slice(2, length, kept)])
}
