//! Reading a value's elements while tracing.
//!
//! That works for whatever follows from constants, sizes and inputs. Anything else is a
//! [graph break](Tracer::graph_break): in the next stage the value is a parameter, and can be read.

use tachylite_ir::{Constant, DType, Dim, Op, Result, Scalar, Tensor, ValueId, ensure, error};

use crate::symbolic::{Dependence, is_trackable};
use crate::{Tracer, Value};

/// The most elements that an operator may read as sizes or settings.
const MAX_READ: i64 = 1 << 20;

/// The most operators in a lazy constant that crosses into another stage.
const MAX_LAZY_STEPS: usize = 64;

impl<'a> Tracer<'a> {
    /// A vector of the dims' values.
    pub fn vector(&'a self, dtype: DType, dims: &[Dim]) -> Value<'a> {
        let constants = dims.iter().map(|dim| self.resolve(dim).as_constant());
        if let Some(constants) = constants.collect::<Option<Vec<_>>>() {
            return self.constant(Tensor::vector(constants)).cast(dtype);
        }
        let elements: Vec<_> = dims.iter().map(|dim| self.size(dtype, dim)).collect();
        self.stack(&elements, 0)
    }

    fn lazy_constant(&self, value: ValueId, steps_left: &mut usize) -> Option<Constant> {
        *steps_left = steps_left.checked_sub(1)?;
        let instruction = self.env.borrow().module()[value].clone();
        if let Op::Literal(constant) = instruction.op {
            return Some(constant);
        }
        if let Op::Check(_) = instruction.op {
            return None;
        }
        let inputs = instruction.inputs.iter();
        let inputs = inputs.map(|&input| self.lazy_constant(input, steps_left));
        Constant::lazy(instruction.op, inputs.collect::<Option<_>>()?).ok()
    }
}

impl<'a> Value<'a> {
    /// What it takes to know the elements.
    pub fn dependence(self) -> Dependence {
        self.tracer.dependences.borrow()[self.id.index()]
    }

    pub(crate) fn is_parameter(self) -> bool {
        let env = self.tracer.env.borrow();
        matches!(env.module()[self.id].op, Op::Parameter { .. })
    }

    /// Whether the elements can be read without a graph break.
    pub fn is_readable(self) -> bool {
        self.dependence() < Dependence::Data || self.is_parameter()
    }

    fn prepare_to_read(self) -> Result<()> {
        self.tracer.check()?;
        require!(self.dtype() != DType::String, "takes numbers, not {self}");
        if !self.is_readable() {
            return Err(self.tracer.graph_break());
        }
        if self.dependence() > Dependence::Sizes {
            self.tracer.has_read_input.set(true);
        }
        ensure!(
            self.tracer.pin(&self.count()) <= MAX_READ,
            Unsupported,
            "{self} is too large to be read while compiling"
        );
        Ok(())
    }

    /// The exact elements, which the plan will be guarded on.
    pub fn contents(self) -> Result<Tensor> {
        self.prepare_to_read()?;
        match self.is_parameter() {
            true => self
                .tracer
                .env
                .borrow_mut()
                .hinted()?
                .input_contents(self.id),
            false => self.tracer.pinned(self.id),
        }
    }

    /// The elements as sizes, which stay symbolic where they can.
    pub fn to_dims(self) -> Result<Vec<Dim>> {
        self.prepare_to_read()?;
        let dims = match self.is_parameter() {
            true => self
                .tracer
                .env
                .borrow_mut()
                .hinted()?
                .input_extents(self.id)?,
            false => self.tracer.know(self.id)?.dims(),
        };
        Ok(dims.iter().map(|dim| self.tracer.resolve(dim)).collect())
    }

    /// The exact elements as integers.
    pub fn to_ints(self) -> Result<Vec<i64>> {
        Ok(Scalar::elements_of(&self.contents()?)
            .map(Scalar::to_i64)
            .collect())
    }

    /// The exact elements as floats.
    pub fn to_floats(self) -> Result<Vec<f64>> {
        Ok(self.contents()?.to_f64_vec())
    }

    fn only<T>(self, elements: impl IntoIterator<Item = T>) -> Result<T> {
        let elements: Result<[T; 1], _> = Vec::from_iter(elements).try_into();
        let [element] = elements.map_err(|_| error!(InvalidModel, "{self} is not one value"))?;
        Ok(element)
    }

    /// The only element, as a size.
    pub fn to_dim(self) -> Result<Dim> {
        self.only(self.to_dims()?)
    }

    /// The only element, exactly.
    pub fn to_scalar(self) -> Result<Scalar> {
        self.only(Scalar::elements_of(&self.contents()?))
    }

    /// The only element, as an integer.
    pub fn to_int(self) -> Result<i64> {
        self.to_scalar().map(Scalar::to_i64)
    }

    /// The same value, written directly in terms of dims if it follows from them. This frees it
    /// from the shape that it was picked out of, so that a constant size is seen to be constant.
    pub fn rematerialized(self) -> Result<Self> {
        if self.dependence() != Dependence::Sizes {
            return Ok(self);
        }
        let elements = self.tracer.vector(self.dtype(), &self.to_dims()?);
        Ok(elements.reshape(&self.shape()))
    }

    /// The value as one literal if it is constant, however it was made. Passes fold only what is
    /// sure to pay, and would leave a weight that takes padding or sums to be made at every run.
    pub fn folded(self) -> Self {
        self.as_constant()
            .map_or(self, |constant| self.tracer.constant(constant))
    }

    /// Whether the value is a small constant, all of whose elements are 0.
    pub fn is_zero(self) -> bool {
        let is_small = self
            .count()
            .as_constant()
            .is_some_and(|count| count <= MAX_READ);
        let elements =
            (self.dependence() == Dependence::Constants && is_small).then(|| self.to_floats());
        matches!(elements, Some(Ok(elements)) if elements.iter().all(|&element| element == 0.0))
    }

    /// The value as a constant, if it is one and not too involved.
    pub fn as_constant(self) -> Option<Constant> {
        if self.dependence() != Dependence::Constants {
            return None;
        }
        let small = is_trackable(&self.ty()).then(|| self.tracer.pinned(self.id).ok());
        (small.flatten().map(Constant::from))
            .or_else(|| self.tracer.lazy_constant(self.id, &mut { MAX_LAZY_STEPS }))
    }
}
