//! Scalar expressions, run as short lists of loops over blocks that fit the nearest cache.
//!
//! Thirteen element types are computed in four kinds of [`Lane`]: loads widen, stores narrow.

mod apply;
mod cast;
mod check;
mod compound;
mod epilogue;
mod lane;
mod number;
mod program;
mod requantize;
mod transfer;

pub use apply::apply;
pub use epilogue::Epilogue;
pub(crate) use lane::with_stored;
pub use lane::{Lane, Stored, Truth, fill, wrap};
pub use number::Number;
pub use program::{BLOCK, Formula, Program};
pub use transfer::{load, load_run};
