//! Tracing a model on symbolic tensors.
//!
//! Nodes run in order and append to one module. A node that needs the elements of a computed tensor is
//! a graph break. It is deferred with all that depends on it, and everything else still runs. The stage
//! then ends, and the deferred nodes become the source of the next one, its `continuation`.

mod continuation;
mod node;
mod ports;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use tachylite_frontend::{Tracer, Value, carrier};
use tachylite_ir::{
    Argument, Constant, Contents, DType, Error, ErrorKind, Result, Source, Stage, StorageFormat,
    ValueId, bail, ensure, error,
};

use crate::model::{BodyId, Model, NodeDefinition, Slot};
use continuation::ContinuationCache;
pub(crate) use node::{Node, Outputs};

/// The most elements of a node's output. A larger one that is fused away would need no memory, and
/// so not fail, but it would take hours.
const MAX_ELEMENTS: i64 = 1 << 42;

/// What a slot holds. An optional that has a value is just that value.
#[derive(Clone)]
pub(crate) enum Item {
    Tensor(ValueId),
    /// A tensor of narrow numbers, as the [codes](tachylite_frontend::carrier) of its elements.
    Coded(DType, ValueId),
    /// A sequence whose members are listed, so that its length is part of the plan.
    Sequence(Rc<[Item]>),
    /// A sequence of any length whose members have one shape, as the rows of a tensor.
    Stacked(ValueId),
    /// A sequence of any length and shapes, as the elements and the layout of a
    /// [ragged tensor](tachylite_host::ragged).
    Ragged([ValueId; 2]),
    /// A vector of distinct keys in ascending order, and one of their values. A matrix of values
    /// stands for a sequence of maps, one for each row, whose length is then no part of the plan.
    Map(Rc<[Item; 2]>),
    Absent,
}

impl Item {
    pub fn map(keys: Self, values: Self) -> Self {
        Self::Map(Rc::new([keys, values]))
    }

    pub fn is_sequence(&self) -> bool {
        matches!(self, Self::Sequence(_) | Self::Stacked(_) | Self::Ragged(_))
    }

    /// A tensor of any type, from its codes if those are narrow numbers.
    pub fn of_type(dtype: DType, codes: Value) -> Self {
        match StorageFormat::of(dtype) {
            Some(_) => Self::Coded(dtype, codes.id),
            None => codes.into(),
        }
    }
}

impl From<Value<'_>> for Item {
    fn from(value: Value<'_>) -> Self {
        Self::Tensor(value.id)
    }
}

/// For each body that has been left half done, the positions of the nodes still to run.
type Unfinished = BTreeMap<BodyId, Vec<usize>>;

/// The state of one specialisation.
pub(crate) struct Importer<'a> {
    model: &'a Model,
    tracer: &'a Tracer<'a>,
    slots: RefCell<HashMap<Slot, Item>>,
    unfinished: RefCell<Unfinished>,
    /// The trip number of each loop around the present node.
    trips: RefCell<Vec<Value<'a>>>,
}

pub(crate) fn source(model: Arc<Model>, pinned: BTreeSet<String>) -> Arc<dyn Source> {
    Arc::new(WholeGraph {
        continuations: Arc::default(),
        model,
        pinned,
    })
}

struct WholeGraph {
    model: Arc<Model>,
    pinned: BTreeSet<String>,
    continuations: Arc<ContinuationCache>,
}

impl Source for WholeGraph {
    fn specialize(&self, arguments: &[&dyn Argument]) -> Result<Stage> {
        let tracer = Tracer::new("main")?;
        let importer = Importer::new(&self.model, &tracer, Unfinished::new());
        let inputs = importer.inputs(arguments, &self.pinned)?;
        importer.run_stage(inputs, &self.model, &self.continuations)
    }
}

fn within_limit(output: Value) -> Result<Value> {
    let count = output.tracer.shape_at_hints(&output.shape()).count();
    ensure!(
        count
            .as_constant()
            .is_none_or(|count| count <= MAX_ELEMENTS),
        OutOfMemory,
        "{output} is beyond the limit of 2^{} elements",
        MAX_ELEMENTS.ilog2()
    );
    Ok(output)
}

impl<'a> Importer<'a> {
    fn new(model: &'a Model, tracer: &'a Tracer<'a>, unfinished: Unfinished) -> Self {
        Self {
            model,
            tracer,
            slots: RefCell::default(),
            unfinished: RefCell::new(unfinished),
            trips: RefCell::default(),
        }
    }

    fn run_stage(
        &'a self,
        inputs: Vec<Item>,
        model: &Arc<Model>,
        continuations: &Arc<ContinuationCache>,
    ) -> Result<Stage> {
        self.tracer.check()?;
        let (outputs, rest) = match self.run(model.main, inputs) {
            Ok(items) => (self.outputs(&items)?, None),
            Err(_) if self.tracer.has_graph_break() => {
                self.tracer.recover();
                let (outputs, rest) = continuation::capture(self, model, continuations)?;
                (outputs, Some(rest))
            }
            Err(error) => return Err(error),
        };
        let stage = self.tracer.finish(&outputs)?;
        Ok(Stage { rest, ..stage })
    }

    fn tensor(&self, item: &Item) -> Result<Value<'a>> {
        match item {
            Item::Tensor(id) => Ok(self.tracer.value(*id)),
            Item::Coded(dtype, _) => bail!(InvalidModel, "does not take a tensor of {dtype}"),
            Item::Sequence(_) | Item::Stacked(_) | Item::Ragged(_) => {
                bail!(InvalidModel, "expected a tensor, not a sequence")
            }
            Item::Map(_) => bail!(InvalidModel, "expected a tensor, not a map"),
            Item::Absent => bail!(InvalidModel, "expected a tensor, not an empty optional"),
        }
    }

    fn literal(&self, constant: &Constant) -> Item {
        let dtype = constant.dtype();
        let codes = match constant.contents() {
            Contents::Stored(bytes) if StorageFormat::of(dtype).is_some() => {
                Constant::from_shared(carrier(dtype), constant.shape().to_vec(), bytes.clone())
            }
            Contents::Packed { bits, bytes } if dtype.is_storage() => Constant::packed(
                carrier(dtype),
                constant.shape().to_vec(),
                *bits,
                bytes.clone(),
            ),
            _ => Ok(constant.clone()),
        };
        let codes = codes.map_or_else(
            |error| self.tracer.fail(error),
            |codes| self.tracer.constant(codes),
        );
        Item::of_type(dtype, codes)
    }

    fn is_ready(&self, slot: Slot) -> bool {
        self.slots.borrow().contains_key(&slot) || self.model.initializers.contains_key(&slot)
    }

    fn read(&self, slot: Slot) -> Option<Item> {
        if let Some(item) = self.slots.borrow().get(&slot) {
            return Some(item.clone());
        }
        let item = self.literal(self.model.initializers.get(&slot)?);
        if self.tracer.check().is_ok() {
            self.slots.borrow_mut().insert(slot, item.clone());
        }
        Some(item)
    }

    /// Runs a body on `inputs`, or goes on with it if an earlier stage left it half done.
    fn run(&'a self, id: BodyId, inputs: Vec<Item>) -> Result<Vec<Item>> {
        let body = &self.model.bodies[id.0];
        let resumed = self.unfinished.borrow_mut().remove(&id);
        if resumed.is_none() {
            require!(
                inputs.len() == body.inputs.len(),
                "the subgraph takes {} inputs, not {}",
                body.inputs.len(),
                inputs.len()
            );
            let mut slots = self.slots.borrow_mut();
            // What an earlier trip of a loop left behind must not pass for ready.
            for definition in &body.nodes {
                for slot in definition
                    .outputs
                    .iter()
                    .flatten()
                    .chain([&definition.saved])
                {
                    slots.remove(slot);
                }
            }
            slots.extend(body.inputs.iter().copied().zip(inputs));
        }

        let mut deferred = Vec::new();
        for position in resumed.unwrap_or_else(|| (0..body.nodes.len()).collect()) {
            let definition = &body.nodes[position];
            let is_ready =
                deferred.is_empty() || definition.reads().all(|slot| self.is_ready(slot));
            if !is_ready || !self.try_node(definition)? {
                deferred.push(position);
            }
        }
        if !deferred.is_empty() {
            self.unfinished.borrow_mut().insert(id, deferred);
            return Err(self.tracer.graph_break());
        }
        let output = |&slot| {
            self.read(slot)
                .ok_or_else(|| error!(Internal, "an output is missing"))
        };
        body.outputs.iter().map(output).collect()
    }

    /// Runs a node, and says whether it finished or is deferred.
    fn try_node(&'a self, definition: &'a NodeDefinition) -> Result<bool> {
        self.tracer.check()?;
        let outer = self.tracer.set_origin(Some(definition.origin.clone()));
        self.tracer.take_has_read_input();
        let lowered = (definition.lowering)(Node::new(self, definition));
        let has_read_input = self.tracer.take_has_read_input();
        let stored =
            (self.tracer.check().and(lowered)).and_then(|items| self.store(definition, items));
        self.tracer.set_origin(outer);
        if self.tracer.has_graph_break() {
            self.tracer.recover();
            return Ok(false);
        }
        stored.map(|()| true).map_err(|error| {
            // The message travels in the result from here on, gaining each enclosing node's name.
            self.tracer.recover();
            // A size, step or axis that the model takes from data is the caller's to get right.
            let kind = match error.kind() {
                ErrorKind::InvalidModel if has_read_input => ErrorKind::InvalidInput,
                kind => kind,
            };
            Error::new(kind, error).context(&definition.origin)
        })
    }

    fn store(&self, definition: &NodeDefinition, items: Vec<Item>) -> Result<()> {
        require!(
            definition
                .outputs
                .iter()
                .skip(items.len())
                .all(Option::is_none),
            "has {} outputs, not {}",
            items.len(),
            definition.outputs.len()
        );
        for (slot, item) in definition.outputs.iter().zip(items) {
            let Some(slot) = slot else { continue };
            let item = match item {
                Item::Tensor(id) => within_limit(self.tracer.value(id))?
                    .rematerialized()?
                    .into(),
                other => other,
            };
            if let Item::Tensor(id) | Item::Coded(_, id) = item {
                self.tracer.value(id).specialize_empty_axes();
            }
            self.slots.borrow_mut().insert(*slot, item);
        }
        self.tracer.check()
    }
}
