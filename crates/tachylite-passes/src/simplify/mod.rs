//! Simplification: local rewrites that keep every value as it is.
//!
//! Besides removing work, these bring a module to the one form that later patterns look for.

mod algebra;
mod movement;
mod views;

use tachylite_ir::{Module, Result};

use crate::fold;
use crate::rewrite::{Rule, rewrite};

/// Folding comes last, so that a broadcast is moved out of its way rather than expanded.
pub(crate) const RULES: [&[Rule]; 4] = [views::RULES, movement::RULES, algebra::RULES, fold::RULES];

/// Simplifies views and algebra, folding constants as they appear.
pub fn simplify(module: &Module) -> Result<Module> {
    rewrite(module, &RULES)
}

/// A pass's own rules, followed by those that tidy up after them.
pub(crate) const fn followed_by_simplify(rules: &'static [Rule]) -> [&'static [Rule]; 5] {
    let [views, movement, algebra, fold] = RULES;
    [rules, views, movement, algebra, fold]
}
