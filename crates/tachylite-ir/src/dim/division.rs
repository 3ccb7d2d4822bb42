//! Division of dims, exact and rounded.

use super::{Atom, Dim, Term};

/// The terms that a long division may go through. It can make far more than it was given, and one that
/// is given up counts as inexact, which is always safe.
const MAX_DIVISION_TERMS: usize = 1 << 18;

/// The quotient rounded towards negative infinity; 0 for a divisor of 0.
pub(super) fn floor_quotient(dividend: i64, divisor: i64) -> i64 {
    let Some(quotient) = dividend.checked_div(divisor) else {
        return if divisor == 0 { 0 } else { i64::MAX };
    };
    let rounded_up = dividend % divisor != 0 && (dividend < 0) != (divisor < 0);
    quotient - i64::from(rounded_up)
}

fn greatest_common_divisor(left: i64, right: i64) -> i64 {
    match right {
        0 => left,
        _ => greatest_common_divisor(right, left % right),
    }
}

impl Term {
    fn divided_by(&self, divisor: &Term) -> Option<Term> {
        if self.coefficient.checked_rem(divisor.coefficient)? != 0 {
            return None;
        }
        let mut factors = self.factors.clone();
        for factor in &divisor.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        Some(Term {
            factors,
            coefficient: self.coefficient / divisor.coefficient,
        })
    }
}

impl Dim {
    /// The quotient, if the division leaves no remainder whatever the sizes are.
    pub fn div_exact(&self, divisor: &Dim) -> Option<Dim> {
        if let (Some(dividend), Some(divisor)) = (self.as_constant(), divisor.as_constant()) {
            return (dividend.checked_rem(divisor)? == 0).then(|| (dividend / divisor).into());
        }
        let divisor_terms = divisor.terms();
        let leading = divisor_terms.first().filter(|_| !self.is_too_long())?;
        if divisor_terms.len() == 1 {
            let terms = self.terms();
            let quotients = terms.iter().map(|term| term.divided_by(leading));
            return quotients.collect::<Option<_>>().map(Dim::from_terms);
        }
        let mut budget = MAX_DIVISION_TERMS;
        let mut quotient = Dim::ZERO;
        let mut remainder = self.clone();
        while remainder != 0 {
            budget = budget.checked_sub(remainder.terms().len() + quotient.terms().len())?;
            let removed = remainder.terms().first()?.clone();
            let step = Dim::from_terms(vec![removed.divided_by(leading)?]);
            remainder = remainder - &step * divisor;
            quotient = quotient + step;
            // Only a saturated coefficient can survive its own subtraction.
            if (remainder.terms().first()).is_some_and(|term| term.factors == removed.factors) {
                return None;
            }
        }
        Some(quotient)
    }

    /// Whether `factor` divides the dim whatever the sizes are.
    pub fn is_multiple_of(&self, factor: usize) -> bool {
        self.div_exact(&factor.into()).is_some()
    }

    /// The quotient rounded towards negative infinity; 0 where the divisor is 0.
    #[must_use]
    pub fn div_floor(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        match (self.as_constant(), divisor.as_constant()) {
            (Some(dividend), Some(divisor)) => floor_quotient(dividend, divisor).into(),
            _ if self.is_too_long() => Dim::TOO_LONG,
            (_, Some(0)) => Dim::ZERO,
            (_, Some(divisor @ 1..)) => self.div_floor_by_positive(divisor),
            (_, Some(divisor)) => (-self).div_floor_by_positive(divisor.saturating_neg()),
            (_, None) => (self.div_exact(&divisor))
                .unwrap_or_else(|| Dim::from_atom(Atom::Quotient(self.clone(), divisor))),
        }
    }

    /// The quotient by a positive divisor, rounded towards positive infinity.
    #[must_use]
    pub fn div_ceil(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        (self + &divisor - 1).div_floor(divisor)
    }

    /// The remainder of [`Dim::div_floor`].
    #[must_use]
    pub fn modulo(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        self - self.div_floor(&divisor) * divisor
    }

    /// Moves every whole multiple of the divisor out of the quotient, and reduces what is left to
    /// lowest terms, so that equal quotients are written alike.
    fn div_floor_by_positive(&self, divisor: i64) -> Dim {
        let with_coefficients = |of: &Dim, map: &dyn Fn(i64) -> i64| {
            let mut terms = of.terms().into_owned();
            for term in &mut terms {
                term.coefficient = map(term.coefficient);
            }
            Dim::from_terms(terms)
        };
        let whole = with_coefficients(self, &|coefficient| coefficient.div_euclid(divisor));
        let rest = with_coefficients(self, &|coefficient| coefficient.rem_euclid(divisor));
        if rest.as_constant().is_some() {
            return whole;
        }
        let common = (rest.terms().iter())
            .filter(|term| !term.factors.is_empty())
            .map(|term| term.coefficient)
            .fold(divisor, greatest_common_divisor);
        let rest = with_coefficients(&rest, &|coefficient| coefficient / common);
        let divisor = divisor / common;
        let merged = rest.merge_nested_quotient(divisor);
        whole + merged.unwrap_or_else(|| Dim::from_atom(Atom::Quotient(rest, divisor.into())))
    }

    /// ⌊(⌊x / a⌋ + y) / b⌋ = ⌊(x + a y) / (a b)⌋ keeps a chain of strided windows one level deep.
    fn merge_nested_quotient(&self, outer: i64) -> Option<Dim> {
        self.terms().iter().find_map(|term| {
            let ([Atom::Quotient(dividend, inner)], 1) = (&term.factors[..], term.coefficient)
            else {
                return None;
            };
            let divisor = inner.as_constant()?.checked_mul(outer)?;
            let others = self - Dim::from_terms(vec![term.clone()]);
            let is_flat = |term: &Term| term.factors.is_empty() || term.as_symbol().is_some();
            (others.terms().iter().all(is_flat))
                .then(|| (dividend + others * inner).div_floor(divisor))
        })
    }
}
