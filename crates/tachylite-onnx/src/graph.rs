//! A loaded model.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tachylite_ir::{Loader, Origin, Result, Source, Tensor};

use crate::model::{Model, NodeDefinition, Port, Slot};
use crate::{
    CustomOperators, Files, HostValue, ModelMetadata, file, host_value, import, operators,
};

/// An ONNX model that has been read and checked. Cheap to clone.
#[derive(Clone)]
pub struct Graph(Arc<Model>);

impl Graph {
    /// Loads a model, and then its external data.
    ///
    /// Fails with one error that lists every unsupported operator in the model.
    pub fn load(path: &Path, loader: &mut Loader, custom: &CustomOperators) -> Result<Self> {
        file::load(path, loader, custom).map(|model| Self(Arc::new(model)))
    }

    /// Reads a model whose files are in memory. Any other external data is loaded as if the model had the
    /// path of its `origin`.
    pub fn read(
        files: Files,
        origin: Option<(&Path, &mut Loader)>,
        custom: &CustomOperators,
    ) -> Result<Self> {
        file::parse(files, origin, custom).map(|model| Self(Arc::new(model)))
    }

    /// Whether any node's operator is the user's.
    pub fn has_custom_operators(&self) -> bool {
        (self.0.bodies.iter().flat_map(|body| &body.nodes)).any(|node| node.custom.is_some())
    }

    /// What the model says about itself.
    pub fn metadata(&self) -> Result<ModelMetadata> {
        file::metadata(self.0.files.model.clone())
    }

    /// The files that it was read from.
    pub fn files(&self) -> &Files {
        &self.0.files
    }

    /// The inputs that have no initializer, in order.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    /// Whether an input is an output, or any node reads it.
    pub fn uses_input(&self, position: usize) -> bool {
        let main = &self.0.bodies[self.0.main.0];
        let read = main.nodes.iter().flat_map(NodeDefinition::reads);
        (read.chain(main.outputs.iter().copied())).any(|slot| slot == main.inputs[position])
    }

    /// What named axes of the inputs stand for, such as `DATA_BATCH`, each with the axis's name.
    pub fn denotations(&self) -> &[(String, String)] {
        &self.0.denotations
    }

    /// The inputs that have an initializer.
    pub fn defaults(&self) -> impl Iterator<Item = &Port> {
        self.0.defaults.iter().map(|(port, _)| port)
    }

    /// The same graph, but that the named input has no initializer and comes after the others.
    pub fn without_default(&self, name: &str) -> Option<Self> {
        let position = self.defaults().position(|port| port.name == name)?;
        let mut model = Model::clone(&self.0);
        let (port, slot) = model.defaults.remove(position);
        model.initializers.remove(&slot);
        model.bodies[model.main.0].inputs.push(slot);
        model.inputs.push(port);
        Some(Self(Arc::new(model)))
    }

    /// Whether the source takes a `u32` with no axes after its other arguments: the seed of the
    /// random nodes that have none.
    pub fn takes_seed(&self) -> bool {
        self.0.seed_argument().is_some()
    }

    /// The same graph, but that random nodes without a seed take theirs from this one in every run.
    #[must_use]
    pub fn with_seed(&self, seed: u32) -> Self {
        let Some(slot) = self.0.seed else {
            return self.clone();
        };
        let mut model = Model::clone(&self.0);
        (model.initializers).insert(slot, Tensor::scalar(seed).into());
        Self(Arc::new(model))
    }

    /// The same graph, for a caller who feeds each KV cache back at whatever length it comes out. A
    /// sliding cache that holds every position so far then grows, where it would have evicted.
    /// Gives `None` if the graph has no sliding cache.
    pub fn with_growing_caches(&self) -> Option<Self> {
        let nodes = self.0.bodies.iter().flat_map(|body| &body.nodes);
        let mut attributes = nodes.flat_map(|node| &node.attributes);
        attributes.find(|(name, _)| name == "sliding_window_cache")?;
        Some(Self(Arc::new(Model {
            has_growing_caches: true,
            ..Model::clone(&self.0)
        })))
    }

    /// The outputs in order.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The positions of each input and output that are the past and the present of a KV cache with room to
    /// spare. A caller may keep the two in one buffer.
    pub fn shared_buffers(&self) -> Vec<(usize, usize)> {
        let main = &self.0.bodies[self.0.main.0];
        let pairs = Vec::from_iter(main.nodes.iter().flat_map(operators::shared_buffers));
        if pairs.is_empty() {
            return Vec::new();
        }
        let read = HashSet::<_>::from_iter(main.nodes.iter().flat_map(NodeDefinition::reads));
        let only = |slots: &[Slot], slot| {
            let first = slots.iter().position(|&other| other == slot)?;
            (!slots[first + 1..].contains(&slot)).then_some(first)
        };
        (pairs
            .into_iter()
            .filter(|(_, present)| !read.contains(present)))
        .filter_map(|(past, present)| only(&main.inputs, past).zip(only(&main.outputs, present)))
        .collect()
    }

    /// The graph with only the outputs at these positions, and the nodes that they need. Each of the
    /// [shared buffers](Self::shared_buffers) that is `in_place` may lack rows that stay as they were.
    #[must_use]
    pub fn with_outputs(&self, positions: &[usize], in_place: &[usize]) -> Self {
        fn select<T: Clone>(items: &mut Vec<T>, positions: &[usize]) {
            *items = Vec::from_iter(positions.iter().map(|&position| items[position].clone()));
        }
        let mut model = Model::clone(&self.0);
        let main = &mut model.bodies[model.main.0];
        model.in_place = in_place
            .iter()
            .map(|&position| main.outputs[position])
            .collect();
        select(&mut model.outputs, positions);
        select(&mut main.outputs, positions);
        select(&mut main.declared_outputs, positions);
        main.remove_dead_nodes();
        Self(Arc::new(model))
    }

    /// The operator and name of every node, those of subgraphs and functions included.
    pub fn nodes(&self) -> impl Iterator<Item = &Origin> {
        let nodes = self.0.bodies.iter().flat_map(|body| &body.nodes);
        nodes.map(|node| &node.origin)
    }

    /// Whether every input and output is one tensor of a type that modules compute in. If not,
    /// the source takes what [`Graph::flatten`] gives, and gives what [`Graph::unflatten`] takes.
    pub fn is_plain(&self) -> bool {
        self.0.is_plain()
    }

    /// The arguments of the source of a graph that is not plain.
    pub fn flatten(&self, inputs: &[HostValue]) -> Result<Vec<Tensor>> {
        host_value::flatten(self.inputs(), inputs)
    }

    /// The outputs of a graph that is not plain, from the results of its last stage.
    pub fn unflatten(&self, results: Vec<Tensor>) -> Result<Vec<HostValue>> {
        host_value::unflatten(self.outputs(), results)
    }

    /// The graph as a source of modules. Dims whose names are in `pinned` are compiled in.
    pub fn source(&self, pinned: BTreeSet<String>) -> Arc<dyn Source> {
        import::source(self.0.clone(), pinned)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Graph"))
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
