//! Runs that carry a [`State`].

use std::sync::Arc;

use tachylite_ir::{Result, ensure};
use tachylite_target::Destination;

use super::{ONLY_TENSORS, Session};
use crate::execute::{Context, RuntimeTensor};
use crate::state::Pairing;
use crate::{KernelProfile, Outputs, State, Value, arguments};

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
        Ok(self.state_of(self.pairing(pairs)?))
    }

    /// Runs the model on a state and on its other inputs, by name. The paired outputs become the
    /// state, and the others are returned.
    pub fn run_with_state(
        &self,
        state: &mut State,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Result<Outputs> {
        let inputs = arguments::in_order(&state.pairing.inputs, inputs)?;
        self.advance(state, &inputs)
    }

    pub(crate) fn state_of(&self, pairing: Pairing) -> State {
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

    /// As [`Session::run_with_state`], on inputs in order.
    pub(crate) fn advance(&self, state: &mut State, inputs: &[Value]) -> Result<Outputs> {
        let results = self.execute_with_state(state, inputs, &Context::new(&self.counters))?;
        let ports = state.pairing.outputs.clone();
        state.advance(results, &self.counters, |others| {
            self.outputs(others, &ports)
        })
    }

    /// Times a run that the state does not keep, though it may write into the state's spare capacity.
    pub(crate) fn profile_with_state(
        &self,
        state: &mut State,
        inputs: &[Value],
    ) -> Result<Vec<KernelProfile>> {
        let context = Context::profiling(&self.counters);
        self.execute_with_state(state, inputs, &context)?;
        Ok(context.into_profile())
    }

    fn execute_with_state(
        &self,
        state: &State,
        inputs: &[Value],
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        ensure!(
            Arc::ptr_eq(&state.owner, &self.inputs),
            InvalidInput,
            "the state belongs to another session"
        );
        let pairing = &state.pairing;
        let mut destinations = vec![self.destination(); self.model.outputs.len()];
        for pair in &pairing.pairs {
            destinations[pair.output] = Destination::Resident;
        }
        let arguments = state.insert_into(self.runtime_inputs_for(&pairing.inputs, inputs)?)?;
        self.engines[0].run(arguments, Some(pairing), &destinations, context)
    }
}
