//! The evaluator against values worked out from the definitions.

mod check;
mod modules;
mod operators;
mod quantized;
mod scalars;
