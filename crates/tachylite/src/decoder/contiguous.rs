//! Decoding over a [`State`], for a model that cannot be paged. Each token has new shapes, and so needs a
//! binding of its own.

use tachylite_ir::{Result, ensure};
use tachylite_target::Destination;

use super::interface::{Interface, Step};
use super::prediction::{Prediction, floats};
use crate::State;
use crate::execute::{Context, RuntimeTensor};

pub(super) fn run<P: Prediction>(
    interface: &Interface,
    state: &mut State,
    step: Step<'_>,
    context: &Context<'_>,
) -> Result<P> {
    let (session, pairs) = (&interface.session, &interface.pairing.pairs);
    let mut destinations = vec![Destination::Resident; session.model().outputs().len()];
    destinations[interface.logits] = Destination::Host;
    let inputs = interface.inputs(step)?;
    let results = session.execute_with_state(state, inputs, destinations, context)?;
    let paired_before = pairs.iter().filter(|pair| pair.output < interface.logits);
    let position = interface.logits - paired_before.count();
    state.advance(
        results,
        context.counters,
        |mut others: Vec<RuntimeTensor>| {
            let logits = others.swap_remove(position).into_tensor(context.counters)?;
            let width = (logits.shape().last()).map_or(1, |&width| width.min(logits.len()));
            P::from_logits(floats(&logits, logits.len() - width, width)?)
        },
    )
}

/// Cuts a sequence of `position` tokens down to `length`.
pub(super) fn truncate(state: &mut State, position: usize, length: usize) -> Result<()> {
    for (number, pair) in state.pairing.pairs.iter().enumerate() {
        let kept = Option::zip(state.shape(number), pair.axis).map(|(shape, axis)| shape[axis]);
        ensure!(
            kept == Some(position),
            InvalidInput,
            "{} does not keep a row for each token, so the sequence can go back only to 0",
            pair.port
        );
    }
    state.truncate(length)
}
