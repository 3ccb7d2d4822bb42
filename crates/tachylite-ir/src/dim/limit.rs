//! The limit on how long a dim may grow.
//!
//! A product of n sums has 2ⁿ terms, and squaring doubles the factors. Arithmetic cannot fail, so a
//! result past the limit is a dim that stands for no size, as NaN stands for no number: whatever is
//! computed from it is the same again, no tensor may have it, and it cannot be evaluated.

use super::{Atom, Dim, Form, Term};
use crate::{Error, Result, error};

/// The most terms and factors in a dim, those inside its quotients and extrema included. The number of
/// elements of a padded volume has some hundreds.
pub(super) const MAX_PARTS: usize = 1 << 16;

/// The most factors in a term, and the most levels of quotients and extrema.
const MAX_DEGREE: usize = 256;

impl Dim {
    pub(super) const TOO_LONG: Self = Self(Form::TooLong);

    pub(super) fn is_too_long(&self) -> bool {
        matches!(self.0, Form::TooLong)
    }

    /// Fails if the arithmetic that gave the dim passed the limit.
    pub(crate) fn check_length(&self) -> Result<()> {
        match self.is_too_long() {
            true => Err(too_long()),
            false => Ok(()),
        }
    }

    /// Fails if the product of some dims would pass the limit. Only long ones need multiplying to tell.
    pub(crate) fn check_product<'a>(dims: impl Iterator<Item = &'a Self> + Clone) -> Result<()> {
        let sum = dims.clone().map(Self::parts).fold(0, usize::saturating_add);
        let terms = dims.clone().map(|dim| dim.terms().len());
        match sum <= MAX_DEGREE && terms.fold(sum, usize::saturating_mul) <= MAX_PARTS {
            true => Ok(()),
            false => dims.product::<Self>().check_length(),
        }
    }

    /// The number of terms and factors, at all levels.
    pub(crate) fn parts(&self) -> usize {
        match &self.0 {
            Form::Constant(_) => 1,
            Form::Sum(terms) => parts(terms, 0),
            Form::TooLong => MAX_PARTS + 1,
        }
    }

    /// The dim of terms in canonical form, if they are within the limit.
    pub(super) fn limited(terms: Vec<Term>) -> Self {
        match parts(&terms, 0) <= MAX_PARTS {
            true => Self(Form::Sum(terms.into())),
            false => Self::TOO_LONG,
        }
    }
}

/// Any count above the limit stands for all of them.
fn parts(terms: &[Term], depth: usize) -> usize {
    let nested = |dim: &Dim| match &dim.0 {
        Form::Sum(terms) => parts(terms, depth + 1),
        _ => dim.parts(),
    };
    let mut count = terms.len();
    for Term { factors, .. } in terms {
        for factor in factors {
            if count > MAX_PARTS || factors.len().max(depth) > MAX_DEGREE {
                return MAX_PARTS + 1;
            }
            count += match factor {
                Atom::Symbol(_) => 1,
                Atom::Quotient(left, right) | Atom::Min(left, right) | Atom::Max(left, right) => {
                    1 + nested(left) + nested(right)
                }
            };
        }
    }
    count
}

pub(super) fn too_long() -> Error {
    error!(
        Unsupported,
        "the formula of a size has over {MAX_PARTS} terms and factors, or over {MAX_DEGREE} levels \
         or factors of one term"
    )
}
