//! Sums, products and extrema of dims.

use std::iter::{Product, Sum};
use std::ops::{Add, Mul, Neg, Sub};

use super::limit::MAX_PARTS;
use super::{Atom, Dim, Term};

fn add(left: &Dim, right: &Dim) -> Dim {
    match (left.as_constant(), right.as_constant()) {
        (Some(left), Some(right)) => left.saturating_add(right).into(),
        (Some(0), _) => right.clone(),
        (_, Some(0)) => left.clone(),
        _ if left.is_too_long() || right.is_too_long() => Dim::TOO_LONG,
        _ => Dim::from_terms([left.terms(), right.terms()].concat()),
    }
}

fn subtract(left: &Dim, right: &Dim) -> Dim {
    match (left.as_constant(), right.as_constant()) {
        (Some(left), Some(right)) => left.saturating_sub(right).into(),
        _ => add(left, &-right),
    }
}

fn multiply(left: &Dim, right: &Dim) -> Dim {
    match (left.as_constant(), right.as_constant()) {
        (Some(left), Some(right)) => return left.saturating_mul(right).into(),
        (Some(1), _) => return right.clone(),
        (_, Some(1)) => return left.clone(),
        _ => {}
    }
    // The factors of each side appear once for each term of the other.
    let (left_terms, right_terms) = (left.terms(), right.terms());
    let fewest_parts = (left.parts() * right_terms.len()).max(right.parts() * left_terms.len());
    if fewest_parts > MAX_PARTS || left.is_too_long() || right.is_too_long() {
        return Dim::TOO_LONG;
    }
    let mut terms = Vec::new();
    for left in left_terms.iter() {
        for right in right_terms.iter() {
            let mut factors = [&left.factors[..], &right.factors[..]].concat();
            factors.sort();
            terms.push(Term {
                factors,
                coefficient: left.coefficient.saturating_mul(right.coefficient),
            });
        }
    }
    Dim::from_terms(terms)
}

macro_rules! operator {
    ($name:ident, $method:ident, $function:ident) => {
        impl<Right: Into<Dim>> $name<Right> for &Dim {
            type Output = Dim;

            fn $method(self, right: Right) -> Dim {
                $function(self, &right.into())
            }
        }

        impl<Right: Into<Dim>> $name<Right> for Dim {
            type Output = Dim;

            fn $method(self, right: Right) -> Dim {
                $function(&self, &right.into())
            }
        }
    };
}

operator!(Add, add, add);
operator!(Sub, sub, subtract);
operator!(Mul, mul, multiply);

impl Neg for &Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        multiply(self, &Dim::constant(-1))
    }
}

impl Neg for Dim {
    type Output = Dim;

    fn neg(self) -> Dim {
        -&self
    }
}

impl<Item: Into<Dim>> Sum<Item> for Dim {
    fn sum<I: Iterator<Item = Item>>(dims: I) -> Dim {
        // Terms are merged in batches, since each merge sorts them all.
        let (mut sum, mut batch) = (Dim::ZERO, Vec::new());
        for dim in dims.map(Into::into) {
            if sum == 0 || dim.is_too_long() || sum.as_constant().and(dim.as_constant()).is_some() {
                sum = sum + dim;
                continue;
            }
            batch.extend_from_slice(&dim.terms());
            if batch.len() > MAX_PARTS {
                sum = sum + Dim::from_terms(std::mem::take(&mut batch));
            }
        }
        sum + Dim::from_terms(batch)
    }
}

impl<Item: Into<Dim>> Product<Item> for Dim {
    fn product<I: Iterator<Item = Item>>(dims: I) -> Dim {
        dims.fold(Dim::ONE, |product, dim| product * dim)
    }
}

impl Dim {
    /// The smaller value. (`Ord::min` orders by structure, not by value.)
    #[must_use]
    pub fn minimum(&self, other: impl Into<Dim>) -> Dim {
        match by_value(self.clone(), other.into()) {
            Ok((smaller, _)) => smaller,
            Err((left, right)) => Dim::from_atom(Atom::Min(left, right)),
        }
    }

    /// The larger value. (`Ord::max` orders by structure, not by value.)
    #[must_use]
    pub fn maximum(&self, other: impl Into<Dim>) -> Dim {
        match by_value(self.clone(), other.into()) {
            Ok((_, larger)) => larger,
            Err((left, right)) => Dim::from_atom(Atom::Max(left, right)),
        }
    }
}

/// The pair in order of value if their difference is constant, or else in canonical order.
fn by_value(left: Dim, right: Dim) -> Result<(Dim, Dim), (Dim, Dim)> {
    match (&right - &left).as_constant() {
        Some(0..) => Ok((left, right)),
        Some(_) => Ok((right, left)),
        None if left < right => Err((left, right)),
        None => Err((right, left)),
    }
}
