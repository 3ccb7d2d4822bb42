//! Tachylite's ONNX importer, and the only crate that knows about opsets.
//!
//! A model passes through two steps. [`Graph::load`] decodes the file and checks all that does not
//! depend on inputs (`file`), which leaves a `program`: nodes in order, over numbered values. The
//! [`Source`](tachylite_ir::Source) of a graph then runs that program on symbolic tensors
//! (`import`). Each of the `operators` is a short function over the tensor `vocabulary`, and
//! running it appends instructions to a module.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

/// Refuses a model as invalid unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        tachylite_ir::ensure!($condition, InvalidModel, $($message)+)
    };
}

mod datum;
mod file;
mod graph;
mod import;
mod operators;
mod program;
mod vocabulary;

pub use datum::Datum;
pub use file::{
    Files, decode_datum, encode_datum, encode_tensor, external_files, read_datum, read_tensor,
};
pub use graph::Graph;
pub use operators::operator_names;
pub use program::{Container, Extent, Port};

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");
