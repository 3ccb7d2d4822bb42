//! The SPIR-V linker: turns a shader with placeholder hooks into a kernel for one fused expression.
//!
//! [`Template`] is a shader as it was compiled from GLSL. A [`Writer`] edits a copy of its SPIR-V.
//! An [`Emitter`] adds what Tachylite's IR needs on top of that: index arithmetic over dims,
//! loads and stores through layouts, and the scalar operators.
//!
//! Emitted code is scalar, one value per component, which is what GPUs execute anyway; only memory
//! accesses are vectors. It is also naive. Sharing and hoisting are left to the driver's compiler.

mod arguments;
mod check;
mod codes;
mod emitter;
mod expr;
mod float;
mod index;
mod memory;
mod register;
mod scalar;
mod scratch;
mod template;
mod writer;

pub(crate) use arguments::{Argument, PUSHED_BEFORE_OVERFLOW};
pub(crate) use check::Status;
pub(crate) use codes::Field;
pub(crate) use emitter::{Emitter, LaunchConfig, Linked};
pub(crate) use expr::{Epilogue, Form, accesses, loads_vectors};
pub(crate) use index::{Index, Point, width_dividing};
pub(crate) use scalar::is_emitted;
pub(crate) use scratch::share_scratch;
pub(crate) use template::{Template, template};
pub(crate) use writer::Id;
use writer::Writer;
