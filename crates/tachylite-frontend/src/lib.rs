//! The tensor vocabulary in which the ONNX importer and the builder write their operators.
//!
//! A [`Value`] behaves like a NumPy array: arithmetic broadcasts, and plain numbers take the type
//! of the tensor that they meet. Each operation appends instructions to the module of a [`Tracer`].
//! [`Tracer::new`] traces a stage for actual inputs, and [`trace_into`] one operator for all sizes.
//!
//! So that formulas need no `?`, failure is sticky. The tracer keeps the first error, every later
//! operation gives a placeholder with no axes, and the error is reported when the node ends. Code
//! that uses the vocabulary must therefore not panic whatever shapes it sees: it reads sizes with
//! [`Value::dim`] and [`Value::dims`], never by indexing, and passes an axis that it was given
//! through [`Value::axis`].
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

/// Refuses a model as invalid unless a condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        tachylite_ir::ensure!($condition, InvalidModel, $($message)+)
    };
}

mod arithmetic;
mod attention;
mod checks;
mod conv_transpose;
mod einsum;
mod functions;
mod gather_scatter;
mod growing;
mod host;
mod indexing;
mod loops;
mod matmul;
mod narrow;
mod normalization;
mod outline;
mod padding;
mod pooling;
mod quantization;
mod recurrent;
mod reduction;
mod shape_env;
mod slicing;
mod strings;
mod symbolic;
mod tracer;
mod value;
mod views;
mod window;

pub use arithmetic::Operand;
pub use attention::Scores;
pub use conv_transpose::transposed_size;
pub use einsum::einsum;
pub use growing::GrowingRows;
pub use loops::Iteration;
pub use narrow::{Overflow, Rounding, carrier};
pub use padding::PadMode;
pub use pooling::Pool;
pub use quantization::{integer_matmul, signed_weights};
pub use recurrent::{Activations, Unwanted, decompose_recurrent, has_recurrent};
pub use symbolic::Dependence;
pub use tracer::{Tracer, trace_into};
pub use value::Value;
pub use views::normalize_axis;
pub use window::{MAX_WINDOW_SETTING, WindowOptions, padding_of, split_padding};

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");
