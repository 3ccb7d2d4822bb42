//! Tachylite's ONNX importer, and the only crate that knows about opsets.
//!
//! A model passes through two steps. [`Graph::load`] decodes the file and checks all that does not
//! depend on inputs (`file`), which leaves a `model`: nodes in order, over numbered values. The
//! [`Source`](tachylite_ir::Source) of a graph then traces that model on symbolic tensors (`import`).
//! Each of the `operators` reads its node's attributes and calls [`tachylite_frontend`], which appends
//! instructions to a module.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

#[macro_use]
extern crate tachylite_frontend;

mod custom;
mod file;
mod graph;
mod host_value;
mod import;
mod model;
mod operators;

pub use custom::{CustomAttribute, CustomLowering, CustomNode, CustomOperators, Lowered};
pub use file::{
    Files, ModelMetadata, decode_value, encode_tensor, encode_value, external_files, read_tensor,
    read_value, with_initializers,
};
pub use graph::Graph;
pub use host_value::HostValue;
pub use model::{Container, Extent, Port};
pub use operators::operator_names;

/// Hashes of this crate's source and of its host kernels', whose results may be folded into a plan.
pub const FINGERPRINTS: [&str; 2] = [env!("SOURCE_FINGERPRINT"), tachylite_host::FINGERPRINT];
