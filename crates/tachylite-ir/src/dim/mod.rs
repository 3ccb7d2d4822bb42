//! Sizes that may be symbolic.
//!
//! A [`Dim`] is a polynomial with integer coefficients whose variables are [`Atom`]s. It is always
//! kept in one canonical form, so `==` compares structure: dims that are `==` have the same value
//! for all sizes, while dims that are not may still happen to agree. Arithmetic saturates, which
//! turns an overflowing size into one that is refused as too large.

mod arithmetic;
mod display;
mod division;
mod limit;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{Result, error};

/// A size that is known only when a plan is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Symbol(pub u32);

/// A value for each [`Symbol`], indexed by its number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sizes(pub Vec<i64>);

/// A factor that polynomial arithmetic cannot take apart.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Atom {
    /// A symbol.
    Symbol(Symbol),
    /// A quotient rounded towards negative infinity; 0 if the divisor is 0.
    Quotient(Dim, Dim),
    /// The smaller of two dims.
    Min(Dim, Dim),
    /// The larger of two dims.
    Max(Dim, Dim),
}

/// One summand of a [`Dim`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    /// The factors in sorted order; none for the constant term.
    pub factors: Vec<Atom>,
    /// The multiplier, never 0.
    pub coefficient: i64,
}

/// A constant, or a canonical integer expression over symbols.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim(Form);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Form {
    Constant(i64),
    /// Terms with distinct factors, highest degree first. At least one has a factor.
    Sum(Arc<[Term]>),
    /// What arithmetic gives past the [`limit`].
    TooLong,
}

impl Dim {
    /// The constant 0.
    pub const ZERO: Self = Self::constant(0);
    /// The constant 1.
    pub const ONE: Self = Self::constant(1);

    /// A constant.
    pub const fn constant(value: i64) -> Self {
        Self(Form::Constant(value))
    }

    /// The value, if it depends on no symbol.
    pub fn as_constant(&self) -> Option<i64> {
        match self.0 {
            Form::Constant(value) => Some(value),
            Form::Sum(_) | Form::TooLong => None,
        }
    }

    /// The symbol, if the dim is exactly one symbol.
    pub fn as_symbol(&self) -> Option<Symbol> {
        match &self.0 {
            Form::Sum(terms) if terms.len() == 1 && terms[0].coefficient == 1 => {
                terms[0].as_symbol()
            }
            _ => None,
        }
    }

    /// The summands, highest degree first. Zero has none.
    pub fn terms(&self) -> Cow<'_, [Term]> {
        match &self.0 {
            Form::Constant(0) | Form::TooLong => Cow::Borrowed(&[]),
            &Form::Constant(coefficient) => Cow::Owned(vec![Term {
                factors: Vec::new(),
                coefficient,
            }]),
            Form::Sum(terms) => Cow::Borrowed(terms),
        }
    }

    /// The symbols that the dim depends on.
    pub fn symbols(&self) -> BTreeSet<Symbol> {
        let mut symbols = BTreeSet::new();
        for atom in self.terms().iter().flat_map(|term| &term.factors) {
            match atom {
                Atom::Symbol(symbol) => symbols.extend([*symbol]),
                Atom::Quotient(left, right) | Atom::Min(left, right) | Atom::Max(left, right) => {
                    symbols.extend(left.symbols());
                    symbols.extend(right.symbols());
                }
            }
        }
        symbols
    }

    /// Whether the dim depends on a symbol that meets a condition.
    pub fn mentions(&self, condition: &dyn Fn(Symbol) -> bool) -> bool {
        let Form::Sum(terms) = &self.0 else {
            return false;
        };
        (terms.iter().flat_map(|term| &term.factors)).any(|atom| match atom {
            Atom::Symbol(symbol) => condition(*symbol),
            Atom::Quotient(left, right) | Atom::Min(left, right) | Atom::Max(left, right) => {
                left.mentions(condition) || right.mentions(condition)
            }
        })
    }

    /// Whether the dim's form alone shows that no sizes make it negative.
    pub fn is_never_negative(&self) -> bool {
        let holds_for = |atom: &Atom| match atom {
            Atom::Symbol(_) => true,
            Atom::Quotient(left, right) | Atom::Min(left, right) => {
                left.is_never_negative() && right.is_never_negative()
            }
            Atom::Max(left, right) => left.is_never_negative() || right.is_never_negative(),
        };
        let is_positive = |term: &Term| term.coefficient > 0 && term.factors.iter().all(holds_for);
        !self.is_too_long() && self.terms().iter().all(is_positive)
    }

    /// The value for the given sizes. Fails if a symbol has no size.
    pub fn evaluate(&self, sizes: &Sizes) -> Result<i64> {
        let terms = match &self.0 {
            Form::Constant(value) => return Ok(*value),
            Form::Sum(terms) => terms,
            Form::TooLong => return Err(limit::too_long()),
        };
        let mut sum = 0_i64;
        for term in terms.iter() {
            let mut product = term.coefficient;
            for atom in &term.factors {
                product = product.saturating_mul(atom.evaluate(sizes)?);
            }
            sum = sum.saturating_add(product);
        }
        Ok(sum)
    }

    /// The value as a length. Fails if it is negative.
    pub fn length(&self, sizes: &Sizes) -> Result<usize> {
        let value = self.evaluate(sizes)?;
        usize::try_from(value).map_err(|_| error!(InvalidInput, "the size {self} is {value}"))
    }

    /// Replaces each symbol for which `replacement` gives a dim.
    #[must_use]
    pub fn substitute(&self, replacement: &dyn Fn(Symbol) -> Option<Dim>) -> Self {
        let Form::Sum(terms) = &self.0 else {
            return self.clone();
        };
        let inner = |dim: &Dim| dim.substitute(replacement);
        let factor = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => replacement(*symbol).unwrap_or_else(|| (*symbol).into()),
            Atom::Quotient(left, right) => inner(left).div_floor(inner(right)),
            Atom::Min(left, right) => inner(left).minimum(inner(right)),
            Atom::Max(left, right) => inner(left).maximum(inner(right)),
        };
        terms
            .iter()
            .map(|term| term.factors.iter().map(factor).product::<Dim>() * term.coefficient)
            .sum()
    }

    /// The canonical sum of any terms whose factors are sorted.
    fn from_terms(mut terms: Vec<Term>) -> Self {
        // A graded order is preserved by multiplication, which long division relies on.
        terms.sort_by(|left, right| {
            let by_degree = right.factors.len().cmp(&left.factors.len());
            by_degree.then_with(|| left.factors.cmp(&right.factors))
        });
        terms.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            if alike {
                kept.coefficient = kept.coefficient.saturating_add(next.coefficient);
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        match terms.as_slice() {
            [] => Self::ZERO,
            [term] if term.factors.is_empty() => Self::constant(term.coefficient),
            _ => Self::limited(terms),
        }
    }

    fn from_atom(atom: Atom) -> Self {
        Self::limited(vec![Term {
            factors: vec![atom],
            coefficient: 1,
        }])
    }
}

impl Symbol {
    /// Its size, if it has one.
    pub fn evaluate(self, sizes: &Sizes) -> Result<i64> {
        (sizes.0.get(self.0 as usize).copied())
            .ok_or_else(|| error!(InvalidModel, "no input gives the size {self}"))
    }
}

impl Term {
    /// The symbol, if the term is a multiple of exactly one.
    pub fn as_symbol(&self) -> Option<Symbol> {
        match self.factors[..] {
            [Atom::Symbol(symbol)] => Some(symbol),
            _ => None,
        }
    }
}

impl Atom {
    fn evaluate(&self, sizes: &Sizes) -> Result<i64> {
        Ok(match self {
            Self::Symbol(symbol) => symbol.evaluate(sizes)?,
            Self::Quotient(left, right) => {
                division::floor_quotient(left.evaluate(sizes)?, right.evaluate(sizes)?)
            }
            Self::Min(left, right) => left.evaluate(sizes)?.min(right.evaluate(sizes)?),
            Self::Max(left, right) => left.evaluate(sizes)?.max(right.evaluate(sizes)?),
        })
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Self::from_atom(Atom::Symbol(symbol))
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self::constant(value)
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        Self::constant(value.into())
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        Self::constant(i64::try_from(value).unwrap_or(i64::MAX))
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl PartialEq<i64> for Dim {
    fn eq(&self, value: &i64) -> bool {
        self.as_constant() == Some(*value)
    }
}
