//! The tensor vocabulary that operators are written in.
//!
//! A [`Value`] behaves like a NumPy array: arithmetic broadcasts, and plain numbers take the type
//! of the tensor that they meet. Each operation appends instructions to a [`Tracer`].
//!
//! So that formulas need no `?`, failure is sticky. The tracer keeps the first error, every later
//! operation gives a placeholder with no axes, and the error is reported when the node ends. Code
//! that uses the vocabulary must therefore not panic whatever shapes it sees: it reads sizes with
//! [`Value::dim`] and [`Value::dims`], never by indexing.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]
#![allow(missing_docs)]

/// Refuses a model as invalid unless a condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        tachylite_ir::ensure!($condition, InvalidModel, $($message)+)
    };
}

mod arithmetic;
mod checks;
mod indexing;
mod loops;
mod narrow;
mod outline;
mod reduction;
mod symbolic;
mod tracer;
mod views;

pub use arithmetic::Operand;
pub use loops::Iteration;
pub use narrow::{Overflow, Rounding, carrier};
pub use outline::without_dead_code;
pub use symbolic::Dependence;
pub use tracer::{Tracer, Value};
pub use views::normalize_axis;

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");
