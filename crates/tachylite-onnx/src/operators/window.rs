//! The attributes that convolutions and pools share.

use tachylite_frontend::{MAX_WINDOW_SETTING, Value, WindowOptions};
use tachylite_ir::{Padding, Result, Window};

use crate::import::Node;

/// An attribute with `count` entries, each at least `lowest`, which is also the default.
pub fn settings(node: Node, name: &str, count: usize, lowest: i64) -> Result<Vec<usize>> {
    let given = node.ints(name).filter(|values| !values.is_empty());
    let values = given.map_or_else(|| vec![lowest; count], <[i64]>::to_vec);
    require!(
        values.len() == count,
        "{name} should have {count} entries, but is {values:?}"
    );
    require!(
        values
            .iter()
            .all(|value| (lowest..=MAX_WINDOW_SETTING as i64).contains(value)),
        "{name} should be from {lowest} to {MAX_WINDOW_SETTING}, but is {values:?}"
    );
    Ok(values.into_iter().map(|value| value as usize).collect())
}

/// The windows as the attributes state them, before any automatic padding.
pub fn stated_windows(node: Node, kernel: &[usize]) -> Result<Vec<Window>> {
    let rank = kernel.len();
    require!(!kernel.contains(&0), "the kernel {kernel:?} is empty");
    if let Some(stated) = node.ints("kernel_shape").filter(|sizes| !sizes.is_empty()) {
        require!(
            stated
                .iter()
                .map(|&size| size as usize)
                .eq(kernel.iter().copied()),
            "kernel_shape is {stated:?}, but the weights' is {kernel:?}"
        );
    }
    let strides = settings(node, "strides", rank, 1)?;
    let dilations = settings(node, "dilations", rank, 1)?;
    let pads = settings(node, "pads", 2 * rank, 0)?;
    let options = WindowOptions {
        strides: Some(strides),
        dilations: Some(dilations),
        padding: Some(
            (0..rank)
                .map(|axis| (pads[axis], pads[rank + axis]))
                .collect(),
        ),
    };
    options.windows(kernel)
}

pub fn auto_pad(node: Node) -> Result<&'static str> {
    match node.optional_text("auto_pad") {
        Some("") => Ok("NOTSET"),
        _ => node.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]),
    }
}

/// The windows of a kernel that slides over the spatial axes of `x`.
pub fn windows(node: Node, x: Value, kernel: &[usize]) -> Result<Vec<Window>> {
    let mut windows = stated_windows(node, kernel)?;
    let auto_pad = auto_pad(node)?;
    for (window, size) in windows.iter_mut().zip(x.dims(2..)) {
        window.padding = match auto_pad {
            "NOTSET" => continue,
            "VALID" => Padding::NONE,
            _ => (node.tracer).same_padding(window, &size, auto_pad == "SAME_UPPER"),
        };
    }
    Ok(windows)
}
