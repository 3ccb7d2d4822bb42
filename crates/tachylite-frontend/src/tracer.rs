//! Symbolic tracing: each operation on a [`Value`] appends instructions to one shared module.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use tachylite_ir::{
    Argument, Builder, Constant, DType, Dim, Error, InputAxis, Module, Op, Origin, Result, Scalar,
    Shape, Stage, ValueId, ensure, error,
};

use crate::Value;
use crate::outline::{copy_into, needed};
use crate::shape_env::ShapeEnv;
use crate::symbolic::{Dependence, Known};

/// The most axes that a tensor may have. Many operators take time quadratic in the rank.
const MAX_RANK: usize = 64;

/// The most instructions in one stage, which bounds the time and memory that unrolling takes.
const MAX_INSTRUCTIONS: usize = 1 << 21;

/// A module under construction that many [`Value`]s share, and what is known about each of them.
pub struct Tracer<'a> {
    pub(crate) env: RefCell<ShapeEnv<'a>>,
    /// Indexed by [`ValueId`].
    pub(crate) dependences: RefCell<Vec<Dependence>>,
    pub(crate) known: RefCell<HashMap<ValueId, Known>>,
    pub(crate) dynamic_axes: RefCell<HashMap<ValueId, Vec<usize>>>,
    /// The [opaque](Value::opaque) values, whose instructions say nothing of their elements.
    pub(crate) opaque: RefCell<HashSet<ValueId>>,
    failure: RefCell<Option<Error>>,
    /// Whether the failure only means that the node needs data from a later stage.
    has_graph_break: Cell<bool>,
    /// Whether the present node has read elements that come from the caller.
    pub(crate) has_read_input: Cell<bool>,
    placeholder: ValueId,
}

/// Traces a function of some values of a module, without hints, and appends the instructions that its
/// result needs. The result is always a new instruction. A failure leaves the module as it was.
///
/// The function runs in a module of its own, so the cost does not grow with `module`.
pub fn trace_into(
    module: &mut Module,
    origin: &Origin,
    inputs: &[ValueId],
    function: impl for<'a> FnOnce(&'a Tracer<'a>, &[Value<'a>]) -> Result<Value<'a>>,
) -> Result<ValueId> {
    let tracer = Tracer::over(ShapeEnv::Unhinted(Module::new("")))?;
    let mut arguments = Vec::new();
    for &input in inputs {
        let (name, ty) = ("".into(), module.checked_type(input)?.clone());
        arguments.push(match &module[input].op {
            Op::Literal(constant) => tracer.constant(constant.clone()),
            _ => tracer.add(Op::Parameter { name, ty }, &[]),
        });
    }
    tracer.check()?;
    let result = function(&tracer, &arguments);
    let mut result = tracer.check().and(result)?;
    let ids = arguments.iter().map(|argument| argument.id);
    let mut copies: HashMap<_, _> = ids.zip(inputs.iter().copied()).collect();
    if copies.contains_key(&result.id) {
        result = result.apply(Op::Reshape(Shape(result.shape())));
    }
    let env = tracer.env.borrow();
    let values = needed(env.module(), &[result.id], |_| false);
    copy_into(module, &mut copies, env.module(), values, Some(origin))?;
    Ok(copies[&result.id])
}

impl<'a> Tracer<'a> {
    /// Starts a stage, whose [inputs](Tracer::input) give the hints that answer questions about sizes.
    pub fn new(name: &str) -> Result<Self> {
        Self::over(ShapeEnv::Hinted(Box::new(Builder::new(name))))
    }

    fn over(mut env: ShapeEnv<'a>) -> Result<Self> {
        let placeholder = env.add(Op::Literal(Scalar::from(0.0_f32).into()), &[])?;
        Ok(Self {
            env: RefCell::new(env),
            dependences: RefCell::new(vec![Dependence::Constants]),
            known: RefCell::default(),
            dynamic_axes: RefCell::default(),
            opaque: RefCell::default(),
            failure: RefCell::default(),
            has_graph_break: Cell::new(false),
            has_read_input: Cell::new(false),
            placeholder,
        })
    }

    /// The stage that gives these outputs, without the instructions that they do not need.
    pub fn finish(&self, outputs: &[ValueId]) -> Result<Stage> {
        self.check()?;
        let builder = std::mem::replace(self.env.borrow_mut().hinted()?, Builder::new(""));
        let mut stage = builder.finish(outputs)?;
        stage.module.remove_dead_code();
        Ok(stage)
    }

    /// Sets the origin of the instructions that follow, and returns the one before.
    pub fn set_origin(&self, origin: Option<Origin>) -> Option<Origin> {
        self.env.borrow_mut().hinted().ok()?.set_origin(origin)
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

    /// Fails in a way that only ends the stage: the node is traced again in the next one.
    pub fn graph_break(&'a self) -> Error {
        self.has_graph_break
            .set(self.has_graph_break.get() || self.check().is_ok());
        let error = error!(Unsupported, "a size depends on computed data");
        self.fail(error.clone());
        error
    }

    /// Whether elements that come from the caller were read since this was last asked.
    pub fn take_has_read_input(&self) -> bool {
        self.has_read_input.take()
    }

    /// Whether the failure is a [graph break](Tracer::graph_break).
    pub fn has_graph_break(&self) -> bool {
        self.has_graph_break.get()
    }

    /// Forgets the failure, so that another node or another approach can be tried.
    pub fn recover(&self) {
        self.failure.take();
        self.has_graph_break.set(false);
    }

    /// The result, or else `otherwise` with the error recorded.
    pub(crate) fn or_fail<T>(&'a self, result: Result<T>, otherwise: T) -> T {
        result.unwrap_or_else(|error| {
            self.fail(error);
            otherwise
        })
    }

    /// The handle of an instruction.
    pub fn value(&'a self, id: ValueId) -> Value<'a> {
        Value { tracer: self, id }
    }

    /// Notes the dependence of the instruction that `append` adds. The builder may keep one that
    /// it then refuses, so the table is brought up to date either way.
    fn record(&'a self, append: impl FnOnce(&mut ShapeEnv<'a>) -> Result<ValueId>) -> Value<'a> {
        let recorded = self.check().and_then(|()| {
            let mut env = self.env.borrow_mut();
            let appended = append(&mut env);
            let (module, mut dependences) = (env.module(), self.dependences.borrow_mut());
            dependences.resize(module.len(), Dependence::Data);
            let id = appended?;
            // Without hints nothing is unrolled, and only some operations limit the rank.
            if env.has_hints() {
                check_limits(module, id)?;
            }
            dependences[id.index()] = Dependence::of(module, id, &dependences);
            Ok(id)
        });
        self.value(self.or_fail(recorded, self.placeholder))
    }

    /// Adds the next parameter, shaped like `argument`.
    pub fn input(
        &'a self,
        name: &str,
        argument: &'a dyn Argument,
        axes: &[InputAxis],
    ) -> Value<'a> {
        self.record(|env| env.hinted()?.input(name, argument, axes))
    }

    /// Appends one primitive, whose inputs must fit it exactly.
    pub fn add(&'a self, op: impl Into<Op>, inputs: &[Value<'a>]) -> Value<'a> {
        let op = op.into();
        if inputs.iter().any(|input| input.dtype() == DType::String)
            && let Some(result) = self.add_on_strings(&op, inputs)
        {
            return result;
        }
        let inputs: Vec<_> = inputs.iter().map(|input| input.id).collect();
        self.record(|env| env.add(op, &inputs))
    }

    /// A literal.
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

    /// A broadcast 0.
    pub fn zeros(&'a self, dtype: DType, shape: &[Dim]) -> Value<'a> {
        self.number(dtype, 0.0).broadcast_to(shape)
    }
}

fn check_limits(module: &Module, last: ValueId) -> Result<()> {
    ensure!(
        module.len() <= MAX_INSTRUCTIONS,
        Unsupported,
        "the model needs more than {MAX_INSTRUCTIONS} instructions"
    );
    let mut results = module[last].ty.tensors().iter();
    results.try_for_each(|ty| check_rank(ty.rank()))
}

pub(crate) fn check_rank(rank: usize) -> Result<()> {
    ensure!(
        rank <= MAX_RANK,
        Unsupported,
        "a tensor is limited to {MAX_RANK} axes"
    );
    Ok(())
}
