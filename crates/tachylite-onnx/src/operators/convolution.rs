//! Convolutions.

use tachylite_frontend::{Value, padding_of, split_padding, transposed_size};
use tachylite_ir::{Padding, Result, Window};

use super::window::{auto_pad, settings, stated_windows, windows};
use crate::import::Node;

pub fn conv(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    let windows = windows(node, x, &x.kernel_shape(weights)?)?;
    let y = x.conv(weights, windows, node.positive("group", Some(1))?);
    Ok(y.with_bias(node.optional(2)))
}

pub fn conv_transpose(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    let groups = node.positive("group", Some(1))?;
    let mut windows = stated_windows(node, &x.kernel_shape(weights)?)?;
    let extra = settings(node, "output_padding", windows.len(), 0)?;
    let stated = node.ints("output_shape").unwrap_or_default();
    let stated = (stated.len().checked_sub(windows.len())).map(|leading| &stated[leading..]);
    let auto_pad = auto_pad(node)?;
    for (axis, window) in windows.iter_mut().enumerate() {
        let input = x.dim(axis + 2);
        let size = match (stated, auto_pad) {
            (Some(sizes), _) => Some(sizes[axis].into()),
            (_, "NOTSET") => continue,
            (_, "VALID") => None,
            _ => Some(&input * window.stride),
        };
        window.padding = Padding::NONE;
        if let Some(size) = size {
            let excess = transposed_size(window, &input) + extra[axis] - size;
            window.padding = match node.tracer.less(&excess, 0) {
                true => padding_of((0, excess)),
                false => split_padding(&excess, auto_pad == "SAME_UPPER"),
            };
        }
    }
    let y = x.conv_transpose(weights, &windows, Some(&extra), groups)?;
    Ok(y.with_bias(node.optional(2)))
}

pub fn causal_conv(node: Node) -> Result<Vec<Value>> {
    let ([x, weights], tracer) = (node.inputs(), node.tracer);
    let [batch, channels, length] = x.sizes()?;
    let size = x.kernel_shape(weights)?[0];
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
    let groups = tracer.pin(&channels).max(1) as usize;
    let sums = (samples.upcast()).conv(weights.upcast(), vec![window], groups);
    let y = sums.with_bias(node.optional(2));
    let y = match node.choice("activation", &["none", "silu", "swish"])? {
        "none" => y,
        _ => y.swish(1.0),
    };
    Ok(vec![y.cast(x.dtype()), samples.slice(2, length, kept)])
}
