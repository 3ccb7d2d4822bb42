//! A model, ready to run.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tachylite_ir::{Argument, DType, Result, Tensor, TensorType, ensure, error};
use tachylite_target::{Cancellation, Data, Destination, DeviceBuffer};

use crate::engine::{Calibrator, Compiler, Engine};
use crate::execute::{Context, Counters, Held};
use crate::site::{self, Role, Site};
use crate::state::Pairing;
use crate::{
    Buffer, Calibration, Fault, GpuMemory, KernelProfile, LayerError, Model, Options, Outputs,
    Plan, Port, Precision, State, Statistics, TargetInfo, Value, arguments, batch, gpu, saved,
};

const ONLY_TENSORS: &str = "every input and output is a tensor of an ordinary element type";

/// A model and the targets that it runs on. Any number of threads may run it at once.
///
/// A session compiles a [`Plan`] when it first meets inputs that no earlier plan serves. A plan
/// serves a whole family of shapes, so that is rare.
///
/// ```
/// use tachylite::{Session, Tensor};
///
/// let session = Session::load("examples/dense.onnx")?;
/// let run = |rows: usize| session.run([("x", Tensor::new([rows, 2], vec![1.0_f32; rows * 2])?)]);
/// std::thread::scope(|scope| {
///     for rows in 2..6 {
///         scope.spawn(move || assert!(run(rows).is_ok()));
///     }
/// });
/// assert_eq!(session.statistics().plans_compiled, 1);
/// # Ok::<(), tachylite::Error>(())
/// ```
pub struct Session {
    model: Model,
    options: Options,
    /// The model's inputs, with the pinned dims filled in.
    inputs: Arc<[Port]>,
    sites: Vec<Site>,
    /// One for each GPU if batches are split, and else one in all.
    engines: Vec<Engine>,
    /// The positions of the inputs that are split among the engines.
    batched: Vec<usize>,
    /// What an `f32` cache is kept as.
    cache_dtype: DType,
    counters: Counters,
}

impl Session {
    /// Loads a file as [`Model::load`] does: a saved model with the options that it was saved with,
    /// or an ONNX file with the default ones.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let model = Model::load(path)?;
        Self::new(&model, &model.options)
    }

    /// Opens the targets for a [`Model`] or a [`Program`](crate::Program). If every input's shape is
    /// known, this compiles too; otherwise that waits for the first inputs.
    pub fn new(model: impl Into<Model>, options: &Options) -> Result<Self> {
        let model = model.into();
        let inputs: Arc<[Port]> = arguments::with_dims(model.inputs(), &options.dims)?.into();
        let source = model.source(options.dims.keys().cloned().collect())?;
        let pipeline = options.pipeline()?;
        let targets = options.get_targets();
        let sites = site::open(&targets, pipeline, options.tuning_progress.as_ref())?;
        if let Some(id) = model.highest_target_id() {
            site::by_id(&sites, id).map_err(|error| error.context("run_on_target"))?;
        }
        options.pins.check(&model, &sites)?;
        options.numerics.check(&model)?;

        let is_plain = model.flattening().is_none();
        ensure!(
            is_plain || options.batch_dim.is_none(),
            InvalidInput,
            "a batch can be split only if {ONLY_TENSORS}"
        );
        ensure!(
            is_plain || sites.iter().all(|site| site.offload_copy),
            InvalidInput,
            "offload copy can be off only if {ONLY_TENSORS}"
        );
        // Flattened inputs are checked before they are flattened.
        let declared: Arc<[Port]> = if is_plain {
            inputs.iter().cloned().chain(model.seed_port()).collect()
        } else {
            Arc::default()
        };

        let (lists, batched) = match &options.batch_dim {
            Some(dim) => (batch::replicas(&sites)?, batch::batched(&inputs, dim)?),
            None => (vec![sites.clone()], Vec::new()),
        };
        let stages = saved::stages(&model, options);
        let engine = |sites| {
            let compiler = Compiler {
                sites,
                pipeline,
                numerics: options.numerics.clone(),
                pins: options.pins.clone(),
            };
            Engine::new(compiler, source.clone(), declared.clone()).with_optimized(&stages)
        };
        let session = Self {
            engines: lists.into_iter().map(engine).collect(),
            model,
            options: options.clone(),
            inputs,
            sites,
            batched,
            cache_dtype: match options.get_precision() {
                Precision::BF16 => DType::BF16,
                Precision::F16 => DType::F16,
                _ => DType::F32,
            },
            counters: Counters::default(),
        };
        if is_plain {
            session.engines[0].compile_ahead(&session.counters)?;
        }
        Ok(session)
    }

    /// Writes the model, its weights, the options and the plans compiled so far to one file, which
    /// [`Session::load`] opens on any machine and in any later release.
    ///
    /// An old file at `path` stays whole until the new one replaces it. A target's threads,
    /// instruction set and vector width are not saved.
    ///
    /// ```
    /// # use tachylite::{DType, Operator, Options, Program, Session, Tensor};
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("negate.tachy");
    /// let mut program = Program::new();
    /// let x = program.add_parameter(program.main(), "x", DType::F32, &[])?;
    /// program.add_instruction(program.main(), Operator::neg(), &[x])?;
    /// Session::new(program, &Options::new())?.save(&path)?;
    ///
    /// let outputs = Session::load(&path)?.run([("x", Tensor::scalar(2.0_f32))])?;
    /// assert_eq!(outputs[0].as_slice::<f32>()?, [-2.0]);
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let stages = self.engines[0].optimized();
        saved::save(&self.model, &self.options, &stages, path.as_ref())
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Runs the model on named inputs, given in any order.
    pub fn run(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
    ) -> Result<Outputs> {
        self.run_ordered(&arguments::in_order(&self.inputs, inputs)?)
    }

    /// Runs the model on inputs in the order of [`Model::inputs`].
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
    /// let switch = cancellation.clone();
    /// std::thread::spawn(move || switch.cancel());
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

    fn run_in(&self, inputs: &[Value], context: Context<'_>) -> Result<Outputs> {
        let results = self.execute(inputs, &self.destination(), &context)?;
        self.deliver(results, &self.model.outputs)
    }

    /// An empty state, in which each output named first in a pair is the next run's input named
    /// second. [`Model::cache_pairs`] lists those of a language model.
    ///
    /// An open axis that takes its size from no other input starts at 0, and may grow. A state with
    /// none starts as zeros.
    pub fn new_state(
        &self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Result<State> {
        Ok(self.state_of(self.pairing(pairs)?))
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
        Pairing::new(&self.inputs, self.model.outputs(), pairs, self.cache_dtype)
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

    /// As [`Session::run_with_state`], on inputs in order.
    pub(crate) fn advance(&self, state: &mut State, inputs: &[Value]) -> Result<Outputs> {
        let results = self.execute_with_state(state, inputs, &Context::new(&self.counters))?;
        let ports = state.pairing.outputs.clone();
        state.advance(results, &self.counters, |others| {
            self.deliver(others, &ports)
        })
    }

    /// Times a run that the state does not keep, though it may write into the state's spare room.
    pub(crate) fn profile_with_state(
        &self,
        state: &mut State,
        inputs: &[Value],
    ) -> Result<Vec<KernelProfile>> {
        let context = Context::profiling(&self.counters);
        self.execute_with_state(state, inputs, &context)?;
        Ok(context.into_profile())
    }

    /// Runs the model on inputs in order, and writes each output into a buffer of its type and
    /// shape. No buffer may be written twice, or be an input too.
    pub fn run_into(&self, inputs: &[Value], outputs: &[Buffer]) -> Result<()> {
        ensure!(
            self.model.flattening().is_none(),
            InvalidInput,
            "outputs go into buffers only if {ONLY_TENSORS}"
        );
        let ports = self.model.outputs();
        ensure!(
            outputs.len() == ports.len(),
            InvalidInput,
            "the model gives {} outputs, not {}",
            ports.len(),
            outputs.len()
        );
        let in_output = |position: usize| {
            let name = ports[position].name();
            move |error: crate::Error| error.context(format_args!("the output {name:?}"))
        };
        for (position, output) in outputs.iter().enumerate() {
            self.adopt(&output.inner).map_err(in_output(position))?;
            let read = inputs.iter().filter_map(|input| match input {
                Value::Buffer(buffer) => Some(buffer),
                _ => None,
            });
            if (read.chain(&outputs[..position])).any(|other| other.inner.aliases(&output.inner)) {
                let error = error!(InvalidInput, "its buffer is already in use in this run");
                return Err(in_output(position)(error));
            }
        }
        let into = |output: &Buffer| Destination::Into(output.inner.clone());
        let destinations: Vec<_> = outputs.iter().map(into).collect();
        let context = Context::new(&self.counters);
        let results = self.execute_each(inputs, &destinations, &context)?;
        for (position, (result, output)) in results.iter().zip(outputs).enumerate() {
            (result.store(&output.inner, &self.counters)).map_err(in_output(position))?;
        }
        Ok(())
    }

    /// Compiles all that a run on inputs like these would, and returns the plans that it would use.
    /// There are several if a shape depends on computed data; all but the last are then run.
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
        for (engine, share) in self.engines.iter().zip(self.shares(inputs)?) {
            plans.extend(engine.prepare(share, &context)?.into_iter().map(Plan));
        }
        Ok(plans)
    }

    /// Runs the model and times each kernel, in the order that they ran.
    ///
    /// ```
    /// # use tachylite::{Session, Tensor, Value};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
    /// for kernel in session.profile(&inputs)? {
    ///     println!("{} on {}: {:?}", kernel.name, kernel.target, kernel.duration);
    /// }
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn profile(&self, inputs: &[Value]) -> Result<Vec<KernelProfile>> {
        let context = Context::profiling(&self.counters);
        self.execute(inputs, &Destination::Host, &context)?;
        Ok(context.into_profile())
    }

    /// If an output differs from the reference evaluator's, finds the instruction where that starts:
    /// all that the rest of the model needs is right before it, and not after it. `agrees` takes an
    /// actual and an expected tensor.
    ///
    /// This compiles and runs parts of the model a dozen times or so, on the reference evaluator too.
    ///
    /// ```
    /// # use tachylite::{Session, Tensor, Value};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
    /// let fault = session.find_fault(&inputs, |actual, expected| actual == expected)?;
    /// assert!(fault.is_none());
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn find_fault(
        &self,
        inputs: &[Value],
        agrees: impl Fn(&Tensor, &Tensor) -> bool,
    ) -> Result<Option<Fault>> {
        self.engines[0].find_fault(self.on_host(inputs)?, &agrees)
    }

    /// Runs the model in its own types on typical inputs, and notes the values that reach each layer.
    /// A sample has the inputs in order. The result suits this model at any shape, on any target.
    ///
    /// ```
    /// # use tachylite::{Options, Precision, Session, Tensor, Value};
    /// # let session = Session::load("examples/dense.onnx")?;
    /// let inputs = [Value::from(Tensor::new([1, 2], [5.0_f32, 2.0])?)];
    /// let calibration = session.calibrate([&inputs])?;
    /// let options = Options::new().precision(Precision::Int8).calibration(calibration);
    /// let quantized = Session::new(session.model(), &options)?;
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn calibrate(
        &self,
        samples: impl IntoIterator<Item = impl AsRef<[Value]>>,
    ) -> Result<Calibration> {
        let mut calibrator = Calibrator::new(&self.engines[0]);
        let mut samples = samples.into_iter().enumerate().peekable();
        ensure!(
            samples.peek().is_some(),
            InvalidInput,
            "calibration needs at least one sample"
        );
        for (number, sample) in samples {
            (self.on_host(sample.as_ref()))
                .and_then(|inputs| calibrator.add(inputs))
                .map_err(|error| error.context(format_args!("sample {number}")))?;
        }
        Ok(calibrator.finish())
    }

    /// For each layer whose precision the session changes, how far that alone moves the outputs for
    /// these inputs. The worst comes first.
    ///
    /// This compiles and runs the model once for each layer.
    pub fn layer_errors(&self, inputs: &[Value]) -> Result<Vec<LayerError>> {
        self.engines[0].layer_errors(self.on_host(inputs)?)
    }

    /// The targets, by id.
    pub fn targets(&self) -> Vec<TargetInfo> {
        let listed = self.sites.iter().filter(|site| site.role == Role::Listed);
        let describe = |site: &Site| TargetInfo {
            name: site.backend.name(),
            description: site.backend.description(),
        };
        listed.map(describe).collect()
    }

    /// Copies a tensor to a new buffer on one of the session's GPUs.
    pub fn upload(&self, target_id: usize, tensor: &Tensor) -> Result<Buffer> {
        self.adopt(&self.gpu(target_id)?.backend.upload(tensor)?)
    }

    /// A buffer of zeros on one of the session's GPUs.
    pub fn allocate(&self, target_id: usize, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        self.adopt(&self.gpu(target_id)?.backend.allocate(dtype, shape)?)
    }

    /// How much memory is in use on one of the session's GPUs.
    pub fn gpu_memory(&self, target_id: usize) -> Result<GpuMemory> {
        let device = self.gpu(target_id)?.device.as_deref();
        Ok(gpu::memory(device.expect("a GPU's site has a device")))
    }

    /// What the session has done so far.
    pub fn statistics(&self) -> Statistics {
        self.counters.read()
    }

    /// The plans that the session holds, oldest first.
    pub fn plans(&self) -> Vec<Plan> {
        self.engines
            .iter()
            .flat_map(Engine::plans)
            .map(Plan)
            .collect()
    }

    /// [Checks](Plan::check_lowering) every plan. Fails if none has been compiled yet.
    pub fn check_lowering(&self) -> Result<()> {
        let plans = self.plans();
        ensure!(
            !plans.is_empty(),
            InvalidInput,
            "nothing is compiled yet: run or prepare the session first"
        );
        plans.iter().try_for_each(Plan::check_lowering)
    }

    fn gpu(&self, target_id: usize) -> Result<&Site> {
        let site = site::by_id(&self.sites, target_id)?;
        let name = site.backend.name();
        ensure!(site.is_device(), Unsupported, "{name} has no device memory");
        Ok(site)
    }

    /// The first target that keeps its outputs, if any does.
    fn home(&self) -> Option<&Site> {
        self.sites.iter().find(|site| !site.offload_copy)
    }

    /// Where the outputs that a caller gets should be made.
    fn destination(&self) -> Destination {
        self.home()
            .map_or(Destination::Host, |_| Destination::Resident)
    }

    fn deliver(&self, results: Vec<Held>, ports: &Arc<[Port]>) -> Result<Outputs> {
        let values = match self.home() {
            None => {
                let to_host = |result: Held| result.into_tensor(&self.counters);
                let tensors: Vec<_> = results.into_iter().map(to_host).collect::<Result<_>>()?;
                match self.model.flattening() {
                    None => tensors.into_iter().map(Value::Tensor).collect(),
                    Some(flattening) => flattening.unflatten(tensors)?,
                }
            }
            Some(home) => {
                let to_buffer = |result| self.hand_over(result, home).map(Value::Buffer);
                results.into_iter().map(to_buffer).collect::<Result<_>>()?
            }
        };
        let ports = ports.clone();
        Ok(Outputs { ports, values })
    }

    fn execute_with_state(
        &self,
        state: &State,
        inputs: &[Value],
        context: &Context<'_>,
    ) -> Result<Vec<Held>> {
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
        let arguments = state.lend(self.hold_for(&pairing.inputs, inputs)?)?;
        self.engines[0].run(arguments, Some(pairing), &destinations, context)
    }

    fn execute(
        &self,
        inputs: &[Value],
        destination: &Destination,
        context: &Context<'_>,
    ) -> Result<Vec<Held>> {
        let destinations = vec![destination.clone(); self.model.outputs.len()];
        self.execute_each(inputs, &destinations, context)
    }

    fn execute_each(
        &self,
        inputs: &[Value],
        destinations: &[Destination],
        context: &Context<'_>,
    ) -> Result<Vec<Held>> {
        match &self.engines[..] {
            [engine] => engine.run(self.hold(inputs)?, None, destinations, context),
            engines => batch::run(
                engines,
                self.shares(inputs)?,
                self.batched[0],
                self.model.outputs(),
                context,
            ),
        }
    }

    /// The inputs of each engine that has any work.
    fn shares(&self, inputs: &[Value]) -> Result<Vec<Vec<Held>>> {
        batch::split(
            self.hold(inputs)?,
            &self.inputs,
            &self.batched,
            self.engines.len(),
            &self.counters,
        )
    }

    fn hold(&self, inputs: &[Value]) -> Result<Vec<Held>> {
        self.hold_for(&self.inputs, inputs)
    }

    fn hold_for(&self, ports: &[Port], inputs: &[Value]) -> Result<Vec<Held>> {
        for (input, port) in inputs.iter().zip(ports) {
            if let Value::Buffer(buffer) = input {
                let in_input = |error: crate::Error| {
                    error.context(format_args!("the input {:?}", port.name()))
                };
                self.adopt(&buffer.inner).map_err(in_input)?;
            }
        }
        arguments::hold(&self.model, ports, inputs)
    }

    fn on_host(&self, inputs: &[Value]) -> Result<Vec<Tensor>> {
        let to_tensor = |input: Held| input.into_tensor(&self.counters);
        self.hold(inputs)?.into_iter().map(to_tensor).collect()
    }

    fn adopt(&self, buffer: &DeviceBuffer) -> Result<Buffer> {
        let adopted = self.sites.iter().find_map(|site| site.adopt(buffer));
        adopted.ok_or_else(|| {
            error!(
                InvalidInput,
                "the buffer {} is on the wrong device: {} is not one of this session's",
                TensorType::of(buffer),
                buffer.device_name()
            )
        })
    }

    /// A buffer that nothing else refers to: the result's own if it is on a device that keeps its
    /// outputs, and else a copy on `home`.
    fn hand_over(&self, result: Held, home: &Site) -> Result<Buffer> {
        if let Data::Device(buffer) = result.original()
            && result.is_exclusive()
            && let Some(kept) = (self.sites.iter().filter(|site| !site.offload_copy))
                .find_map(|site| site.adopt(&buffer))
        {
            return Ok(kept);
        }
        let tensor = result.into_tensor(&self.counters)?;
        self.counters.count_copy(&tensor as &dyn Argument);
        self.adopt(&home.backend.upload(&tensor)?)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Session"))
            .field("model", &self.model)
            .field("targets", &self.targets())
            .finish_non_exhaustive()
    }
}
