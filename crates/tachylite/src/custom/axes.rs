//! Symbolic dims as a user's code sees them: as named axes.
//!
//! That code cannot add guards. So where it fails, guards are added for it, and it is asked again.

use tachylite_frontend::{Tracer, Value};
use tachylite_ir::{DType, Dim, Result};

use super::without_panic;
use crate::Extent;

/// The type of a tensor that a custom operator takes or gives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The axes. Those with one name have one size.
    pub shape: Vec<Extent>,
}

impl Type {
    /// The type of a tensor with these axes.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = Extent>) -> Self {
        let shape = shape.into_iter().collect();
        Self { dtype, shape }
    }

    /// The type of an output whose shape is known only once it has been computed.
    pub fn of_any_shape(dtype: DType) -> Self {
        Self::new(dtype, [Extent::Unknown])
    }
}

/// The distinct dims that have been given names.
#[derive(Default)]
pub(super) struct Axes(Vec<Dim>);

impl Axes {
    fn type_of(&mut self, value: &Value) -> Type {
        let extent = |dim: Dim| {
            let dim = value.tracer.resolve(&dim);
            if let Some(size) = dim.as_constant() {
                return Extent::Fixed(size as usize);
            }
            let name = dim.to_string();
            if !self.0.contains(&dim) {
                self.0.push(dim);
            }
            Extent::Named(name)
        };
        Type::new(value.dtype(), value.shape().into_iter().map(extent))
    }

    /// `None` unless the size is fixed, or that of an input's axis.
    pub fn dim(&self, extent: &Extent) -> Option<Dim> {
        match extent {
            Extent::Fixed(size) => Some((*size).into()),
            Extent::Named(name) => self.0.iter().find(|dim| dim.to_string() == *name).cloned(),
            Extent::Unknown => None,
        }
    }

    /// Calls `attempt` with the types of the inputs until it succeeds: as they are, then with one name for
    /// the axes that have one size in this run, and then with those sizes.
    pub fn attempt<'a, T>(
        tracer: &'a Tracer<'a>,
        inputs: &[Value<'a>],
        attempt: impl Fn(&[Type]) -> Result<T>,
    ) -> Result<(Self, T)> {
        let unify = |dims: &[Dim]| {
            for (position, dim) in dims.iter().enumerate() {
                let is_alike = |other: &&Dim| tracer.at_hints(other) == tracer.at_hints(dim);
                if let Some(earlier) = dims[..position].iter().find(is_alike) {
                    tracer.equal(earlier, dim);
                }
            }
        };
        let pin = |dims: &[Dim]| dims.iter().for_each(|dim| _ = tracer.pin(dim));
        let mut guards = [&unify as &dyn Fn(&[Dim]), &pin].into_iter();
        loop {
            let mut axes = Self::default();
            let types = Vec::from_iter(inputs.iter().map(|input| axes.type_of(input)));
            match (without_panic(|| attempt(&types)), guards.next()) {
                (Err(_), Some(guard)) if !axes.0.is_empty() => guard(&axes.0),
                (outcome, _) => return Ok((axes, outcome?)),
            }
        }
    }
}
