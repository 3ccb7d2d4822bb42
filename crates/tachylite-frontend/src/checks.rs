//! Refusing bad data at run time.
//!
//! Each method of a value gives the same integers. A run fails, naming the node, if one that is
//! used through that result does not pass; a check whose result is unused is dead code.

use tachylite_ir::{Allowed, Check, DType, Dim, Op, Result, Sizes, error};

use crate::{Tracer, Value};

impl<'a> Tracer<'a> {
    /// Fails unless a dim passes a check, and guards the plan on that.
    pub fn guard(&'a self, check: &Check, dim: &Dim) -> Result<()> {
        let passes = match &check.allowed {
            Allowed::Range(range) => !self.less(dim, range.start()) && !self.less(range.end(), dim),
            Allowed::NonZero => !self.equal(dim, 0),
        };
        if passes {
            return Ok(());
        }
        let actual = check.map_dims(&|bound| self.pin(bound).into());
        Err(actual.bind(&Sizes::default())?.fault(self.pin(dim)))
    }
}

impl Value<'_> {
    /// These integers, each of which must pass a check.
    pub fn checked(self, check: Check) -> Self {
        // Settled here, a constant stays one that later nodes can fold.
        let check = check.map_dims(&|dim| self.tracer.resolve(dim));
        let constant = self
            .broadcast_source()
            .as_constant()
            .filter(|_| self.dtype().is_integer());
        match constant.is_some_and(|constant| tachylite_ref::always_passes(&constant, &check)) {
            true => self,
            false => self.apply(Op::Check(check)),
        }
    }

    /// These integers as `i64`s, which must lie from `low` to `high`, both included.
    pub fn between(self, subject: &str, low: impl Into<Dim>, high: impl Into<Dim>) -> Self {
        let allowed = Allowed::Range(low.into()..=high.into());
        self.cast(DType::I64).checked(Check::new(subject, allowed))
    }

    /// These `i32`s or `i64`s, which must index an axis of this size from its start or its end.
    pub fn indices_into(self, size: &Dim) -> Self {
        if !matches!(self.dtype(), DType::I32 | DType::I64) {
            return (self.tracer).fail(error!(
                InvalidModel,
                "the indices are {self}, not i32 or i64"
            ));
        }
        self.checked(Check::index(size))
    }

    /// These numbers, which must not be 0 if they are integers and there is anything to divide.
    pub fn as_divisor_of(self, dividend: Self) -> Self {
        match self.dtype().is_integer() && dividend.count() != 0 {
            true => self.checked(Check::divisor()),
            false => self,
        }
    }

    /// These positions, which were chosen from an axis of this size and so need it to have one. With
    /// hints an empty axis is the constant 0, which the caller refuses. Without, the run must fail.
    pub(crate) fn unless_axis_is_empty(self, size: &Dim, complaint: &str) -> Self {
        if self.tracer.has_hints() || self.tracer.less_or(0, size, false) || *size == 0 {
            return self;
        }
        self.clamp(0, size).checked(Check {
            complaint: Some(complaint.into()),
            ..Check::new("axis of size", Allowed::Range(Dim::ZERO..=size - 1))
        })
    }
}
