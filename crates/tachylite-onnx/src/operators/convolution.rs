//! Convolutions.

use tachylite_frontend::{MAX_WINDOW_SETTING, Value, padding_of, split_padding, transposed_size};
use tachylite_ir::{Allowed, Check, Padding, Result, Window};

use super::window::{auto_pad, settings, stated_windows, windows};
use crate::import::Node;

pub fn conv(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    convolve(node, x, weights)
}

/// The convolution that the node describes, with its bias, of operands in ONNX's layout.
pub fn convolve<'a>(node: Node<'a>, x: Value<'a>, weights: Value<'a>) -> Result<Value<'a>> {
    let windows = windows(node, x, &x.kernel_shape(weights)?)?;
    let y = x.conv(weights, windows, node.positive("group", Some(1))?);
    Ok(y.with_bias(node.optional(2)))
}

pub fn conv_transpose(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    let windows = stated_windows(node, &x.kernel_shape(weights)?)?;
    Ok(transposed(node, windows)?.with_bias(node.optional(2)))
}

pub fn conv_transpose_with_dynamic_pads(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    let mut windows = stated_windows(node, &x.kernel_shape(weights)?)?;
    if let Some(pads) = node.optional(2) {
        pads.require_shape("input Pads", &[(2 * windows.len()).into()]);
        let pads = pads.to_dims()?;
        let check = Check::new("pad", Allowed::Range(0.into()..=MAX_WINDOW_SETTING.into()));
        (pads.iter()).try_for_each(|pad| node.tracer.guard(&check, pad))?;
        let (before, after) = pads.split_at(pads.len() / 2);
        for (window, ends) in windows.iter_mut().zip(before.iter().zip(after)) {
            window.padding = padding_of(ends);
        }
    }
    Ok(transposed(node, windows)?.with_bias(node.optional(3)))
}

/// The transposed convolution of the first two inputs. Attributes may override the windows' padding.
fn transposed(node: Node, mut windows: Vec<Window>) -> Result<Value> {
    let [x, weights] = node.inputs();
    let groups = node.positive("group", Some(1))?;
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
    x.conv_transpose(weights, &windows, Some(&extra), groups)
}
