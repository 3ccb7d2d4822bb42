//! Models, whether read from a file or built in code.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use tachylite_ir::{Argument, DType, Origin, Result, Source, error, map_file};
use tachylite_onnx::{Container, Files, Graph};

use crate::saved::{self, Plans};
use crate::{Options, Program, Value, arguments};

/// The declared size of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Extent {
    /// Always this size.
    Fixed(usize),
    /// Any size, under a name.
    Named(String),
    /// Any size.
    Unknown,
}

impl From<usize> for Extent {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Extent {
    fn from(name: &str) -> Self {
        Self::Named(name.to_owned())
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(formatter, "{size}"),
            Self::Named(name) => write!(formatter, "{}", name.escape_debug()),
            Self::Unknown => formatter.write_str("?"),
        }
    }
}

/// An input or output of a model, as it is declared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub(crate) name: String,
    pub(crate) dtype: Option<DType>,
    pub(crate) shape: Option<Vec<Extent>>,
    /// What the tensors are wrapped in, outermost first.
    pub(crate) containers: Vec<Container>,
}

impl Port {
    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type, if the model declares it.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The axes, if the model declares them.
    pub fn shape(&self) -> Option<&[Extent]> {
        self.shape.as_deref()
    }

    /// Whether the value is a [sequence](Value::Sequence), whose members have the type and shape.
    pub fn is_sequence(&self) -> bool {
        self.containers.contains(&Container::Sequence)
    }

    /// Whether the value is an [optional](Value::Optional).
    pub fn is_optional(&self) -> bool {
        self.containers.first() == Some(&Container::Optional)
    }

    /// The type alone, such as `f32[batch, 3]`.
    pub(crate) fn type_text(&self) -> String {
        let axes = |shape: &[Extent]| shape.iter().map(Extent::to_string).collect::<Vec<_>>();
        let axes = self
            .shape()
            .map_or("..".into(), |shape| axes(shape).join(", "));
        let containers = self.containers.iter().map(|container| match container {
            Container::Sequence => "sequence of ",
            Container::Optional => "optional ",
        });
        format!(
            "{}{}[{axes}]",
            String::from_iter(containers),
            self.dtype.map_or("?", DType::name)
        )
    }

    fn from_onnx(port: &tachylite_onnx::Port) -> Self {
        let extent = |extent: &tachylite_onnx::Extent| match extent {
            tachylite_onnx::Extent::Fixed(size) => Extent::Fixed(*size),
            tachylite_onnx::Extent::Named(name) => Extent::Named(name.clone()),
            tachylite_onnx::Extent::Unknown => Extent::Unknown,
        };
        Self {
            name: port.name.clone(),
            dtype: port.dtype,
            containers: port.containers.clone(),
            shape: (port.shape.as_ref()).map(|shape| shape.iter().map(extent).collect()),
        }
    }
}

/// Writes `name: f32[batch, 3]`, with any control characters escaped.
impl fmt::Display for Port {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}: {}",
            self.name.escape_debug(),
            self.type_text()
        )
    }
}

/// A model that has been read and checked, but not compiled. Cheap to clone.
#[derive(Clone)]
pub struct Model {
    pub(crate) definition: Definition,
    pub(crate) inputs: Arc<[Port]>,
    pub(crate) outputs: Arc<[Port]>,
    /// What it was saved with.
    pub(crate) options: Arc<Options>,
    pub(crate) plans: Option<Plans>,
}

#[derive(Clone)]
pub(crate) enum Definition {
    Onnx(Onnx),
    Built(Arc<Program>),
}

/// A graph, and how it has been changed since it was read.
#[derive(Clone)]
pub(crate) struct Onnx {
    pub graph: Graph,
    pub without_defaults: Vec<String>,
    pub seed: Option<u32>,
}

impl Model {
    /// Maps a [saved model](crate::Session::save), or an ONNX file and its external data, into
    /// memory. The files must not change while the model, or a session made from it, is alive.
    /// They may be replaced by renaming, as saving does.
    ///
    /// If the model has unsupported operators, the error lists them all.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = map_file(path)?;
        match saved::is_saved(&file) || path.extension().is_some_and(|found| found == "tachy") {
            true => saved::open(file).map_err(|error| error.context(path.display())),
            false => Graph::load(path).map(Self::from_graph),
        }
    }

    /// Reads the contents of a saved model, or of an ONNX file that has no external data.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let file = Bytes::from(bytes.into());
        match saved::is_saved(&file) {
            true => saved::open(file),
            false => Self::from_onnx_files(file, BTreeMap::new()),
        }
    }

    pub(crate) fn from_onnx_files(model: Bytes, external: BTreeMap<String, Bytes>) -> Result<Self> {
        Graph::from_files(Files { model, external }).map(Self::from_graph)
    }

    fn from_graph(graph: Graph) -> Self {
        let onnx = Onnx {
            graph,
            without_defaults: Vec::new(),
            seed: None,
        };
        Self::from_onnx(onnx, Arc::default())
    }

    fn from_onnx(onnx: Onnx, options: Arc<Options>) -> Self {
        Self {
            inputs: onnx.graph.inputs().iter().map(Port::from_onnx).collect(),
            outputs: onnx.graph.outputs().iter().map(Port::from_onnx).collect(),
            definition: Definition::Onnx(onnx),
            options,
            plans: None,
        }
    }

    /// The options that the model was [saved](crate::Session::save) with, or else the defaults.
    ///
    /// ```no_run
    /// use tachylite::{Model, Session, Target};
    ///
    /// let model = Model::load("encoder.tachy")?;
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

    /// The inputs that a run does not take, since the model holds a value for each.
    pub fn defaults(&self) -> Vec<Port> {
        let defaults = self.graph().into_iter().flat_map(Graph::defaults);
        defaults.map(Port::from_onnx).collect()
    }

    /// The same model, but that runs take one of its [defaults](Self::defaults) as their last input.
    pub fn without_default(&self, name: &str) -> Result<Self> {
        let changed = self.onnx().and_then(|onnx| {
            Some(Onnx {
                graph: onnx.graph.without_default(name)?,
                without_defaults: [&onnx.without_defaults[..], &[name.to_owned()]].concat(),
                seed: onnx.seed,
            })
        });
        (changed.map(|onnx| Self::from_onnx(onnx, self.options.clone())))
            .ok_or_else(|| error!(InvalidInput, "no input {name:?} has a default"))
    }

    /// The same model, but that its random operators draw the same numbers in every run and on
    /// every target. Otherwise those that have no seed of their own draw new ones each time.
    #[must_use]
    pub fn with_seed(&self, seed: u32) -> Self {
        let is_random = |onnx: &&Onnx| onnx.graph.takes_seed() || onnx.seed.is_some();
        let Some(onnx) = self.onnx().filter(is_random) else {
            return self.clone();
        };
        let seeded = Onnx {
            graph: onnx.graph.with_seed(seed),
            without_defaults: onnx.without_defaults.clone(),
            seed: Some(seed),
        };
        Self::from_onnx(seeded, self.options.clone())
    }

    /// The argument that follows the inputs, if each run needs a seed for random operators.
    pub(crate) fn seed_port(&self) -> Option<Port> {
        self.graph()?.takes_seed().then(|| Port {
            name: "seed".to_owned(),
            dtype: Some(DType::U32),
            shape: Some(Vec::new()),
            containers: Vec::new(),
        })
    }

    fn onnx(&self) -> Option<&Onnx> {
        match &self.definition {
            Definition::Onnx(onnx) => Some(onnx),
            Definition::Built(_) => None,
        }
    }

    fn graph(&self) -> Option<&Graph> {
        self.onnx().map(|onnx| &onnx.graph)
    }

    /// The graph, if its plans take and give [flattened](Graph::flatten) values.
    pub(crate) fn flattening(&self) -> Option<&Graph> {
        self.graph().filter(|graph| !graph.is_plain())
    }

    /// The outputs in order.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The unoptimised IR for inputs like these, for people to read. It ends where a shape depends
    /// on computed data.
    pub fn to_text(&self, inputs: &[Value]) -> Result<String> {
        let inputs = arguments::hold(self, &self.inputs, inputs)?;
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
        match &self.definition {
            Definition::Onnx(onnx) => Ok(onnx.graph.source(pinned)),
            Definition::Built(program) => program.source(&pinned),
        }
    }

    /// The operator and name of every node.
    pub(crate) fn nodes(&self) -> Vec<Origin> {
        match &self.definition {
            Definition::Onnx(onnx) => onnx.graph.nodes().cloned().collect(),
            Definition::Built(program) => program.nodes(),
        }
    }

    /// The highest target id that the model names, if it names any.
    pub(crate) fn highest_target_id(&self) -> Option<usize> {
        match &self.definition {
            Definition::Onnx(_) => None,
            Definition::Built(program) => program.highest_target_id(),
        }
    }
}

impl From<&Model> for Model {
    fn from(model: &Model) -> Self {
        model.clone()
    }
}

impl From<Program> for Model {
    fn from(program: Program) -> Self {
        Self {
            inputs: program.inputs().into(),
            outputs: program.outputs().into(),
            definition: Definition::Built(Arc::new(program)),
            options: Arc::default(),
            plans: None,
        }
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
