//! Convolutions.

use tachylite_ir::{Conv, ConvLayout, Dim, Op, Padding, Result, Window};

use super::activation::swish;
use super::normalization::{in_groups, per_channel};
use super::window::{auto_pad, settings, shared_out, spatial_rank, stated_windows, windows};
use crate::import::Node;
use crate::vocabulary::Value;

/// The spatial sizes of the weights, which are compiled in.
pub fn kernel_of(x: Value, weights: Value) -> Result<Vec<usize>> {
    require!(
        spatial_rank(x)? + 2 == weights.rank(),
        "the ranks of the input {x} and the weights {weights} differ"
    );
    let sizes = weights.dims(2..);
    Ok(sizes
        .iter()
        .map(|size| weights.tape.pin(size) as usize)
        .collect())
}

pub fn convolve<'a>(
    x: Value<'a>,
    weights: Value<'a>,
    windows: Vec<Window>,
    groups: usize,
) -> Value<'a> {
    x.tape.agree(&x.dim(1), &(weights.dim(1) * groups), || {
        format!("channels differ: the input {x}, and {groups} groups of the weights {weights}")
    });
    let outputs = weights.dim(0);
    x.tape
        .agree(&(outputs.div_floor(groups) * groups), &outputs, || {
            format!("{groups} groups do not divide the output channels of the weights {weights}")
        });
    let conv = Conv {
        windows,
        groups,
        layout: ConvLayout::ChannelsFirst,
        accumulator: x.accumulator(),
    };
    x.tape.add(Op::Conv(conv), &[x, weights])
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

/// An ordinary convolution with one set of output channels for each phase of the stride, which
/// are then interleaved. No product is spent on the zeros that upsampling would insert.
pub fn conv_transpose(node: Node) -> Result<Value> {
    let [x, weights] = node.inputs();
    let (groups, rank) = (node.positive("group", Some(1))?, spatial_rank(x)?);
    let stated = stated_windows(node, &kernel_of(x, weights)?)?;
    node.tape.agree(&x.dim(1), &weights.dim(0), || {
        format!("channels differ: the input {x}, and the weights {weights}")
    });

    // From [in, out / groups, taps..] to [groups, in / groups, out / groups, (taps, phases)..].
    let (mut phased, mut windows) = (in_groups(weights, 0, groups), Vec::new());
    for (axis, window) in (3..).step_by(2).zip(&stated) {
        let taps = node.tape.pin(&window.span().div_ceil(window.stride));
        let dilated = phased
            .unsqueeze(axis + 1)
            .resized(axis + 1, window.dilation)
            .merge(axis..axis + 2);
        phased = dilated
            .resized(axis, Dim::from(taps) * window.stride)
            .split_into(axis, taps)
            .reverse(axis);
        let padding = Padding {
            before: (taps - 1).into(),
            after: (taps - 1).into(),
        };
        windows.push(Window {
            size: taps as usize,
            padding,
            ..Window::UNIT
        });
    }
    let (taps, phases) = ((3..).step_by(2).take(rank), (4..).step_by(2).take(rank));
    let order = Vec::from_iter([0].into_iter().chain(phases).chain([2, 1]).chain(taps));
    let y = convolve(
        x,
        phased.transpose(&order).merge(0..rank + 2).folded(),
        windows,
        groups,
    );

    // From [batch, groups, phases.., out / groups, sizes..] to [batch, out, (sizes, phases)..].
    let strides = stated.iter().map(|window| Dim::from(window.stride));
    let y = y.split_axis(
        1,
        &Vec::from_iter(
            [groups.into()]
                .into_iter()
                .chain(strides)
                .chain([weights.dim(1)]),
        ),
    );
    let spatial = (0..rank).flat_map(|axis| [rank + 3 + axis, 2 + axis]);
    let mut y = y
        .transpose(&Vec::from_iter([0, 1, rank + 2].into_iter().chain(spatial)))
        .merge(1..3);
    for axis in 2..rank + 2 {
        y = y.merge(axis..axis + 2);
    }
    for (axis, (before, size)) in (2..).zip(transposed_extents(node, x, &stated)?) {
        y = y.pad_axis(axis, -&before, before + size - y.dim(axis), 0.0);
    }
    Ok(with_bias(y, node.optional(2)))
}

/// For each spatial axis, where the result starts among all that the kernel reaches, and its size.
fn transposed_extents(node: Node, x: Value, windows: &[Window]) -> Result<Vec<(Dim, Dim)>> {
    let extra = settings(node, "output_padding", windows.len(), 0)?;
    let stated = node.ints("output_shape").unwrap_or_default();
    let stated = stated
        .len()
        .checked_sub(windows.len())
        .map(|leading| &stated[leading..]);
    let auto_pad = auto_pad(node)?;
    let extent = |(axis, window): (usize, &Window)| {
        let reach = (x.dim(axis + 2) - 1) * window.stride + window.span() + extra[axis];
        let size = match (stated, auto_pad) {
            (Some(sizes), _) => sizes[axis].into(),
            (_, "NOTSET") => {
                let Padding { before, after } = &window.padding;
                return (before.clone(), reach - before - after);
            }
            (_, "VALID") => reach.clone(),
            _ => x.dim(axis + 2) * window.stride,
        };
        match node.tape.less(&reach, &size) {
            true => (Dim::ZERO, size),
            false => (
                shared_out(&(reach - &size), auto_pad == "SAME_UPPER").before,
                size,
            ),
        }
    };
    Ok(windows.iter().enumerate().map(extent).collect())
}

pub fn causal_conv(node: Node) -> Result<Vec<Value>> {
    let ([x, weights], tape) = (node.inputs(), node.tape);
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
        .unwrap_or_else(|| tape.zeros(x.dtype(), &[batch, channels.clone(), kept.clone()]));
    let samples = tape.concat(&[past, x], 2);
    let sums = convolve(
        samples.widened(),
        weights.widened(),
        vec![window],
        tape.pin(&channels).max(1) as usize,
    );
    let y = with_bias(sums, node.optional(2));
    let y = match node.choice("activation", &["none", "silu", "swish"])? {
        "none" => y,
        _ => swish(y, 1.0),
    };
    Ok(vec![y.cast(x.dtype()), samples.slice(2, length, kept)])
}
