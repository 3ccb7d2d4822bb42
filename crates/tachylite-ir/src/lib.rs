//! Tachylite's intermediate representation.
//!
//! A [`Module`] is a list of SSA instructions over one closed set of operators, which [`op`] defines.
//! Type and shape inference runs as each instruction is added, so a module is well typed by
//! construction. Sizes are [`Dim`]s, which may be symbolic; a [`Source`] settles questions about them
//! with a [`Builder`], which records the answers as guards.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![deny(unsafe_code)]

mod builder;
mod constant;
mod dim;
mod dtype;
mod error;
mod expansion;
mod expr;
#[allow(unsafe_code)]
mod files;
mod guard;
mod host_kernel;
mod host_memory;
mod layout;
mod module;
pub mod op;
mod quantized;
mod scalar;
mod scalar_op;
mod signature;
mod source;
mod storage_format;
mod tensor;
mod text;
mod types;
mod verify;

pub use builder::{Builder, InputAxis};
pub use constant::{Constant, Contents};
pub use dim::{Atom, Dim, Sizes, Symbol, Term};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use expansion::ExpandedSize;
pub use expr::{Expr, Node, NodeId};
pub use files::{LoadedFile, Loader, cache_directory, read_start, release_pages};
pub use guard::SMALLEST_SYMBOLIC_SIZE;
pub use host_kernel::{HostContext, HostKernel, Threads, host_function};
pub use host_memory::{fits_in_memory, zeroed_vec};
pub use layout::{Layout, Mode};
pub use module::{Instruction, Module, Origin, ValueId};
pub use op::attention::{Attention, PagedAttention, PagedInputs};
pub use op::check::{Allowed, BoundCheck, Check};
pub use op::composite::Norm;
pub use op::contraction::{Conv, ConvLayout, Gate, Projection};
pub use op::fused::{Fused, Operand, Store};
pub use op::host::{Host, SharedKernel};
pub use op::recurrent::{Cell, Direction, Recurrent, RecurrentInputs};
pub use op::reduction::Reduction;
pub use op::sorting::ArgReduce;
pub use op::view::Slice;
pub use op::window::{Padding, Window};
pub use op::{Access, Folding, HalfPrecision, Op, OpKind};
pub use quantized::{Blockwise, Quantized};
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
