//! A model, ready to run: making one, saving it, and asking what it has done.

mod buffers;
mod diagnosis;
mod running;
mod selection;
mod shape_inference;
mod stateful;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use tachylite_ir::{DType, Result, ensure};

pub use self::selection::Location;
use self::selection::Selections;
use crate::decoder::Paging;
use crate::engine::{Compiler, Engine};
use crate::execute::Counters;
use crate::open_target::{self, OpenTarget, Role};
use crate::{
    Model, Options, Plan, Port, Precision, Statistics, TargetInfo, arguments, batch, saved,
};

const ONLY_TENSORS: &str = "every input and output is a tensor of an ordinary element type";

/// A model and the targets that it runs on. Any number of threads may run it at once.
/// Clones are cheap, and share all that it has compiled.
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
#[derive(Clone)]
pub struct Session {
    model: Model,
    options: Arc<Options>,
    /// The model's inputs, with the pinned dims filled in.
    inputs: Arc<[Port]>,
    targets: Arc<[OpenTarget]>,
    /// One for each GPU if batches are split among some, and else one in all.
    engines: Arc<[Engine]>,
    /// The engine of states and decoders.
    stateful_engine: Engine,
    /// The positions of the inputs that are split among the engines.
    batched: Arc<[usize]>,
    /// The type in which an `f32` KV cache is stored.
    kv_cache_dtype: DType,
    counters: Arc<Counters>,
    paging: Arc<Paging>,
    selections: Arc<Selections>,
    inferred_outputs: Arc<OnceLock<Vec<Port>>>,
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
    ///
    /// The options that a model was saved with are ignored. To use them, pass [`Model::options`].
    pub fn new(model: impl Into<Model>, options: &Options) -> Result<Self> {
        let model = model.into();
        let mut inputs = arguments::with_dims(model.inputs(), &options.dims)?;
        for port in inputs.iter_mut().filter(|_| options.scalars_take_any_shape) {
            port.shape.take_if(|shape| shape.is_empty());
        }
        let source = model.source(options.pinned_names())?;
        let pipeline = options.pipeline()?;
        let targets = open_target::open_all(options)?;
        if let Some(id) = model.highest_target_id() {
            open_target::by_id(&targets, id).map_err(|error| error.context("run_on_target"))?;
        }
        options.pins.check(&model, &targets)?;
        options.numerics.check(&model)?;

        let is_plain = model.flattening().is_none();
        ensure!(
            is_plain || options.batch_dim.is_none(),
            InvalidInput,
            "a batch can be split only if {ONLY_TENSORS}"
        );
        ensure!(
            is_plain || targets.iter().all(|target| target.offload_copy),
            InvalidInput,
            "offload copy can be off only if {ONLY_TENSORS}"
        );
        let declared = declared_arguments(&model, &inputs);
        let (lists, batched) = match &options.batch_dim {
            Some(dim) => (batch::replicas(&targets)?, batch::batched(&inputs, dim)?),
            None => (vec![targets.clone()], Vec::new()),
        };
        let stages = saved::stages(&model, options);
        let engine = |targets| {
            let compiler = Compiler {
                targets,
                pipeline,
                numerics: options.numerics.clone(),
                pins: options.pins.clone(),
            };
            Engine::new(compiler, source.clone(), declared.clone()).with_optimized(&stages)
        };
        let engines: Arc<[Engine]> = lists.into_iter().map(engine).collect();
        let session = Self {
            stateful_engine: match model.stateful_source(options.pinned_names()) {
                Some(source) => engines[0].with_source(source, declared.clone()),
                None => engines[0].clone(),
            },
            engines,
            model,
            options: options.clone().into(),
            inputs: inputs.into(),
            targets: targets.into(),
            batched: batched.into(),
            kv_cache_dtype: match options.get_precision() {
                Precision::BF16 => DType::BF16,
                Precision::F16 => DType::F16,
                _ => DType::F32,
            },
            counters: Arc::default(),
            paging: Arc::default(),
            selections: Arc::default(),
            inferred_outputs: Arc::default(),
        };
        if is_plain {
            session.engines[0].compile_ahead(&session.counters)?;
        }
        Ok(session)
    }

    /// Writes the model, its weights, the options and the plans compiled so far to one file, which
    /// [`Session::load`] opens on any machine and in any later release.
    ///
    /// The model is written as it was loaded, even if its files have changed since. A file at `path`
    /// is replaced atomically, but this fails if that is the model's own ONNX file or external data.
    /// A target's threads, instruction set and vector width are not saved.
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

    /// The model's inputs, with the sizes that the options [fix](Options::dim).
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The model's outputs, with any types and sizes that its file leaves out and its operators imply.
    /// Nothing is inferred if a shape depends on data. The first call traces the model up to four times.
    pub fn inferred_outputs(&self) -> &[Port] {
        let (source, outputs) = (self.engines[0].source(), self.model.outputs());
        if self.model.flattening().is_some() {
            return outputs;
        }
        self.inferred_outputs.get_or_init(|| {
            let mut inputs = self.inputs.to_vec();
            for (port, declared) in inputs.iter_mut().zip(self.model.inputs()) {
                port.shape = port.shape.take().or_else(|| declared.shape.clone());
            }
            shape_inference::infer(source, &declared_arguments(&self.model, &inputs), outputs)
        })
    }

    #[cfg(feature = "onnx")]
    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    /// The targets, by id.
    pub fn targets(&self) -> Vec<TargetInfo> {
        let listed = self
            .targets
            .iter()
            .filter(|target| target.role == Role::Listed);
        let describe = |target: &OpenTarget| TargetInfo {
            name: target.name(),
            description: target.description(),
        };
        listed.map(describe).collect()
    }

    /// Counts of the plans compiled and the tensors copied so far.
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
}

/// The ports that an engine checks its arguments against. Flattened inputs are checked before they are
/// flattened.
fn declared_arguments(model: &Model, inputs: &[Port]) -> Arc<[Port]> {
    match model.flattening() {
        None => inputs.iter().cloned().chain(model.seed_port()).collect(),
        Some(_) => Arc::default(),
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
