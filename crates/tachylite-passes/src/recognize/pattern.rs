//! A pattern matcher for expression trees, whose patterns read like the formulas they match.
//!
//! A pattern matches commutative operators in either order, and chains of multiplications however
//! they are bracketed and wherever their constant factors stand.

use std::ops::{Add, Div, Mul, Sub};

use tachylite_ir::{DType, Op, Reduction, Scalar, ScalarOp, ValueId};

use crate::rewrite::{Rewriter, splat_value};

/// More than any formula has, and few enough to try in every order.
const MAX_FACTORS: usize = 6;

/// What a match has bound.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bindings {
    /// The value that each variable stands for.
    pub values: [Option<ValueId>; 2],
    /// The axis that rows run along, which is the same throughout a pattern.
    pub axis: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Pattern {
    /// Any value, but the same one wherever the variable appears.
    Variable(usize),
    /// A splat of this number, to the precision of its type.
    Constant(f64),
    Apply(ScalarOp, Vec<Pattern>),
    /// A constant coefficient and the other factors.
    Product(f64, Vec<Pattern>),
    /// A reduction of each row, keeping its axis with size 1.
    PerRow(Reduction, Box<Pattern>),
    /// One value for each row, broadcast along it.
    AlongRow(Box<Pattern>),
}

impl Pattern {
    pub fn apply(self, op: ScalarOp) -> Self {
        Self::Apply(op, vec![self])
    }

    pub fn pow(self, exponent: f64) -> Self {
        Self::Apply(ScalarOp::Pow, vec![self, exponent.into()])
    }

    pub fn per_row(self, reduction: Reduction) -> Self {
        Self::PerRow(reduction, self.into())
    }

    pub fn along_row(self) -> Self {
        Self::AlongRow(self.into())
    }

    /// The variables of the first way in which the value matches.
    pub fn find(&self, rewriter: &Rewriter<'_>, value: ValueId) -> Option<Bindings> {
        let matches = self.matches(rewriter, value, Bindings::default());
        matches.first().copied()
    }

    /// Every way in which the value matches that agrees with `bindings`.
    fn matches(
        &self,
        rewriter: &Rewriter<'_>,
        value: ValueId,
        mut bindings: Bindings,
    ) -> Vec<Bindings> {
        let accept_if = |holds: bool, bindings| if holds { vec![bindings] } else { Vec::new() };
        let inputs = &rewriter[value].inputs;
        match (self, rewriter.op(value)) {
            (Self::Variable(slot), _) => accept_if(
                *bindings.values[*slot].get_or_insert(value) == value,
                bindings,
            ),
            (Self::Constant(number), _) => {
                let is_near = |found: Scalar| is_near(found.to_f64(), *number, found.dtype());
                accept_if(splat_value(rewriter, value).is_some_and(is_near), bindings)
            }
            (Self::Apply(op, operands), Op::Elementwise(found)) if op == found => {
                match_each(operands, rewriter, inputs, op.is_commutative(), bindings)
            }
            (Self::Product(expected, patterns), Op::Elementwise(ScalarOp::Mul | ScalarOp::Div)) => {
                let (coefficient, factors) = factorize(rewriter, value);
                let fits = factors.len() == patterns.len()
                    && is_near(coefficient, *expected, rewriter.ty(value).dtype);
                match fits {
                    true => match_each(patterns, rewriter, &factors, true, bindings),
                    false => Vec::new(),
                }
            }
            (Self::PerRow(reduction, rows), Op::Reshape(_)) => {
                match reduced_rows(rewriter, value, *reduction) {
                    Some((input, axis)) if *bindings.axis.get_or_insert(axis) == axis => {
                        rows.matches(rewriter, input, bindings)
                    }
                    _ => Vec::new(),
                }
            }
            (Self::AlongRow(each), Op::Broadcast(_)) => {
                let mut matches = each.matches(rewriter, inputs[0], bindings);
                let fits = |axis| has_one_per_row(rewriter, inputs[0], value, axis);
                matches.retain(|found| found.axis.is_some_and(fits));
                matches
            }
            _ => Vec::new(),
        }
    }

    fn into_product(self) -> (f64, Vec<Self>) {
        match self {
            Self::Constant(number) => (number, Vec::new()),
            Self::Product(coefficient, factors) => (coefficient, factors),
            other => (1.0, vec![other]),
        }
    }
}

/// Matches patterns with as many values, in order or in any order.
fn match_each(
    patterns: &[Pattern],
    rewriter: &Rewriter<'_>,
    values: &[ValueId],
    in_any_order: bool,
    bindings: Bindings,
) -> Vec<Bindings> {
    let [first, others @ ..] = patterns else {
        return vec![bindings];
    };
    let mut matches = Vec::new();
    for candidate in 0..if in_any_order { values.len() } else { 1 } {
        let mut unmatched = values.to_vec();
        for bindings in first.matches(rewriter, unmatched.remove(candidate), bindings) {
            matches.extend(match_each(
                others,
                rewriter,
                &unmatched,
                in_any_order,
                bindings,
            ));
        }
    }
    matches
}

/// Whether a constant is the expected one, allowing for a few roundings to its type.
fn is_near(found: f64, expected: f64, dtype: DType) -> bool {
    let epsilon = match dtype {
        DType::F16 => half::f16::EPSILON.to_f64(),
        DType::BF16 => half::bf16::EPSILON.to_f64(),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    };
    (found - expected).abs() <= 2.0 * epsilon * expected.abs()
}

fn has_one_per_row(rewriter: &Rewriter<'_>, value: ValueId, rows: ValueId, axis: usize) -> bool {
    let shape = &rewriter.ty(rows).shape;
    axis < shape.len() && rewriter.ty(value).shape == shape.with(axis, 1)
}

/// The rows and their axis, if the value reshapes their reduction to keep that axis.
fn reduced_rows(
    rewriter: &Rewriter<'_>,
    value: ValueId,
    expected: Reduction,
) -> Option<(ValueId, usize)> {
    let reduced = rewriter.input(value);
    let Op::Reduce { reduction, axes } = rewriter.op(reduced) else {
        return None;
    };
    let (rows, &[axis]) = (rewriter.input(reduced), &axes[..]) else {
        return None;
    };
    (*reduction == expected && has_one_per_row(rewriter, value, rows, axis)).then_some((rows, axis))
}

/// A float product as its constant coefficient and its other factors. A value that others use too
/// is one factor, however it was made.
pub(super) fn factorize(rewriter: &Rewriter<'_>, product: ValueId) -> (f64, Vec<ValueId>) {
    let number = |value| splat_value(rewriter, value).map(Scalar::to_f64);
    let (mut coefficient, mut factors, mut pending) = (1.0, Vec::new(), vec![product]);
    let mut budget = MAX_FACTORS;
    while let Some(value) = pending.pop() {
        let may_split = budget > 0 && (value == product || !rewriter.is_shared(value));
        if let Some(number) = number(value) {
            coefficient *= number;
        } else if may_split && let Some(operands) = rewriter.operands::<2>(value, ScalarOp::Mul) {
            pending.extend(operands);
            budget -= 1;
        } else if may_split
            && let Some([dividend, divisor]) = rewriter.operands(value, ScalarOp::Div)
            && let Some(divisor) = number(divisor)
        {
            coefficient /= divisor;
            pending.push(dividend);
            budget -= 1;
        } else {
            factors.push(value);
        }
    }
    (coefficient, factors)
}

impl From<f64> for Pattern {
    fn from(number: f64) -> Self {
        Self::Constant(number)
    }
}

macro_rules! operator {
    ($name:ident, $method:ident) => {
        impl<Right: Into<Pattern>> $name<Right> for Pattern {
            type Output = Pattern;

            fn $method(self, right: Right) -> Pattern {
                Pattern::Apply(ScalarOp::$name, vec![self, right.into()])
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Div, div);

impl<Right: Into<Pattern>> Mul<Right> for Pattern {
    type Output = Pattern;

    fn mul(self, right: Right) -> Pattern {
        let (coefficient, mut factors) = self.into_product();
        let (other_coefficient, other_factors) = right.into().into_product();
        factors.extend(other_factors);
        Pattern::Product(coefficient * other_coefficient, factors)
    }
}
