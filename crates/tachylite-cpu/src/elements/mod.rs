//! Scalar operators, casts, reductions, loads and stores over a block, for every element type.
//!
//! Thirteen element types are computed in five [`ComputeType`]s: loads widen, stores narrow.

mod apply;
mod cast;
mod compute_type;
mod double;
mod load_store;
mod number;
mod pairs;
mod reduce;
mod scalar_loop;

pub use self::apply::apply;
pub use self::compute_type::{BoolByte, ComputeType, Element, fill, wrap};
pub(crate) use self::compute_type::{with_numbers, with_stored};
pub use self::load_store::{load, load_run, offsets, store};
pub use self::number::Number;
pub use self::reduce::{ScanBlock, reduce_rows};
