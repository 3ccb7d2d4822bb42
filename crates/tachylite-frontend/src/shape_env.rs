//! Questions about sizes, with hints or without.
//!
//! With hints, as in `torch.compile`'s `ShapeEnv`, every question has an answer, which becomes a guard.
//! Without them the module must be right for all sizes, so only the form of a dim counts. Dims that are
//! written differently are then taken to differ, and a comparison that the form leaves open is an error.

use std::fmt::Display;

use tachylite_ir::{
    Builder, Dim, Error, ErrorKind, Module, Op, Result, Shape, ValueId, bail, error,
};

use crate::Tracer;

/// The module under construction, with what is known of its symbols.
pub(crate) enum ShapeEnv<'a> {
    Hinted(Box<Builder<'a>>),
    Unhinted(Module),
}

impl<'a> ShapeEnv<'a> {
    pub fn module(&self) -> &Module {
        match self {
            Self::Hinted(builder) => builder.module(),
            Self::Unhinted(module) => module,
        }
    }

    pub fn add(&mut self, op: Op, inputs: &[ValueId]) -> Result<ValueId> {
        match self {
            Self::Hinted(builder) => builder.add(op, inputs),
            Self::Unhinted(module) => module.add(op, inputs),
        }
    }

    pub fn has_hints(&self) -> bool {
        matches!(self, Self::Hinted(_))
    }

    /// The builder, for what takes actual inputs.
    pub fn hinted(&mut self) -> Result<&mut Builder<'a>> {
        match self {
            Self::Hinted(builder) => Ok(builder),
            Self::Unhinted(_) => bail!(Unsupported, "the inputs are not known yet"),
        }
    }

    /// Whether `left < right`, if that can be told.
    fn less(&mut self, left: &Dim, right: &Dim) -> Result<Option<bool>> {
        Ok(match self {
            Self::Hinted(builder) => Some(builder.less(left, right)?),
            Self::Unhinted(_) if (left - right).is_never_negative() => Some(false),
            Self::Unhinted(_) => (right - left - 1).is_never_negative().then_some(true),
        })
    }
}

impl<'a> Tracer<'a> {
    pub(crate) fn has_hints(&self) -> bool {
        self.env.borrow().has_hints()
    }

    /// The dim without the symbols that equalities have eliminated.
    pub fn resolve(&self, dim: &Dim) -> Dim {
        match &*self.env.borrow() {
            ShapeEnv::Hinted(builder) => builder.resolve(dim),
            ShapeEnv::Unhinted(_) => dim.clone(),
        }
    }

    /// Whether two dims are equal. Without hints, `false` only means that they need not be, so what
    /// follows from it must be an error, or right either way.
    pub fn equal(&'a self, left: impl Into<Dim>, right: impl Into<Dim>) -> bool {
        let answer = match &mut *self.env.borrow_mut() {
            ShapeEnv::Hinted(builder) => builder.equal(&left.into(), &right.into()),
            ShapeEnv::Unhinted(_) => Ok(left.into() == right.into()),
        };
        self.or_fail(answer, false)
    }

    /// Whether `left < right`. Fails if that cannot be told.
    pub fn less(&'a self, left: impl Into<Dim>, right: impl Into<Dim>) -> bool {
        let (left, right) = (left.into(), right.into());
        let unknown = || {
            error!(
                InvalidModel,
                "cannot tell whether the size {left} is less than {right}"
            )
        };
        let answer = self.env.borrow_mut().less(&left, &right);
        self.or_fail(answer.and_then(|answer| answer.ok_or_else(unknown)), false)
    }

    /// Whether `left < right`, or `default` if that cannot be told. What follows from `default` must
    /// be right either way.
    pub fn less_or(&'a self, left: impl Into<Dim>, right: impl Into<Dim>, default: bool) -> bool {
        let answer = self.env.borrow_mut().less(&left.into(), &right.into());
        self.or_fail(answer, Some(false)).unwrap_or(default)
    }

    /// The dim's value, which is compiled in. Without hints it must be a constant.
    pub fn pin(&'a self, dim: &Dim) -> i64 {
        let value = match &mut *self.env.borrow_mut() {
            ShapeEnv::Hinted(builder) => builder.pin(dim),
            ShapeEnv::Unhinted(_) => (dim.as_constant())
                .ok_or_else(|| error!(InvalidModel, "the size {dim} is not fixed")),
        };
        self.or_fail(value, 0)
    }

    /// A dim as the user would see it for the present inputs, for messages. Adds no guard.
    pub fn at_hints(&self, dim: &Dim) -> Dim {
        match &*self.env.borrow() {
            ShapeEnv::Hinted(builder) => builder.at_hints(dim),
            ShapeEnv::Unhinted(_) => dim.clone(),
        }
    }

    /// The same for a shape.
    pub fn shape_at_hints(&self, dims: &[Dim]) -> Shape {
        dims.iter().map(|dim| self.at_hints(dim)).collect()
    }

    /// An error about sizes that do not fit. If some come from the caller's inputs, so does the fault.
    pub fn shape_error(&self, sizes: &[&Dim], message: impl Display) -> Error {
        let is_symbolic = |dim: &&Dim| self.resolve(dim).as_constant().is_none();
        match self.has_hints() && sizes.iter().any(is_symbolic) {
            true => Error::new(ErrorKind::InvalidInput, message),
            false => Error::new(ErrorKind::InvalidModel, message),
        }
    }

    /// Fails unless two dims are equal.
    pub fn require_equal(&'a self, left: &Dim, right: &Dim, message: impl FnOnce() -> String) {
        if !self.equal(left, right) {
            self.fail(self.shape_error(&[left, right], message()));
        }
    }

    /// Fails unless a size is a multiple of another.
    pub fn require_multiple(
        &'a self,
        size: &Dim,
        factor: impl Into<Dim>,
        message: impl FnOnce() -> String,
    ) {
        let factor = factor.into();
        self.require_equal(&(size.div_floor(&factor) * factor), size, message);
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
