//! Tachylite's intermediate representation.
//!
//! A [`Module`] is a list of SSA instructions over one closed set of operators, [`Op`]. Every
//! instruction is checked as it is added, so a module is well typed by construction. Sizes are
//! [`Dim`]s, which may be symbolic; a [`Source`] settles questions about them with a [`Builder`],
//! which records the answers as guards.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![deny(unsafe_code)]

mod attributes;
mod builder;
mod check;
mod constant;
mod dim;
mod dtype;
mod error;
mod expansion;
mod expr;
#[allow(unsafe_code)]
mod files;
mod fused;
mod guard;
mod infer;
mod layout;
mod module;
mod op;
mod scalar;
mod scalar_op;
mod signature;
mod source;
mod storage_format;
mod tensor;
mod text;
mod types;
mod verify;

pub use attributes::{Attention, Conv, ConvLayout, Norm, Padding, Reduction, Slice, Window};
pub use builder::{Builder, InputAxis};
pub use check::{Allowed, BoundCheck, Check};
pub use constant::{Constant, Contents};
pub use dim::{Atom, Dim, Sizes, Symbol, Term};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use expansion::ExpandedSize;
pub use expr::{Expr, Node, NodeId};
pub use files::{LoadedFile, Loader, cache_directory, read_start, release_pages};
pub use fused::{Fused, Operand, Store};
pub use guard::SMALLEST_SYMBOLIC_SIZE;
pub use layout::{Layout, Mode};
pub use module::{Instruction, Module, Origin, ValueId};
pub use op::Op;
pub use scalar::{Scalar, round_to_odd};
pub use scalar_op::ScalarOp;
pub use signature::{Argument, Signature};
pub use source::{Source, Stage};
pub use storage_format::{Minifloat, StorageFormat};
pub use tensor::{Tensor, TensorMut};
pub use types::{Shape, TensorType, Type, element_count, inverse_permutation, permuted};
pub use verify::verify;

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");
