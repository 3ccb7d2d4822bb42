//! A tensor-graph compiler and inference engine for CPUs and Vulkan GPUs.
//!
//! ```no_run
//! use tachylite::{Session, Tensor};
//!
//! let session = Session::load("classifier.onnx")?;
//! let image = Tensor::new([1, 3, 224, 224], vec![0.5_f32; 3 * 224 * 224])?;
//! let outputs = session.run([("input", image)])?;
//! let scores: &[f32] = outputs[0].as_slice()?;
//! # Ok::<(), tachylite::Error>(())
//! ```
//!
//! A [`Model`] comes from an ONNX file, or from a [`Program`] built in code. A [`Session`] compiles
//! it for the [`Target`]s named in its [`Options`] and runs it. [`Session::plans`] shows what went
//! where, and why.

#![forbid(unsafe_code)]

mod arguments;
mod batch;
pub mod compare;
mod decoder;
mod devices;
mod engine;
mod execute;
#[cfg_attr(not(feature = "vulkan"), path = "without_gpu.rs")]
mod gpu;
#[cfg(feature = "hub")]
pub mod hub;
mod model;
#[cfg(feature = "onnx")]
pub mod onnx;
mod options;
mod placement;
mod precision;
mod program;
mod report;
mod saved;
mod session;
mod site;
mod state;
mod target;
mod value;

pub use decoder::Decoder;
pub use devices::{CpuInfo, GpuInfo, cpu, gpus};
pub use half::{bf16, f16};
pub use model::{Extent, Model, Port};
pub use options::Options;
pub use precision::{Calibration, LayerError, Precision};
pub use program::{ModuleId, Operator, Program, ValueId, Windows};
pub use report::{Fallback, Fault, KernelProfile, Plan, Reason, Region, Statistics, TargetInfo};
pub use session::Session;
pub use state::State;
pub use tachylite_cpu::Isa as InstructionSet;
pub use tachylite_ir::{DType, Element, Error, ErrorKind, Result, Tensor};
pub use tachylite_target::Cancellation;
pub use target::Target;
pub use value::{Buffer, Outputs, Value};
