//! Guards on symbolic shapes, as in `torch.compile`: questions about dims are answered from hints,
//! and the answers are recorded.
//!
//! There is no prover. Whatever structure does not settle is decided by the sizes that the source is
//! being specialised for, and the plan serves only inputs that give the same answers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::{Atom, Dim, Result, Sizes, Symbol};

/// A fact about the sizes that a plan relies on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Guard {
    /// The dim is 0.
    Zero(Dim),
    /// The dim is not 0.
    NonZero(Dim),
    /// The dim is 0 or more.
    NonNegative(Dim),
}

impl Guard {
    /// Whether the fact holds at the given sizes.
    pub fn holds(&self, sizes: &Sizes) -> Result<bool> {
        Ok(match self {
            Self::Zero(dim) => dim.evaluate(sizes)? == 0,
            Self::NonZero(dim) => dim.evaluate(sizes)? != 0,
            Self::NonNegative(dim) => dim.evaluate(sizes)? >= 0,
        })
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (dim, relation) = match self {
            Self::Zero(dim) => (dim, "=="),
            Self::NonZero(dim) => (dim, "!="),
            Self::NonNegative(dim) => (dim, ">="),
        };
        let terms = dim.terms();
        let constant = terms.last().filter(|term| term.factors.is_empty());
        let constant = constant.map_or(0, |term| term.coefficient);
        let bound = constant.saturating_neg();
        write!(formatter, "{} {relation} {bound}", dim - constant)
    }
}

/// Sizes below this are compiled as constants: they change what broadcasts and what is empty. So a
/// target may assume that every symbol is at least this.
pub const SMALLEST_SYMBOLIC_SIZE: i64 = 2;

/// The symbols of one specialisation, with their hints and the guards on them.
#[derive(Debug, Default)]
pub(crate) struct ShapeEnv {
    pub hints: Sizes,
    pub guards: BTreeSet<Guard>,
    /// Symbols that no input gives, each in terms of earlier ones.
    pub definitions: Vec<(Symbol, Dim)>,
    /// Eliminated symbols, each in terms of those that remain.
    replacements: BTreeMap<Symbol, Dim>,
}

impl ShapeEnv {
    /// A new symbol with the given hint, or a constant if the hint is too small.
    pub fn new_symbol(&mut self, hint: i64) -> Dim {
        if hint < SMALLEST_SYMBOLIC_SIZE {
            return hint.into();
        }
        let dim = Dim::from(Symbol(self.hints.0.len() as u32));
        self.hints.0.push(hint);
        (self.guards).insert(Guard::NonNegative(&dim - SMALLEST_SYMBOLIC_SIZE));
        dim
    }

    pub fn eliminated(&self) -> usize {
        self.replacements.len()
    }

    /// The dim without the symbols that have been eliminated.
    pub fn resolve(&self, dim: &Dim) -> Dim {
        match dim.mentions(&|symbol| self.replacements.contains_key(&symbol)) {
            true => dim.substitute(&|symbol| self.replacements.get(&symbol).cloned()),
            false => dim.clone(),
        }
    }

    pub fn non_negative(&mut self, dim: &Dim) -> Result<bool> {
        let dim = self.resolve(dim);
        let answer = dim.evaluate(&self.hints)? >= 0;
        if dim.as_constant().is_none() {
            let kept = if answer { dim } else { -dim - 1 };
            self.guards.insert(Guard::NonNegative(kept));
        }
        Ok(answer)
    }

    /// Whether the dim is 0. If it is, symbols are eliminated until it is 0 by structure too.
    pub fn is_zero(&mut self, dim: &Dim) -> Result<bool> {
        let mut dim = self.resolve(dim);
        if dim.evaluate(&self.hints)? != 0 {
            if dim.as_constant().is_none() {
                self.guards.insert(Guard::NonZero(dim));
            }
            return Ok(false);
        }
        while let Some(&youngest) = dim.symbols().last() {
            let (symbol, replacement) = match (solve(&dim), find_divided_symbol(&dim)) {
                (Some(solution), _) => solution,
                (None, Some((symbol, divisor))) => (symbol, self.split(symbol, divisor)),
                (None, None) => (youngest, self.hint(youngest).into()),
            };
            self.eliminate(symbol, replacement);
            dim = self.resolve(&dim);
        }
        Ok(true)
    }

    fn hint(&self, symbol: Symbol) -> i64 {
        self.hints.0[symbol.0 as usize]
    }

    /// Writes a symbol as `divisor * quotient + remainder` with the hint's remainder, which clears
    /// it out of divisions. This is how `2 * div(s, 2) == s` serves every even size.
    fn split(&mut self, symbol: Symbol, divisor: i64) -> Dim {
        let hint = self.hint(symbol);
        let quotient = self.new_symbol(hint / divisor);
        if let Some(defined) = quotient.as_symbol() {
            (self.definitions).push((defined, Dim::from(symbol).div_floor(divisor)));
        }
        quotient * divisor + hint % divisor
    }

    fn eliminate(&mut self, symbol: Symbol, replacement: Dim) {
        (self.guards).insert(Guard::Zero(Dim::from(symbol) - &replacement));
        for known in self.replacements.values_mut() {
            *known = known.substitute(&|other| (other == symbol).then(|| replacement.clone()));
        }
        self.replacements.insert(symbol, replacement);
    }
}

/// Solves `dim == 0` for a symbol, preferring a solution without subtraction (`total = past + new`
/// over `new = total - past`) and then the youngest symbol.
fn solve(dim: &Dim) -> Option<(Symbol, Dim)> {
    let terms = dim.terms();
    let solutions = terms.iter().filter_map(|term| {
        let symbol = term.as_symbol()?;
        let others = Dim::from(symbol) * term.coefficient - dim;
        let solution = others.div_exact(&term.coefficient.into())?;
        (!solution.symbols().contains(&symbol)).then_some((symbol, solution))
    });
    solutions.max_by_key(|(symbol, solution)| {
        let only_adds = solution.terms().iter().all(|term| term.coefficient > 0);
        (only_adds, *symbol)
    })
}

/// A symbol that `dim` divides by a constant, and that constant.
fn find_divided_symbol(dim: &Dim) -> Option<(Symbol, i64)> {
    let terms = dim.terms();
    let mut atoms = terms.iter().flat_map(|term| &term.factors);
    atoms.find_map(|atom| match atom {
        Atom::Quotient(dividend, divisor) => {
            Some((*dividend.symbols().first()?, divisor.as_constant()?))
        }
        _ => None,
    })
}
