//! Canonicalisation and algebraic simplification: peephole rewrites that keep every value as it is.
//!
//! Besides removing work, these bring a module to the canonical form that later patterns look for.

mod affine;
mod algebra;
mod concat;
mod matmul;
mod movement;
mod tables;
mod views;

use tachylite_ir::{Module, Result};

use crate::rewrite::{Rule, rewrite};
use crate::{fold, quantized};

/// Constant folding comes last, so that a broadcast is moved out of its way rather than expanded.
pub(crate) const RULES: [&[Rule]; 9] = [
    views::RULES,
    movement::RULES,
    concat::RULES,
    affine::RULES,
    tables::RULES,
    matmul::RULES,
    quantized::RULES,
    algebra::RULES,
    fold::RULES,
];

/// Simplifies views and algebra, folding constants as they appear.
pub fn simplify(module: &Module) -> Result<Module> {
    rewrite(module, &RULES)
}

/// A pass's own rules, followed by those that tidy up after them.
pub(crate) const fn followed_by_simplify(rules: &'static [Rule]) -> [&'static [Rule]; 10] {
    let mut all = [rules; 10];
    all.split_at_mut(1).1.copy_from_slice(&RULES);
    all
}
