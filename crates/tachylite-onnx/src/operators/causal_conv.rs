//! `CausalConvWithState`: a depthwise convolution over the tokens, whose state is its last inputs.

use tachylite_frontend::Value;
use tachylite_ir::{Dim, Result, Window, ensure};

use super::microsoft::attention::refuse_flags;
use super::state_window::StateWindow;
use crate::import::Node;

/// For one token, a filter of up to this many taps is written out as a sum. That is one elementwise
/// kernel, which reads the state in place.
const MOST_UNROLLED_TAPS: usize = 8;

fn refuse_unsupported(node: Node) -> Result<()> {
    let (axes, layout) = (node.int("ndim", 1), node.int("state_channels_last", -1));
    ensure!(axes == 1, Unsupported, "an ndim of {axes} is not supported");
    ensure!(
        [-1, node.int("channels_last", 0)].contains(&layout),
        Unsupported,
        "a state_channels_last other than channels_last is not supported"
    );
    let extensions = [
        "input_channel_offset",
        "input_channels",
        "state_length",
        "state_update_capacity",
    ];
    refuse_flags(node, &extensions)
}

pub fn causal_conv<'a>(node: Node<'a>) -> Result<Vec<Value<'a>>> {
    refuse_unsupported(node)?;
    let ([given, weights], tracer) = (node.inputs(), node.tracer);
    // Between the node's layout and `[batch, channels, tokens]`.
    let is_channels_last = node.flag("channels_last", false);
    let taken = |x: Value<'a>| match is_channels_last && x.rank() > 2 {
        true => x.merge(2..x.rank()).transposed(),
        false => x,
    };
    let restored = |x: Value<'a>| match is_channels_last {
        true => x.transposed().split_axis(2, &given.dims(2..)),
        false => x,
    };
    let x = taken(given.require_float()?);
    let [batch, channels, length] = x.sizes()?;
    let size = x.kernel_shape(weights)?[0];
    require!(size > 0, "the weights {weights} have no taps");
    weights.require_shape("weight", &[channels.clone(), Dim::ONE, size.into()]);
    let dilation = node.positive("dilation", Some(1))?;
    let window = Window {
        size,
        dilation,
        ..Window::UNIT
    };
    let (kept, states) = (window.span() - 1, StateWindow::of(node)?);
    let shape = restored(tracer.zeros(x.dtype(), &[batch, channels.clone(), kept.clone()])).shape();
    let past = taken(states.past(node, 3, &shape));
    let samples = tracer.concat(&[past, x], 2);

    let sums = if length == 1 && size <= MOST_UNROLLED_TAPS {
        let term = |tap: usize| {
            samples.slice(2, Dim::from(tap) * dilation, 1).upcast() * weights.at(2, tap).upcast()
        };
        (1..size).fold(term(0), |sum, tap| sum + term(tap))
    } else {
        let groups = tracer.pin(&channels).max(1) as usize;
        (samples.upcast()).conv(weights.upcast(), vec![window], groups)
    };
    // Models go on with the channels last, and this is the tensor that a loop after it would capture.
    let y = sums.with_bias(node.optional(2)).transposed();
    let y = match node.choice("activation", &["none", "silu", "swish"])? {
        "none" => y,
        _ => y.swish(1.0),
    };

    let state_after = |tokens: Dim| match tokens == 1 && kept != 0 {
        true => restored(tracer.concat(&[past.slice(2, 1, &kept - 1), x.slice(2, 0, 1)], 2)),
        false => restored(samples.slice(2, tokens, &kept)),
    };
    let present = match (states.0, states.filled_by(node, &length)) {
        (0, _) => state_after(length),
        (size, 0) => tracer.zeros(x.dtype(), &[vec![size.into()], shape].concat()),
        (_, count) => {
            let each = (0..count).rev().map(|back| state_after(&length - back));
            states.padded(tracer.stack(&Vec::from_iter(each), 0))
        }
    };
    Ok(vec![restored(y.cast(x.dtype()).transposed()), present])
}
