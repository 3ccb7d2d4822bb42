//! Pattern matching of composite operators that exporters have decomposed.

mod attention;
mod formulas;
mod gather_matmul;
mod pattern;

use tachylite_ir::{Module, Result};

use crate::rewrite::rewrite;
use crate::simplify::followed_by_simplify;

/// Finds GELU, normalisation, softmax, attention and gathered matmuls in a simplified module.
pub fn recognize_composites(module: &Module) -> Result<Module> {
    let rules = followed_by_simplify(&[
        formulas::gelu,
        formulas::gelu_tanh,
        formulas::normalize,
        formulas::softmax,
        attention::attention,
        gather_matmul::gather_matmul,
    ]);
    rewrite(module, &rules)
}
