//! Sums, products and extrema of dims.

use std::iter::{Product, Sum};
use std::ops::{Add, Mul, Neg, Sub};

use super::{Atom, Dim, Term};

fn add(left: &Dim, right: &Dim) -> Dim {
    match (left.as_constant(), right.as_constant()) {
        (Some(left), Some(right)) => left.saturating_add(right).into(),
        (Some(0), _) => right.clone(),
        (_, Some(0)) => left.clone(),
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
    let mut terms = Vec::new();
    for left in left.terms().iter() {
        for right in right.terms().iter() {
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
        dims.fold(Dim::ZERO, |sum, dim| sum + dim)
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
