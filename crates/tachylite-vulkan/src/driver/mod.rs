//! Owning wrappers around Vulkan objects. All of the crate's `unsafe` code is here.
//!
//! Every object holds an `Arc` of its [`Device`], so the device is destroyed last. Nothing in this
//! module knows about tensors.

mod adapter;
mod bfloat16;
mod buffer;
mod commands;
mod device;
mod error;
#[cfg(feature = "testing")]
pub(crate) mod fault_injection;
mod float_controls;
mod hardware;
mod instance;
mod loader;
mod pipeline;
mod recorder;
mod timestamps;
mod transfer;

pub(crate) use adapter::Adapter;
pub use adapter::{DeviceInfo, DeviceKind};
pub(crate) use buffer::{Buffer, StagingBuffer, address_words};
pub(crate) use commands::{CommandPool, Commands};
pub(crate) use device::{BLOCK_BYTES, Device};
pub(crate) use float_controls::FloatControls;
pub(crate) use hardware::{FragmentShape, Hardware};
pub(crate) use instance::Instance;
pub(crate) use pipeline::{PUSH_CONSTANT_WORDS, Pipeline, Pipelines, Shader};
pub(crate) use recorder::{Barrier, Recorder};
pub(crate) use timestamps::Timestamps;
pub(crate) use transfer::Transfers;
