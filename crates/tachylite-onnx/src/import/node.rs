//! A node as its operator sees it: inputs, attributes, subgraphs, and graph breaks.
//!
//! A missing input or an attribute of the wrong kind is a sticky failure, like those of the
//! vocabulary.

use std::sync::Arc;

use tachylite_frontend::{Tracer, Value};
use tachylite_ir::{Constant, DType, Dim, Error, HostKernel, Result, error};

use super::{Importer, Item};
use crate::file::element_type;
use crate::model::{Attribute, Body, BodyId, NodeDefinition};
use crate::{CustomLowering, Files};

#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    pub tracer: &'a Tracer<'a>,
    /// The version of the operator set that gives the node its meaning.
    pub opset: i64,
    importer: &'a Importer<'a>,
    definition: &'a NodeDefinition,
    /// Whether a tensor of a storage type passes for its codes.
    sees_codes: bool,
}

/// Whatever an operator may return.
pub(crate) trait Outputs {
    fn into_items(self) -> Result<Vec<Item>>;
}

impl Outputs for Value<'_> {
    fn into_items(self) -> Result<Vec<Item>> {
        Ok(vec![self.into()])
    }
}

impl Outputs for Item {
    fn into_items(self) -> Result<Vec<Item>> {
        Ok(vec![self])
    }
}

impl<T: Into<Item>> Outputs for Vec<T> {
    fn into_items(self) -> Result<Vec<Item>> {
        Ok(self.into_iter().map(Into::into).collect())
    }
}

impl<T: Outputs> Outputs for Result<T> {
    fn into_items(self) -> Result<Vec<Item>> {
        self?.into_items()
    }
}

macro_rules! attribute_readers {
    ($($reader:ident: $kind:literal, $variant:ident($value:ident) => $read:expr, $ty:ty;)*) => {$(
        pub fn $reader(self, name: &str) -> Option<$ty> {
            match self.attribute(name)? {
                Attribute::$variant($value) => Some($read),
                _ => {
                    (self.tracer).fail(error!(InvalidModel, "the attribute {name} is not {}", $kind));
                    None
                }
            }
        }
    )*};
}

impl<'a> Node<'a> {
    pub(super) fn new(importer: &'a Importer<'a>, definition: &'a NodeDefinition) -> Self {
        Self {
            tracer: importer.tracer,
            opset: definition.opset,
            importer,
            definition,
            sees_codes: false,
        }
    }

    /// The node as seen by an operator that only moves elements, and so need not decode them.
    pub fn seeing_codes(self) -> Self {
        Self {
            sees_codes: true,
            ..self
        }
    }

    pub fn custom(self) -> Option<&'a dyn CustomLowering> {
        self.definition.custom.as_deref()
    }

    pub fn files(self) -> &'a Files {
        &self.importer.model.files
    }

    /// A number that no other node has.
    pub fn number(self) -> usize {
        self.definition.saved.0
    }

    /// The `u32` that the run gives to random nodes that have no seed.
    pub fn seed_of_run(self) -> Value<'a> {
        let seed = (self.importer.model.seed).and_then(|slot| self.importer.read(slot));
        self.tensor(&seed.unwrap_or(Item::Absent))
    }

    /// Whether the caller lets [sliding caches grow](crate::Graph::with_growing_caches).
    pub fn has_growing_caches(self) -> bool {
        self.importer.model.has_growing_caches
    }

    /// A constant of any element type.
    pub fn literal(self, constant: impl Into<Constant>) -> Item {
        self.importer.literal(&constant.into())
    }

    /// The element type of an input, which may be a storage type.
    pub fn dtype_of(self, position: usize) -> DType {
        match self.item(position) {
            Some(Item::Coded(dtype, _)) => dtype,
            _ => self.input(position).dtype(),
        }
    }

    pub fn required_item(self, position: usize) -> Result<Item> {
        (self.item(position)).ok_or_else(|| error!(InvalidModel, "input {position} is missing"))
    }

    /// An input of any kind, unless it was left out.
    pub fn item(self, position: usize) -> Option<Item> {
        self.importer
            .read((*self.definition.inputs.get(position)?)?)
    }

    /// The inputs from `first` on, with any that were left out as empty optionals.
    pub fn items(self, first: usize) -> Vec<Item> {
        let item = |position| self.item(position).unwrap_or(Item::Absent);
        (first..self.definition.inputs.len()).map(item).collect()
    }

    pub fn tensor(self, item: &Item) -> Value<'a> {
        match item {
            Item::Coded(_, codes) if self.sees_codes => self.tracer.value(*codes),
            _ => (self.importer.tensor(item)).unwrap_or_else(|error| self.tracer.fail(error)),
        }
    }

    pub fn tensors(self, items: &[Item]) -> Vec<Value<'a>> {
        items.iter().map(|item| self.tensor(item)).collect()
    }

    pub fn optional(self, position: usize) -> Option<Value<'a>> {
        self.item(position).map(|item| self.tensor(&item))
    }

    pub fn input(self, position: usize) -> Value<'a> {
        let missing = || (self.tracer).fail(error!(InvalidModel, "input {position} is missing"));
        self.optional(position).unwrap_or_else(missing)
    }

    /// The first `COUNT` inputs.
    pub fn inputs<const COUNT: usize>(self) -> [Value<'a>; COUNT] {
        std::array::from_fn(|position| self.input(position))
    }

    /// Every input, of which there is at least one.
    pub fn all_inputs(self) -> Vec<Value<'a>> {
        let count = self.definition.inputs.len().max(1);
        (0..count).map(|position| self.input(position)).collect()
    }

    pub fn output_count(self) -> usize {
        self.definition.outputs.len()
    }

    /// Whether the caller writes an output [over its past](crate::Graph::shared_buffers).
    pub fn is_in_place(self, position: usize) -> bool {
        matches!(self.definition.outputs.get(position), Some(Some(slot)) if self.importer.model.in_place.contains(slot))
    }

    /// Whether the model uses an output.
    pub fn wants(self, position: usize) -> bool {
        matches!(self.definition.outputs.get(position), Some(Some(_)))
    }

    pub fn attribute(self, name: &str) -> Option<&'a Attribute> {
        self.definition.attribute(name)
    }

    attribute_readers! {
        optional_int: "an integer", Int(value) => *value, i64;
        optional_float: "a float", Float(value) => f64::from(*value), f64;
        optional_text: "a string", Text(value) => &value.lossy, &'a str;
        ints: "a list of integers", Ints(values) => values, &'a [i64];
        floats: "a list of floats", Floats(values) => values, &'a [f32];
        texts: "a list of strings", Texts(values) => values, &'a [String];
        constant: "a tensor", Tensor(value) => value.clone(), Constant;
        optional_graph: "a graph", Graph(id) => *id, BodyId;
    }

    /// An attribute that has no default, fetched by one of the readers.
    pub fn required<T>(self, name: &str, reader: fn(Self, &str) -> Option<T>) -> Result<T> {
        reader(self, name).ok_or_else(|| error!(InvalidModel, "the attribute {name} is missing"))
    }

    pub fn int(self, name: &str, default: i64) -> i64 {
        self.optional_int(name).unwrap_or(default)
    }

    pub fn flag(self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn float(self, name: &str, default: f64) -> f64 {
        self.optional_float(name).unwrap_or(default)
    }

    /// An attribute that must be positive; required if there is no default.
    pub fn positive(self, name: &str, default: Option<i64>) -> Result<usize> {
        let value = match default {
            Some(default) => self.int(name, default),
            None => self.required(name, Self::optional_int)?,
        };
        require!(value > 0, "{name} must be positive, not {value}");
        Ok(value as usize)
    }

    /// A string attribute that must be one of `choices`, the first of which is the default.
    pub fn choice(self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let text = self.optional_text(name).unwrap_or(choices[0]);
        let choice = choices.iter().copied().find(|&choice| choice == text);
        choice.ok_or_else(|| error!(InvalidModel, "{name} is {text:?}, not one of {choices:?}"))
    }

    /// An attribute that names an element type. 0 stands for none.
    pub fn dtype(self, name: &str, default: DType) -> Result<DType> {
        match self.int(name, 0) {
            0 => Ok(default),
            code => element_type(code),
        }
    }

    /// Sizes that older opsets give as an attribute and newer ones as an input.
    pub fn dims_from(self, name: &str, position: usize) -> Result<Option<Vec<Dim>>> {
        match self.ints(name) {
            Some(values) => Ok(Some(values.iter().map(|&value| value.into()).collect())),
            None => self.optional(position).map(Value::to_dims).transpose(),
        }
    }

    /// Integers that older opsets give as an attribute and newer ones as an input.
    pub fn ints_from(self, name: &str, position: usize) -> Result<Option<Vec<i64>>> {
        match self.ints(name) {
            Some(values) => Ok(Some(values.to_vec())),
            None => self.optional(position).map(Value::to_ints).transpose(),
        }
    }

    pub fn body(self, id: BodyId) -> &'a Body {
        &self.importer.model.bodies[id.0]
    }

    /// Runs a subgraph. After a graph break, the node must call this again in the next stage.
    pub fn run(self, body: BodyId, inputs: Vec<Item>) -> Result<Vec<Item>> {
        self.importer.run(body, inputs)
    }

    /// Runs the body of a loop for one trip.
    pub fn run_trip(self, body: BodyId, trip: Value<'a>, inputs: Vec<Item>) -> Result<Vec<Item>> {
        self.importer.trips.borrow_mut().push(trip);
        let outputs = self.run(body, inputs);
        self.importer.trips.borrow_mut().pop();
        outputs
    }

    /// The trip number of each loop around the node.
    pub fn trips(self) -> Vec<Value<'a>> {
        self.importer.trips.borrow().clone()
    }

    /// Tries one way to lower the node. If that fails or breaks the graph, another may be tried.
    pub fn speculate<T>(self, lower: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        self.tracer.check()?;
        let unfinished = self.importer.unfinished.borrow().clone();
        let lowered = lower().and_then(|lowered| self.tracer.check().map(|()| lowered));
        if let Err(cause) = &lowered {
            tracing::debug!("{} is lowered another way: {cause}", self.definition.origin);
            self.tracer.recover();
            self.importer.unfinished.replace(unfinished);
        }
        Ok(lowered.ok())
    }

    /// A size that has to be computed, and values that go with it. The graph breaks there, and
    /// `compute` is not called again once they are there. A node may ask only once.
    pub fn data_dependent_size(
        self,
        compute: impl FnOnce() -> (Value<'a>, Vec<Value<'a>>),
    ) -> Result<(Dim, Vec<Value<'a>>)> {
        let (size, values) = match self.saved().as_deref() {
            Some([size, values @ ..]) => (self.tensor(size), self.tensors(values)),
            _ => compute(),
        };
        self.tracer.check()?;
        if !size.is_readable() {
            return Err(
                self.graph_break_with([size].into_iter().chain(values).map(Item::from).collect())
            );
        }
        Ok((size.to_dim()?, values))
    }

    /// What `build` makes of the node's attributes, such as a host kernel with its tables. It is made
    /// once, and shared by all plans.
    pub fn cached<T: Send + Sync + 'static>(
        self,
        build: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let cache = &self.definition.cache;
        let cached = match cache.get() {
            Some(cached) => cached,
            None => {
                let built = build()?;
                self.tracer.check()?;
                cache.get_or_init(|| Arc::new(built))
            }
        };
        (cached.clone().downcast()).map_err(|_| error!(Internal, "a node has only one cache"))
    }

    /// The results of a host kernel that decides their shapes. The graph breaks there, and the next
    /// stage is guarded on those shapes as on any input's. A node may ask only once.
    pub fn call_unranked(
        self,
        kernel: Arc<dyn HostKernel>,
        inputs: &[Value<'a>],
        dtypes: &[DType],
    ) -> Result<Vec<Value<'a>>> {
        if let Some(results) = self.saved() {
            return Ok(self.tensors(&results));
        }
        let results = self.tracer.call_unranked(kernel, inputs, dtypes);
        self.tracer.check()?;
        Err(self.graph_break_with(results.into_iter().map(Item::from).collect()))
    }

    /// Keeps `state` for the next stage, in which the operator is called again.
    fn save(self, state: Vec<Item>) {
        let state = Item::Sequence(state.into());
        (self.importer.slots.borrow_mut()).insert(self.definition.saved, state);
    }

    /// What the node saved in an earlier stage.
    pub fn saved(self) -> Option<Vec<Item>> {
        match self.importer.slots.borrow().get(&self.definition.saved)? {
            Item::Sequence(state) => Some(state.to_vec()),
            _ => None,
        }
    }

    /// Saves `state` and gives the error that breaks the graph.
    pub fn graph_break_with(self, state: Vec<Item>) -> Error {
        self.save(state);
        self.tracer.graph_break()
    }
}
