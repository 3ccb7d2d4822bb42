//! A model after checking: names have become slots, and nodes are in an order that can be run.
//!
//! Each call of a model-local function has its own copy of the function's body, so no body is ever
//! active twice at once and one flat table of slots serves the whole model.

use std::any::Any;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use tachylite_ir::{Constant, DType, Origin};

use crate::operators::Lowering;
use crate::{CustomLowering, Files};

/// An input or output of a model, as the file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The name.
    pub name: String,
    /// What the tensors are wrapped in, outermost first. Nothing, for a lone tensor.
    pub containers: Vec<Container>,
    /// The element type, if declared.
    pub dtype: Option<DType>,
    /// The axes, if declared.
    pub shape: Option<Vec<Extent>>,
}

impl Port {
    /// Whether the port takes one tensor that a target could take too.
    pub(crate) fn is_plain(&self) -> bool {
        self.containers.is_empty() && !self.dtype.is_some_and(DType::is_storage)
    }
}

/// A value that holds others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// Any number of values.
    Sequence,
    /// One value or none.
    Optional,
    /// Keys of this type, each with a value.
    Map(DType),
}

/// The declared size of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Always this size.
    Fixed(usize),
    /// Any size, under a name.
    Named(String),
    /// Any size.
    Unknown,
}

/// A value of the model, numbered across all its graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Slot(pub usize);

/// A position in [`Model::bodies`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BodyId(pub usize);

#[derive(Clone)]
pub(crate) struct Model {
    pub inputs: Vec<Port>,
    /// The inputs that have an initializer, with its slot.
    pub defaults: Vec<(Port, Slot)>,
    pub outputs: Vec<Port>,
    pub bodies: Vec<Body>,
    pub main: BodyId,
    pub initializers: HashMap<Slot, Constant>,
    /// What it was read from.
    pub files: Files,
    /// The seed of the random nodes that have none, if there are any. Unless it has been given an
    /// initializer, it is one more argument after all the others.
    pub seed: Option<Slot>,
    /// Whether a sliding KV cache that holds every position grows instead of evicting.
    pub has_growing_caches: bool,
    /// What named axes of the inputs stand for, such as `DATA_BATCH`, and their names.
    pub denotations: Vec<(String, String)>,
    /// The outputs that the caller writes over their pasts.
    pub in_place: HashSet<Slot>,
}

impl Model {
    pub fn is_plain(&self) -> bool {
        self.inputs.iter().chain(&self.outputs).all(Port::is_plain)
    }

    /// The slot of the seed, if each run has to bring one.
    pub fn seed_argument(&self) -> Option<Slot> {
        (self.seed).filter(|slot| !self.initializers.contains_key(slot))
    }
}

/// A graph, a subgraph, or one call's copy of a function.
#[derive(Clone)]
pub(crate) struct Body {
    pub inputs: Vec<Slot>,
    pub nodes: Vec<NodeDefinition>,
    pub outputs: Vec<Slot>,
    /// What the file says of each input of a graph. A search feeds its subgraphs by their names.
    pub declared_inputs: Vec<Port>,
    /// What the file says of each output, which is all there is to know if a loop makes no trips.
    pub declared_outputs: Vec<Option<Port>>,
}

impl Body {
    pub fn remove_dead_nodes(&mut self) {
        let mut live = HashSet::<_>::from_iter(self.outputs.iter().copied());
        self.nodes.reverse();
        self.nodes.retain(|node| {
            let is_needed = (node.outputs.iter().flatten()).any(|slot| live.contains(slot));
            live.extend(node.reads().filter(|_| is_needed));
            is_needed
        });
        self.nodes.reverse();
    }
}

/// A node, with its operator and its values resolved.
#[derive(Clone)]
pub(crate) struct NodeDefinition {
    pub origin: Origin,
    pub lowering: Lowering,
    /// What the lowering calls, if the operator is the user's.
    pub custom: Option<Arc<dyn CustomLowering>>,
    /// The version of the operator's domain that the node's graph or function imports.
    pub opset: i64,
    pub inputs: Vec<Option<Slot>>,
    /// The values of enclosing graphs that the node's subgraphs use.
    pub captures: Vec<Slot>,
    pub outputs: Vec<Option<Slot>>,
    /// Where the node keeps its work across a graph break.
    pub saved: Slot,
    pub attributes: Vec<(String, Attribute)>,
    /// What the lowering has made of the attributes, for every plan.
    pub cache: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl NodeDefinition {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        let found = self.attributes.iter().find(|(own, _)| own == name);
        found.map(|(_, value)| value)
    }

    /// Every value that must be there before the node can run.
    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        (self.inputs.iter().flatten().chain(&self.captures)).copied()
    }
}

/// Cheap to clone, since a function's callers pass theirs on.
#[derive(Clone)]
pub(crate) enum Attribute {
    Int(i64),
    Float(f32),
    Text(Text),
    Ints(Arc<[i64]>),
    Floats(Arc<[f32]>),
    Texts(Arc<[String]>),
    Tensor(Constant),
    Graph(BodyId),
    /// Of a kind that no supported operator reads.
    Other,
}

/// A string attribute. ONNX's operators take UTF-8, but a custom one may take any bytes.
#[derive(Clone)]
pub(crate) struct Text {
    pub bytes: Arc<[u8]>,
    pub lossy: Arc<str>,
}
