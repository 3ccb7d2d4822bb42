//! Pattern matching of composite operators that exporters have decomposed.

mod attention;
mod formulas;
mod pattern;

use tachylite_ir::{Module, Result};

use crate::rewrite::rewrite;
use crate::simplify::followed_by_simplify;

/// Finds GELU, normalisation, softmax and attention in a simplified module.
pub fn recognize_composites(module: &Module) -> Result<Module> {
    let rules = followed_by_simplify(&[
        formulas::gelu,
        formulas::gelu_tanh,
        formulas::normalize,
        formulas::softmax,
        attention::attention,
    ]);
    rewrite(module, &rules)
}
