//! Fused expressions: prologues, epilogues and elementwise kernels, interpreted a block at a time.

mod bound;
mod check;
mod epilogue;
mod interpreter;
mod peephole;
mod requantize;
mod steps;
mod threshold;

pub use self::bound::BoundExpr;
pub use self::epilogue::Epilogue;
pub use self::interpreter::{BLOCK, Interpreter};
