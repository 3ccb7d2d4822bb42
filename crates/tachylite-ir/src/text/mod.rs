//! The text form of modules, described in `docs/internals/ir.md`.
//!
//! `{:#}` prints a module completely, and that text parses back to an equal module. `{}` leaves
//! out origins and the elements of large literals.
//!
//! Each part of the grammar has one file, with its printer beside its parser. Line breaks mean
//! nothing to the parser.

mod attribute;
mod constant;
mod kernel;
mod module;
mod operation;
mod parser;
mod printer;
mod stage;
mod types;

use std::fmt;
use std::str::FromStr;

use crate::{DType, Error, Module};

pub(crate) use operation::{ParseOp, PrintInputs, Visitor};
use parser::Parser;
pub(crate) use printer::Printer;

/// An input of an operator. Some attributes take their type or their default from it.
pub(crate) struct Input {
    /// The value's name after its `%`, if the input is a value of a module.
    name: Option<String>,
    dtype: DType,
}

impl Input {
    fn unnamed(dtype: DType) -> Self {
        Self { name: None, dtype }
    }
}

impl fmt::Display for Module {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printer::new(formatter).module_list(self)
    }
}

/// Reads one or more modules and gives the last, which may use those before it.
impl FromStr for Module {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Parser::new(text).module_list()
    }
}
