//! Handles to the tensors of a module, and their types.

use std::ops::{Bound, RangeBounds};

use tachylite_ir::{DType, Dim, Op, Result, TensorType, ValueId, error};

use crate::Tracer;
use crate::tracer::check_rank;

/// A tensor of the module under construction.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    /// What builds the module.
    pub tracer: &'a Tracer<'a>,
    /// The instruction that gives the tensor.
    pub id: ValueId,
}

impl<'a> Value<'a> {
    /// The element type and the shape.
    pub fn ty(self) -> TensorType {
        self.tracer.env.borrow().module().ty(self.id).clone()
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.tracer.env.borrow().module().ty(self.id).dtype
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.tracer.env.borrow().module().ty(self.id).rank()
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<Dim> {
        self.ty().shape.0
    }

    /// The number of elements.
    pub fn count(self) -> Dim {
        self.ty().shape.count()
    }

    /// The size of an axis. Fails, and gives 1, if there is no such axis.
    pub fn dim(self, axis: usize) -> Dim {
        let size = self
            .tracer
            .env
            .borrow()
            .module()
            .ty(self.id)
            .shape
            .get(axis)
            .cloned();
        size.unwrap_or_else(|| {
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

    /// The last axis, or 0 if there is none.
    pub fn last_axis(self) -> usize {
        self.rank().saturating_sub(1)
    }

    /// Fails if there are too many axes for an operation that goes through them one by one. With hints
    /// no tensor has that many.
    pub fn require_limited_rank(self) -> Result<Self> {
        check_rank(self.rank()).map(|()| self)
    }

    /// Fails unless the elements are floats.
    pub fn require_float(self) -> Result<Self> {
        require!(self.dtype().is_float(), "takes floats, not {self}");
        Ok(self)
    }

    /// Fails unless this tensor, which the message calls `name`, has exactly the given shape.
    pub fn require_shape(self, name: &str, shape: &[Dim]) {
        let tracer = self.tracer;
        let message = || {
            let shape = tracer.shape_at_hints(shape);
            format!("the {name} {self} should have the shape {shape}")
        };
        tracer.require_equal(&self.rank().into(), &shape.len().into(), message);
        for (size, wanted) in self.shape().iter().zip(shape) {
            tracer.require_equal(size, wanted, message);
        }
    }

    /// Fails unless the elements have the type of another tensor's.
    pub fn require_dtype_of(self, other: Self) -> Result<Self> {
        require!(
            self.dtype() == other.dtype(),
            "the element types of {other} and {self} differ"
        );
        Ok(self)
    }

    /// The operator and inputs of the value's instruction, unless the value is opaque.
    pub(crate) fn definition(self) -> Option<(Op, Vec<Self>)> {
        let env = self.tracer.env.borrow();
        let instruction = &env.module()[self.id];
        let inputs = instruction.inputs.iter().map(|&id| self.tracer.value(id));
        let is_opaque = self.tracer.opaque.borrow().contains(&self.id);
        (!is_opaque).then(|| (instruction.op.clone(), inputs.collect()))
    }

    /// The operator and inputs that made the elements, whatever reshapes and broadcasts came after.
    pub fn producer(mut self) -> Option<(Op, Vec<Self>)> {
        loop {
            match self.definition()? {
                (Op::Reshape(_) | Op::Broadcast(_), inputs) => self = inputs[0],
                producer => return Some(producer),
            }
        }
    }

    /// What this value is a broadcast of, or else the value.
    pub fn broadcast_source(self) -> Self {
        let env = self.tracer.env.borrow();
        match &env.module()[self.id] {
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
