//! Fused expressions: prologues, epilogues and elementwise kernels, interpreted a block at a time.

mod check;
mod epilogue;
mod interpreter;
mod peephole;
mod requantize;

pub use self::epilogue::Epilogue;
pub use self::interpreter::{BLOCK, BoundExpr, Interpreter};
