//! Runs that carry a [`State`], and what a decoder needs of its session.

use std::sync::Arc;

use tachylite_ir::{Result, ensure};
use tachylite_target::Destination;

use super::{Location, ONLY_TENSORS, Session};
use crate::decoder::Paging;
use crate::engine::Engine;
use crate::execute::{Context, Counters, RuntimeTensor};
use crate::state::Pairing;
use crate::{Outputs, State, Value, arguments};

impl Session {
    /// Makes an empty state from (output, input) pairs of names. Each run's output becomes the next
    /// run's input. [`cache_pairs`](crate::Model::cache_pairs) lists the pairs of a KV cache.
    ///
    /// A dynamic axis that takes its size from no other input starts at 0, and may grow. A tensor
    /// with no such axis starts as zeros.
    pub fn new_state(
        &self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<State> {
        Ok(self.state_of(self.pairing(pairs)?.into()))
    }

    /// Runs the model on a state and on its other inputs, by name. The paired outputs become the
    /// state, and the others are returned.
    pub fn run_with_state(
        &self,
        state: &mut State,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Result<Outputs> {
        ensure!(
            Arc::ptr_eq(&state.owner, &self.inputs),
            InvalidInput,
            "the state belongs to another session"
        );
        let pairing = state.pairing.clone();
        let inputs = arguments::in_order(&pairing.inputs, inputs)?;
        let inputs = self.runtime_inputs_for(&pairing.inputs, &inputs)?;
        let destinations = vec![self.destination(Location::Default); self.model.outputs.len()];
        let context = Context::new(&self.counters);
        let results = self.execute_with_state(state, inputs, destinations, &context)?;
        state.advance(results, &self.counters, |others| {
            let values = self.values(others, std::iter::repeat(Location::Default))?;
            let ports = pairing.outputs.clone();
            Ok(Outputs { ports, values })
        })
    }

    pub(crate) fn state_of(&self, pairing: Arc<Pairing>) -> State {
        State::new(pairing, self.inputs.clone())
    }

    pub(crate) fn pairing(
        &self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<Pairing> {
        ensure!(
            self.model.flattening().is_none(),
            Unsupported,
            "a model can have a state only if {ONLY_TENSORS}"
        );
        ensure!(
            self.engines.len() == 1,
            Unsupported,
            "a session that splits its batches cannot have a state"
        );
        Pairing::new(
            &self.inputs,
            self.model.outputs(),
            pairs,
            self.kv_cache_dtype,
        )
    }

    /// Runs the model on a state and its other inputs. The paired outputs stay on their targets.
    pub(crate) fn execute_with_state(
        &self,
        state: &State,
        inputs: Vec<RuntimeTensor>,
        mut destinations: Vec<Destination>,
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        for pair in &state.pairing.pairs {
            destinations[pair.output] = Destination::Resident;
        }
        let arguments = state.insert_into(inputs)?;
        (self.engine()).run(arguments, Some(&state.pairing), &destinations, context)
    }

    /// The engine of a session that can have a state.
    pub(crate) fn engine(&self) -> &Engine {
        &self.stateful_engine
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(crate) fn paging(&self) -> &Arc<Paging> {
        &self.paging
    }
}
