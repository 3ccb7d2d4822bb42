//! Run-time checks: the one way in which a kernel can fail.
//!
//! Every other operator gives some result for any data, and touches only its own memory. A source
//! puts a check in front of one whose result would be meaningless, such as a gather at the user's
//! indices, and leaves it out where it has computed the indices itself.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, flop_per_element};
use super::infer::exactly;
use crate::{DType, Dim, Error, Result, Sizes, ensure, error};

/// The same integers. The run fails if one that its results depend on does not pass.
pub const CHECK: Definition<Check> = Definition {
    name: "check",
    attributes: |visit| {
        Ok(Check {
            subject: visit.positional(|check| &check.subject)?,
            allowed: visit.positional(|check| &check.allowed)?,
            complaint: visit.optional("complaint", None, |check| &check.complaint)?,
        })
    },
    infer: |check, inputs| {
        let [input] = exactly(inputs)?;
        check.takes(input.dtype)?;
        Ok(input.clone().into())
    },
    kind: OpKind::Elementwise,
    // Not pointwise, so that a later slice does not excuse the elements that it drops.
    access: Access::General,
    // A constant that fails a check is an error only if the check is ever run.
    folding: Folding::Never,
    half_precision: |_| HalfPrecision::Never,
    flops: flop_per_element,
};

/// What every element of a tensor of integers must be.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Check {
    /// What an element is, for the message: `index`, `divisor`.
    pub subject: Arc<str>,
    /// The values that pass.
    pub allowed: Allowed,
    /// What the message says of a value that fails, where the bounds would not explain it.
    pub complaint: Option<Arc<str>>,
}

/// The values that pass a [`Check`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Allowed {
    /// The `i32`s or `i64`s from one bound to the other, both included.
    Range(RangeInclusive<Dim>),
    /// Integers of any type but 0.
    NonZero,
}

/// A [`Check`] at actual sizes.
#[derive(Clone, Debug)]
pub struct BoundCheck {
    check: Check,
    /// `None` for [`Allowed::NonZero`].
    range: Option<RangeInclusive<i64>>,
}

impl Check {
    /// Lets the given values pass.
    pub fn new(subject: &str, allowed: Allowed) -> Self {
        Self {
            subject: subject.into(),
            allowed,
            complaint: None,
        }
    }

    /// For indices into an axis of this size, of which the negative ones count from its end.
    pub fn index(size: &Dim) -> Self {
        Self::new("index", Allowed::Range(-size..=size - 1))
    }

    /// For the right operand of an integer division.
    pub fn divisor() -> Self {
        Self::new("divisor", Allowed::NonZero)
    }

    /// Evaluates the bounds.
    pub fn bind(&self, sizes: &Sizes) -> Result<BoundCheck> {
        let range = match &self.allowed {
            Allowed::Range(range) => {
                Some(range.start().evaluate(sizes)?..=range.end().evaluate(sizes)?)
            }
            Allowed::NonZero => None,
        };
        let check = self.clone();
        Ok(BoundCheck { check, range })
    }

    /// This check with its bounds replaced.
    #[must_use]
    pub fn map_dims(&self, map: &dyn Fn(&Dim) -> Dim) -> Self {
        CHECK.map_dims(self, map)
    }

    /// Fails unless elements of this type can be checked.
    pub(crate) fn takes(&self, dtype: DType) -> Result<()> {
        let (fits, types) = match self.allowed {
            Allowed::Range(_) => (matches!(dtype, DType::I32 | DType::I64), "i32 or i64"),
            Allowed::NonZero => (dtype.is_integer(), "an integer"),
        };
        let subject = self.subject.escape_debug();
        ensure!(fits, InvalidModel, "the {subject} is {dtype}, not {types}");
        Ok(())
    }
}

impl BoundCheck {
    /// Whether a value passes.
    #[inline]
    pub fn admits(&self, value: i64) -> bool {
        self.test()(value)
    }

    /// [`Self::admits`] as a function without branches, for a loop that is to use vectors.
    #[inline]
    pub fn test(&self) -> impl Fn(i64) -> bool + Copy + use<> {
        let admits_zero = self.range.is_some();
        let (low, high) = (self.range.clone().unwrap_or(i64::MIN..=i64::MAX)).into_inner();
        move |value| (low <= value) & (value <= high) & (admits_zero | (value != 0))
    }

    /// The error of a run in which this value does not pass.
    pub fn fault(&self, value: i64) -> Error {
        let subject = self.check.subject.escape_debug();
        let complaint = match (&self.check.complaint, &self.range) {
            (Some(complaint), _) => complaint.escape_debug().to_string(),
            (None, None) => return error!(InvalidInput, "the {subject} is {value}"),
            (None, Some(range)) => match range.clone().into_inner() {
                (low, i64::MAX) => format!("is less than {low}"),
                (low, high) if low > high => "is outside an empty range".to_owned(),
                (low, high) => format!("is outside the range [{low}, {high}]"),
            },
        };
        error!(InvalidInput, "the {subject} {value} {complaint}")
    }
}
