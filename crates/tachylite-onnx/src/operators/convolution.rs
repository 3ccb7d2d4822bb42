//! Convolutions.

use tachylite_frontend::{Value, padding_of, split_padding, transposed_size};
use tachylite_ir::{Padding, Result};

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
