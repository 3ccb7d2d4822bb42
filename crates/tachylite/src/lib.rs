//! A tensor-graph compiler and inference engine for CPUs and Vulkan GPUs.
//!
//! ```
//! use tachylite::{Session, Tensor};
//!
//! let session = Session::load("examples/dense.onnx")?;
//! let rows = Tensor::new([2, 2], vec![5.0_f32, 2.0, 1.0, 4.0])?;
//! let outputs = session.run([("x", rows)])?;
//! assert_eq!(outputs[0].as_slice::<f32>()?, [3.0, 0.0]);
//! # Ok::<(), tachylite::Error>(())
//! ```
//!
//! That model, which the examples use throughout, takes `x: f32[batch, 2]`. Its node `dense`
//! subtracts the second column from the first, and its node `relu` gives `y: f32[batch, 1]`.
//!
//! A [`Model`] comes from an ONNX file, or from a [`Program`] built in code. A [`Session`] compiles
//! it for the [`Target`]s named in its [`Options`] and runs it. [`Session::plans`] shows what went
//! where, and why. [`Session::save`] writes it all to one file.
//!
//! | cargo feature | default | adds |
//! |---|---|---|
//! | `onnx` | on | ONNX models |
//! | `vulkan` | on | GPUs |
//! | `hub` | off | downloads from the Hugging Face Hub |
//! | `images` | off | the ONNX operator `ImageDecoder` |
//! | `text` | off | text generation: tokenizers and chat templates |

#![deny(unsafe_code)]

mod arguments;
#[doc(hidden)]
pub mod atomic_file;
#[doc(hidden)]
pub mod background;
mod batch;
pub mod compare;
#[cfg(feature = "onnx")]
#[doc(hidden)]
pub mod compat;
#[cfg(feature = "onnx")]
pub mod custom;
mod decoder;
mod devices;
mod engine;
mod execute;
mod generation;
#[cfg(feature = "hub")]
pub mod hub;
#[doc(hidden)]
pub mod log;
mod map;
mod model;
#[cfg(feature = "onnx")]
pub mod onnx;
mod open_target;
mod options;
mod placement;
mod precision;
mod program;
mod registry;
mod report;
mod saved;
mod session;
mod state;
mod target;
#[cfg(feature = "text")]
pub mod text;
mod value;

pub use decoder::Decoder;
pub use devices::{CpuInfo, DeviceList, GpuInfo, cpu, devices, gpus};
pub use generation::{Completion, FinishReason, GenerationOptions};
pub use half::{bf16, f16};
pub use map::Map;
pub use model::{Container, Extent, Metadata, Model, Port};
pub use options::Options;
pub use precision::{Calibration, LayerError, Precision};
pub use program::{AttentionOptions, Combine, ModuleId, Operator, Program, ValueId, Windows};
pub use registry::InstructionSet;
pub use report::{
    Fallback, Fault, GpuMemory, KernelProfile, Plan, Reason, Region, Statistics, TargetInfo,
};
pub use session::Session;
pub use state::State;
pub use tachylite_ir::{DType, Element, Error, ErrorKind, Result, Tensor};
pub use tachylite_target::Cancellation;
pub use target::Target;
pub use value::{Buffer, Outputs, Value};

// Users may rely on these bounds, which a change to a private field could take away.
const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(Model, Program, Operator, Options, Target, Calibration)>();
    crosses_threads::<(Session, State, Decoder, Plan, Cancellation)>();
    crosses_threads::<(Tensor, Buffer, Value, Outputs, Error)>();
};
