//! Scalar operators, casts, loads and stores over a block, for every element type.
//!
//! Thirteen element types are computed in four [`ComputeType`]s: loads widen, stores narrow.

mod apply;
mod cast;
mod compute_type;
mod load_store;
mod number;
mod scalar_loop;

pub use self::apply::apply;
pub(crate) use self::compute_type::with_stored;
pub use self::compute_type::{BoolByte, ComputeType, Element, fill, wrap};
pub use self::load_store::{load, load_run, offsets, store};
pub use self::number::Number;
