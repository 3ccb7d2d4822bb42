//! The module under construction, and handles to its values.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::ops::{Bound, RangeBounds};

use tachylite_ir::{
    Argument, Builder, Constant, DType, Dim, Error, ErrorKind, InputAxis, Op, Origin, Result,
    Scalar, Shape, Stage, TensorType, ValueId, error,
};

use crate::symbolic::{Dependence, Known};

/// The most axes that a tensor may have. Many operators take time quadratic in the rank.
const MAX_RANK: usize = 64;

/// The most instructions in one stage, which bounds the time and memory that unrolling takes.
const MAX_INSTRUCTIONS: usize = 1 << 21;

/// A [`Builder`] that many [`Value`]s can share, and what is known about each of them.
pub struct Tracer<'a> {
    pub(crate) builder: RefCell<Builder<'a>>,
    /// Indexed by [`ValueId`].
    pub(crate) dependences: RefCell<Vec<Dependence>>,
    pub(crate) known: RefCell<HashMap<ValueId, Known>>,
    pub(crate) dynamic_axes: RefCell<HashMap<ValueId, Vec<usize>>>,
    /// The [opaque](Value::opaque) values, whose instructions say nothing of their elements.
    pub(crate) opaque: RefCell<HashSet<ValueId>>,
    failure: RefCell<Option<Error>>,
    /// Whether the failure only means that the node needs data from a later stage.
    waiting: Cell<bool>,
    /// Whether the present node has read elements that come from the caller.
    pub(crate) has_read_input: Cell<bool>,
    placeholder: ValueId,
}

/// A tensor of the module under construction.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub tracer: &'a Tracer<'a>,
    pub id: ValueId,
}

impl<'a> Tracer<'a> {
    pub fn new(name: &str) -> Result<Self> {
        let mut builder = Builder::new(name);
        let placeholder = builder.add(Op::Literal(Scalar::from(0.0_f32).into()), &[])?;
        Ok(Self {
            builder: RefCell::new(builder),
            dependences: RefCell::new(vec![Dependence::Constants]),
            known: RefCell::default(),
            dynamic_axes: RefCell::default(),
            opaque: RefCell::default(),
            failure: RefCell::default(),
            waiting: Cell::new(false),
            has_read_input: Cell::new(false),
            placeholder,
        })
    }

    pub fn finish(&self, outputs: &[ValueId]) -> Result<Stage> {
        self.check()?;
        self.builder.replace(Builder::new("")).finish(outputs)
    }

    pub fn set_origin(&self, origin: Option<Origin>) -> Option<Origin> {
        self.builder.borrow_mut().set_origin(origin)
    }

    /// Records an error, unless there is one already.
    pub fn fail(&'a self, error: Error) -> Value<'a> {
        self.failure.borrow_mut().get_or_insert(error);
        self.value(self.placeholder)
    }

    /// The first error so far.
    pub fn check(&self) -> Result<()> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    /// The error with which a node gives up until the next stage.
    pub fn graph_break(&'a self) -> Error {
        self.waiting.set(self.waiting.get() || self.check().is_ok());
        let error = error!(Unsupported, "a size depends on computed data");
        self.fail(error.clone());
        error
    }

    /// Whether elements that come from the caller were read since this was last asked.
    pub fn take_has_read_input(&self) -> bool {
        self.has_read_input.take()
    }

    pub fn has_graph_break(&self) -> bool {
        self.waiting.get()
    }

    /// Forgets the failure, so that another node or another approach can be tried.
    pub fn recover(&self) {
        self.failure.take();
        self.waiting.set(false);
    }

    fn settle<T>(&'a self, result: Result<T>, otherwise: T) -> T {
        result.unwrap_or_else(|error| {
            self.fail(error);
            otherwise
        })
    }

    pub fn value(&'a self, id: ValueId) -> Value<'a> {
        Value { tracer: self, id }
    }

    /// Notes the dependence of the instruction that `append` adds. The builder may keep one that
    /// it then refuses, so the table is brought up to date either way.
    fn record(&'a self, append: impl FnOnce(&mut Builder<'a>) -> Result<ValueId>) -> Value<'a> {
        if let Err(error) = self.check() {
            return self.fail(error);
        }
        let mut builder = self.builder.borrow_mut();
        let appended = append(&mut builder);
        let (module, mut dependences) = (builder.module(), self.dependences.borrow_mut());
        dependences.resize(module.len(), Dependence::Data);
        match appended {
            Err(error) => self.fail(error),
            Ok(_) if module.len() > MAX_INSTRUCTIONS => self.fail(error!(
                Unsupported,
                "the model needs more than {MAX_INSTRUCTIONS} instructions"
            )),
            Ok(id) if (module[id].ty.tensors().iter()).any(|ty| ty.rank() > MAX_RANK) => self.fail(
                error!(Unsupported, "a tensor is limited to {MAX_RANK} axes"),
            ),
            Ok(id) => {
                dependences[id.index()] = Dependence::of(module, id, &dependences);
                self.value(id)
            }
        }
    }

    pub fn input(
        &'a self,
        name: &str,
        argument: &'a dyn Argument,
        axes: &[InputAxis],
    ) -> Value<'a> {
        self.record(|builder| builder.input(name, argument, axes))
    }

    pub fn add(&'a self, op: impl Into<Op>, inputs: &[Value<'a>]) -> Value<'a> {
        let inputs: Vec<_> = inputs.iter().map(|input| input.id).collect();
        self.record(|builder| builder.add(op, &inputs))
    }

    pub fn constant(&'a self, constant: impl Into<Constant>) -> Value<'a> {
        self.add(Op::Literal(constant.into()), &[])
    }

    /// A number with no axes.
    pub fn number(&'a self, dtype: DType, value: f64) -> Value<'a> {
        self.constant(Scalar::from_f64(dtype, value))
    }

    /// The value of a dim, with no axes.
    pub fn size(&'a self, dtype: DType, dim: &Dim) -> Value<'a> {
        match self.resolve(dim).as_constant() {
            Some(value) => self.constant(Scalar::from_i64(dtype, value)),
            None => self.add(Op::DimValue(dim.clone()), &[]).cast(dtype),
        }
    }

    /// The vector 0, 1, 2, ...
    pub fn iota(&'a self, dtype: DType, length: impl Into<Dim>) -> Value<'a> {
        let length = length.into();
        self.add(Op::Iota { dtype, length }, &[])
    }

    pub fn zeros(&'a self, dtype: DType, shape: &[Dim]) -> Value<'a> {
        self.number(dtype, 0.0).broadcast_to(shape)
    }

    pub fn resolve(&self, dim: &Dim) -> Dim {
        self.builder.borrow().resolve(dim)
    }

    /// Whether two dims are equal. The answer becomes a guard.
    pub fn equal(&'a self, left: impl Into<Dim>, right: impl Into<Dim>) -> bool {
        let answer = (self.builder.borrow_mut()).equal(&left.into(), &right.into());
        self.settle(answer, false)
    }

    /// Whether `left < right`. The answer becomes a guard.
    pub fn less(&'a self, left: impl Into<Dim>, right: impl Into<Dim>) -> bool {
        let answer = self.builder.borrow_mut().less(&left.into(), &right.into());
        self.settle(answer, false)
    }

    /// The dim's value, which is compiled in.
    pub fn pin(&'a self, dim: &Dim) -> i64 {
        let value = self.builder.borrow_mut().pin(dim);
        self.settle(value, 0)
    }

    /// Dims as the user would see them for the present inputs.
    pub fn shape_at_hints(&self, dims: &[Dim]) -> Shape {
        dims.iter().map(|dim| self.at_hints(dim)).collect()
    }

    /// The same for one dim.
    pub fn at_hints(&self, dim: &Dim) -> Dim {
        self.builder.borrow().at_hints(dim)
    }

    /// An error about sizes that do not fit. If some come from the caller, so does the fault.
    pub fn shape_error(&self, sizes: &[&Dim], message: impl std::fmt::Display) -> Error {
        let is_fixed = |dim: &&Dim| self.resolve(dim).as_constant().is_some();
        match sizes.iter().all(is_fixed) {
            true => Error::new(ErrorKind::InvalidModel, message),
            false => Error::new(ErrorKind::InvalidInput, message),
        }
    }

    /// Fails unless two dims are equal.
    pub fn require_equal(&'a self, left: &Dim, right: &Dim, message: impl FnOnce() -> String) {
        if !self.equal(left, right) {
            self.fail(self.shape_error(&[left, right], message()));
        }
    }

    /// Fails if a size exceeds a limit.
    pub fn require_at_most(
        &'a self,
        size: &Dim,
        limit: &Dim,
        message: impl FnOnce() -> String,
    ) -> Result<()> {
        match self.less(limit, size) {
            true => Err(self.shape_error(&[size, limit], message())),
            false => Ok(()),
        }
    }
}

impl<'a> Value<'a> {
    pub fn ty(self) -> TensorType {
        self.tracer.builder.borrow().module().ty(self.id).clone()
    }

    pub fn dtype(self) -> DType {
        self.tracer.builder.borrow().module().ty(self.id).dtype
    }

    pub fn rank(self) -> usize {
        self.tracer.builder.borrow().module().ty(self.id).rank()
    }

    pub fn shape(self) -> Vec<Dim> {
        self.ty().shape.0
    }

    pub fn count(self) -> Dim {
        self.ty().shape.count()
    }

    pub fn dim(self, axis: usize) -> Dim {
        self.shape().get(axis).cloned().unwrap_or_else(|| {
            (self.tracer).fail(error!(InvalidModel, "{self} has too few axes"));
            Dim::ONE
        })
    }

    /// The sizes of those of the axes that exist.
    pub fn dims(self, axes: impl RangeBounds<usize>) -> Vec<Dim> {
        let axes: (Bound<_>, Bound<_>) = (axes.start_bound().cloned(), axes.end_bound().cloned());
        let sizes = self.shape().into_iter().enumerate();
        (sizes.filter_map(|(axis, size)| axes.contains(&axis).then_some(size))).collect()
    }

    /// The sizes of a tensor that must have exactly `RANK` axes.
    pub fn sizes<const RANK: usize>(self) -> Result<[Dim; RANK]> {
        (self.shape().try_into())
            .map_err(|_| error!(InvalidModel, "{self} should have {RANK} axes"))
    }

    /// Makes each size that comes to 0 the constant 0, as an input's is, and guards that the others
    /// are positive. Operators can then tell an empty axis by its form.
    pub fn specialize_empty_axes(self) {
        for size in self.shape() {
            if size.as_symbol().is_none() && !self.tracer.less(0, &size) {
                self.tracer.pin(&size);
            }
        }
    }

    pub fn last_axis(self) -> usize {
        self.rank().saturating_sub(1)
    }

    /// The operator and inputs of the value's instruction, unless the value is opaque.
    pub(crate) fn definition(self) -> Option<(Op, Vec<Self>)> {
        let builder = self.tracer.builder.borrow();
        let instruction = &builder.module()[self.id];
        let inputs = instruction.inputs.iter().map(|&id| self.tracer.value(id));
        let is_opaque = self.tracer.opaque.borrow().contains(&self.id);
        (!is_opaque).then(|| (instruction.op.clone(), inputs.collect()))
    }

    /// The operator and inputs that made the elements, whatever reshapes and broadcasts came after.
    pub fn producer(mut self) -> Option<(Op, Vec<Self>)> {
        loop {
            match self.definition()? {
                (Op::Reshape(_) | Op::Broadcast(_), inputs) => self = inputs[0],
                maker => return Some(maker),
            }
        }
    }

    /// What this value is a broadcast of, or else the value.
    pub fn broadcast_source(self) -> Self {
        let builder = self.tracer.builder.borrow();
        match &builder.module()[self.id] {
            broadcast if matches!(broadcast.op, Op::Broadcast(_)) => {
                self.tracer.value(broadcast.inputs[0])
            }
            _ => self,
        }
    }

    /// Appends an instruction whose only input is this value.
    pub fn apply(self, op: impl Into<Op>) -> Value<'a> {
        self.tracer.add(op, &[self])
    }
}

/// Prints the type, with the sizes of the present inputs.
impl std::fmt::Display for Value<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "{}{}",
            self.dtype(),
            self.tracer.shape_at_hints(&self.shape())
        )
    }
}
