//! The tensor vocabulary that operators are written in.
//!
//! A [`Value`] behaves like a NumPy array: arithmetic broadcasts, and plain numbers take the type
//! of the tensor that they meet. Each operation appends instructions to a [`Tape`].
//!
//! So that formulas need no `?`, failure is sticky. The tape keeps the first error, every later
//! operation gives a placeholder with no axes, and the error is reported when the node ends. Code
//! that uses the vocabulary must therefore not panic whatever shapes it sees: it reads sizes with
//! [`Value::dim`] and [`Value::dims`], never by indexing.

mod arithmetic;
mod checks;
mod contents;
mod contraction;
mod indexing;
mod lengths;
mod looping;
mod narrow;
mod outline;
mod ratios;
mod tape;
mod tracking;
mod views;

pub(crate) use arithmetic::Operand;
pub(crate) use looping::Turn;
pub(crate) use narrow::{Overflow, Rounding};
pub(crate) use outline::without_dead_code;
pub(crate) use tape::{Tape, Value};
pub(crate) use tracking::Dependence;
pub(crate) use views::normalize_axis;
