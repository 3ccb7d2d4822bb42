//! A run: from the caller's values, through the engines, to the caller's outputs.

use tachylite_ir::Result;
use tachylite_target::{Cancellation, Destination};

use super::{Location, Session};
use crate::execute::{Context, RuntimeTensor};
use crate::{Outputs, Plan, Port, Value, arguments, batch};

impl Session {
    /// Runs the model on named inputs, given in any order.
    pub fn run(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Result<Outputs> {
        self.run_ordered(&arguments::in_order(&self.inputs, inputs)?)
    }

    /// Runs the model on inputs in the order of [`Model::inputs`](crate::Model::inputs).
    pub fn run_ordered(&self, inputs: &[Value]) -> Result<Outputs> {
        self.run_in(inputs, Context::new(&self.counters))
    }

    /// As [`Session::run_ordered`], but fails with [`ErrorKind::Cancelled`](crate::ErrorKind) soon
    /// after the run is cancelled, and leaves the session as it was. Compiling is not interrupted.
    ///
    /// ```
    /// # use tachylite::{Cancellation, ErrorKind, Session, Tensor, Value};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// # let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
    /// let cancellation = Cancellation::new();
    /// let token = cancellation.clone();
    /// std::thread::spawn(move || token.cancel());
    /// match session.run_cancellable(&inputs, &cancellation) {
    ///     Ok(outputs) => assert_eq!(outputs[0].as_slice::<f32>()?, [3.0]),
    ///     Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled),
    /// }
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn run_cancellable(
        &self,
        inputs: &[Value],
        cancellation: &Cancellation,
    ) -> Result<Outputs> {
        let mut context = Context::new(&self.counters);
        context.cancellation = Some(cancellation);
        self.run_in(inputs, context)
    }

    /// As [`Session::run_cancellable`], but leaves compiling to go on in the
    /// [background](crate::background), where its plan serves later runs.
    #[doc(hidden)]
    pub fn run_interruptible(
        &self,
        inputs: &[Value],
        cancellation: &Cancellation,
    ) -> Result<Outputs> {
        let mut context = Context::new(&self.counters);
        context.cancellation = Some(cancellation);
        context.compiles_in_background = true;
        self.run_in(inputs, context)
    }

    /// Warms the session up: compiles what a run on these inputs needs, and returns those plans. If a
    /// shape depends on computed data (a graph break) there are several, and all but the last are run.
    ///
    /// ```
    /// # use tachylite::{Session, Tensor, Value};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
    /// session.prepare(&inputs)?;
    /// let compiled = session.statistics().plans_compiled;
    /// session.run_ordered(&inputs)?;
    /// assert_eq!(session.statistics().plans_compiled, compiled);
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn prepare(&self, inputs: &[Value]) -> Result<Vec<Plan>> {
        let context = Context::new(&self.counters);
        let mut plans = Vec::new();
        for (engine, shard) in self.engines.iter().zip(self.shards(inputs)?) {
            plans.extend(engine.prepare(shard, &context)?.into_iter().map(Plan));
        }
        Ok(plans)
    }

    fn run_in(&self, inputs: &[Value], context: Context<'_>) -> Result<Outputs> {
        let ports = self.model.outputs.clone();
        let values = self.run_to(inputs, ports.iter().map(|_| Location::Default), &context)?;
        Ok(Outputs { ports, values })
    }

    /// Runs the model, and gives each output at its location.
    pub(super) fn run_to(
        &self,
        inputs: &[Value],
        locations: impl Iterator<Item = Location> + Clone,
        context: &Context<'_>,
    ) -> Result<Vec<Value>> {
        let destinations = Vec::from_iter(locations.clone().map(|place| self.destination(place)));
        self.values(self.execute(inputs, &destinations, context)?, locations)
    }

    pub(super) fn execute(
        &self,
        inputs: &[Value],
        destinations: &[Destination],
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        match &self.engines[..] {
            [engine] => engine.run(self.runtime_inputs(inputs)?, None, destinations, context),
            engines => batch::run(
                engines,
                self.shards(inputs)?,
                self.batched[0],
                self.model.outputs(),
                context,
            ),
        }
    }

    /// The inputs of each engine that has any work.
    fn shards(&self, inputs: &[Value]) -> Result<Vec<Vec<RuntimeTensor>>> {
        batch::split(
            self.runtime_inputs(inputs)?,
            &self.inputs,
            &self.batched,
            self.engines.len(),
            &self.counters,
        )
    }

    pub(super) fn runtime_inputs(&self, inputs: &[Value]) -> Result<Vec<RuntimeTensor>> {
        self.runtime_inputs_for(&self.inputs, inputs)
    }

    pub(crate) fn runtime_inputs_for(
        &self,
        ports: &[Port],
        inputs: &[Value],
    ) -> Result<Vec<RuntimeTensor>> {
        for (input, port) in inputs.iter().zip(ports) {
            if let Value::Buffer(buffer) = input {
                let in_input = |error: crate::Error| {
                    error.context(format_args!("the input {:?}", port.name()))
                };
                self.check_buffer(&buffer.inner).map_err(in_input)?;
            }
        }
        arguments::to_runtime(&self.model, ports, inputs)
    }

    /// The caller's values for the results of a run.
    pub(super) fn values(
        &self,
        results: Vec<RuntimeTensor>,
        locations: impl Iterator<Item = Location>,
    ) -> Result<Vec<Value>> {
        let to_host = |result: RuntimeTensor| result.into_tensor(&self.counters);
        if let Some(flattening) = self.model.flattening() {
            return flattening.unflatten(results.into_iter().map(to_host).collect::<Result<_>>()?);
        }
        let value = |(result, location)| match self.devices_at(location).next() {
            None => to_host(result).map(Value::Tensor),
            Some(first) => (self.output_buffer(result, location, first)).map(Value::Buffer),
        };
        results.into_iter().zip(locations).map(value).collect()
    }
}
