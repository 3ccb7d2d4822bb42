//! Models, whether read from a file or built in code.

mod files;
mod metadata;
#[cfg_attr(not(feature = "onnx"), path = "without_onnx.rs")]
pub(crate) mod onnx;
mod port;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use tachylite_ir::{Argument, DType, LoadedFile, Origin, Result, Source, Tensor, error};

pub use self::metadata::Metadata;
use self::onnx::{CustomOperators, Files};
pub use self::port::{Container, Extent, Port};
use crate::log::timed;
use crate::saved::{self, Plans, SavedModel, Writer};
use crate::{Options, Program, Value, arguments};

/// What a model is made from: an ONNX graph or a [`Program`].
pub(crate) trait Definition: Send + Sync {
    fn inputs(&self) -> Vec<Port>;

    fn outputs(&self) -> Vec<Port>;

    /// The operator and name of every node.
    fn nodes(&self) -> Vec<Origin>;

    fn metadata(&self) -> Result<Metadata> {
        Ok(Metadata::default())
    }

    /// The same, but with only the outputs at these positions. Those that are also `in_place` may lack the
    /// rows that stay as they were. It is never saved.
    fn with_outputs(&self, positions: &[usize], in_place: &[usize]) -> Result<Arc<dyn Definition>>;

    /// The positions of each input and output that a caller may keep in one buffer.
    fn shared_buffers(&self) -> Vec<(usize, usize)> {
        Vec::new()
    }

    /// Dims whose names are in `pinned` are compiled in.
    fn source(&self, pinned: BTreeSet<String>) -> Result<Arc<dyn Source>>;

    /// The source for runs that feed their KV cache back, if that is not the usual one.
    fn stateful_source(&self, _pinned: BTreeSet<String>) -> Option<Arc<dyn Source>> {
        None
    }

    fn save(&self, writer: &mut Writer) -> Result<SavedModel>;

    /// The highest target id that it names, if it names any.
    fn highest_target_id(&self) -> Option<usize> {
        None
    }

    /// The graph, if it is ONNX's.
    #[cfg(feature = "onnx")]
    fn graph(&self) -> Option<&tachylite_onnx::Graph> {
        None
    }

    fn has_custom_operators(&self) -> bool {
        false
    }

    fn defaults(&self) -> Vec<Port> {
        Vec::new()
    }

    fn without_default(&self, _name: &str) -> Option<Arc<dyn Definition>> {
        None
    }

    /// Whether each run needs a seed for random operators.
    fn takes_seed(&self) -> bool {
        false
    }

    /// `None` if a seed would change nothing.
    fn with_seed(&self, _seed: u32) -> Option<Arc<dyn Definition>> {
        None
    }

    fn flattening(&self) -> Option<&dyn Flattening> {
        None
    }
}

/// How inputs and outputs that a module cannot take, such as sequences, pass as plain tensors.
pub(crate) trait Flattening {
    fn flatten(&self, inputs: &[Value]) -> Result<Vec<Tensor>>;

    fn unflatten(&self, results: Vec<Tensor>) -> Result<Vec<Value>>;
}

/// A model that has been read and checked, but not compiled. Cheap to clone.
///
/// ```
/// use tachylite::{Model, Options, Precision, Session};
///
/// let model = Model::load("examples/dense.onnx")?;
/// let exact = Session::new(&model, &Options::new())?;
/// let quick = Session::new(&model, &Options::new().precision(Precision::F16))?;
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone)]
pub struct Model {
    pub(crate) definition: Arc<dyn Definition>,
    pub(crate) inputs: Arc<[Port]>,
    pub(crate) outputs: Arc<[Port]>,
    #[cfg_attr(not(feature = "onnx"), expect(dead_code))]
    shared_buffers: Arc<[(usize, usize)]>,
    /// What it was saved with.
    pub(crate) options: Arc<Options>,
    pub(crate) plans: Option<Plans>,
    /// The file that it was loaded from, if any, and then those of its external data.
    files: Arc<[LoadedFile]>,
}

impl Model {
    /// Reads the contents of a saved model, or of an ONNX file that has no external data.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        Self::read_with(bytes.into().into(), &CustomOperators::new())
    }

    pub(crate) fn read_with(file: Bytes, custom: &CustomOperators) -> Result<Self> {
        let length = file.len();
        let read = || {
            if saved::is_saved(&file) {
                return saved::open(file, custom);
            }
            let files = Files {
                model: file,
                ..Files::default()
            };
            onnx::read(files, custom).map(Self::new)
        };
        timed(read, |_| format!("loaded a model of {length} bytes"))
    }

    pub(crate) fn new(definition: Arc<dyn Definition>) -> Self {
        Self {
            inputs: definition.inputs().into(),
            outputs: definition.outputs().into(),
            shared_buffers: definition.shared_buffers().into(),
            definition,
            options: Arc::default(),
            plans: None,
            files: Arc::default(),
        }
    }

    /// Saved plans are for the old definition, but the options still apply.
    fn redefined(&self, definition: Arc<dyn Definition>) -> Self {
        Self {
            options: self.options.clone(),
            files: self.files.clone(),
            ..Self::new(definition)
        }
    }

    /// The options that the model was [saved](crate::Session::save) with, or else the defaults.
    ///
    /// ```
    /// use tachylite::{Model, Session, Target};
    ///
    /// let model = Model::load("examples/dense.onnx")?;
    /// let on_the_cpu = model.options().targets([Target::cpu().threads(2)]);
    /// let session = Session::new(model, &on_the_cpu)?;
    /// # Ok::<(), tachylite::Error>(())
    /// ```
    pub fn options(&self) -> Options {
        Options::clone(&self.options)
    }

    /// The inputs that a run needs, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The inputs that have a default value (in ONNX, an initializer). A run does not take them.
    pub fn defaults(&self) -> Vec<Port> {
        self.definition.defaults()
    }

    /// A copy of the model in which one of its [defaults](Self::defaults) is a required input, the last.
    pub fn without_default(&self, name: &str) -> Result<Self> {
        let changed = self.definition.without_default(name);
        (changed.map(|definition| self.redefined(definition)))
            .ok_or_else(|| error!(InvalidInput, "no input {name:?} has a default"))
    }

    /// A copy of the model whose random operators draw the same numbers in every run and on every
    /// target. By default, an operator with no seed of its own draws new numbers in each run.
    #[must_use]
    pub fn with_seed(&self, seed: u32) -> Self {
        let changed = self.definition.with_seed(seed);
        changed.map_or_else(|| self.clone(), |definition| self.redefined(definition))
    }

    /// The argument that follows the inputs, if each run needs a seed for random operators.
    pub(crate) fn seed_port(&self) -> Option<Port> {
        self.definition.takes_seed().then(|| Port {
            name: "seed".to_owned(),
            dtype: Some(DType::U32),
            shape: Some(Vec::new()),
            containers: Vec::new(),
        })
    }

    /// `None` if plans take and give the model's own inputs and outputs.
    pub(crate) fn flattening(&self) -> Option<&dyn Flattening> {
        self.definition.flattening()
    }

    /// The outputs in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// What the model's file says about it.
    pub fn metadata(&self) -> Result<Metadata> {
        self.definition.metadata()
    }

    /// The position of the input whose buffer an output may share.
    #[cfg(feature = "onnx")]
    pub(crate) fn past_of(&self, output: usize) -> Option<usize> {
        let pair = self.shared_buffers.iter().find(|pair| pair.1 == output);
        pair.map(|pair| pair.0)
    }

    pub(crate) fn with_outputs(&self, positions: &[usize], in_place: &[usize]) -> Result<Self> {
        let outputs = positions.iter().map(|&position| &self.outputs[position]);
        Ok(Self {
            outputs: outputs.cloned().collect(),
            ..self.redefined(self.definition.with_outputs(positions, in_place)?)
        })
    }

    /// The unoptimised IR for inputs like these, for people to read. It ends at the first graph
    /// break, where a shape depends on computed data.
    pub fn to_text(&self, inputs: &[Value]) -> Result<String> {
        let inputs = arguments::to_runtime(self, &self.inputs, inputs)?;
        let inputs: Vec<_> = inputs.iter().map(|input| input.original()).collect();
        if self.flattening().is_none() {
            arguments::check(&self.inputs, &inputs)?;
        }
        let inputs: Vec<_> = inputs.iter().map(|input| input as &dyn Argument).collect();
        let stage = self.source(BTreeSet::new())?.specialize(&inputs)?;
        let mut text = format!("// for {}\n{}", stage.signature, stage.module);
        if stage.rest.is_some() {
            text += "// The rest of the model depends on these results.\n";
        }
        Ok(text)
    }

    /// The model as a source of modules. Dims whose names are in `pinned` are compiled in.
    pub(crate) fn source(&self, pinned: BTreeSet<String>) -> Result<Arc<dyn Source>> {
        self.definition.source(pinned)
    }

    /// The source for runs that feed their KV cache back, if that is not the usual one.
    pub(crate) fn stateful_source(&self, pinned: BTreeSet<String>) -> Option<Arc<dyn Source>> {
        self.definition.stateful_source(pinned)
    }

    /// The operator and name of every node.
    pub(crate) fn nodes(&self) -> Vec<Origin> {
        self.definition.nodes()
    }

    /// The highest target id that the model names, if it names any.
    pub(crate) fn highest_target_id(&self) -> Option<usize> {
        self.definition.highest_target_id()
    }
}

impl From<&Model> for Model {
    fn from(model: &Model) -> Self {
        model.clone()
    }
}

impl From<Program> for Model {
    fn from(program: Program) -> Self {
        Self::new(Arc::new(program))
    }
}

impl From<&Program> for Model {
    fn from(program: &Program) -> Self {
        program.clone().into()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Model"))
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish_non_exhaustive()
    }
}
