//! Tachylite's Vulkan target.
//!
//! [`VulkanBackend`] lists and opens the machine's devices, and a [`VulkanTarget`] compiles for one.
//! The Vulkan loader is opened at run time, so nothing is needed to build or link.
//!
//! | module | its job |
//! |---|---|
//! | `driver` | owning wrappers around Vulkan objects; all of the `unsafe` code |
//! | `link` | fills the hooks of a shader with SPIR-V emitted from a fused expression |
//! | `kernel` | picks the shader and the tiles for each kind of fused kernel |
//! | `plan` | compiles, binds and runs whole modules |
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![deny(unsafe_code)]

mod backend;
mod disk_cache;
#[allow(unsafe_code)]
mod driver;
mod gpu;
mod kernel;
mod link;
mod options;
mod plan;
mod target;
mod tensor_pool;
#[cfg(feature = "testing")]
pub mod testing;
mod weights;

pub use backend::{VulkanBackend, devices};
pub use driver::{DeviceInfo, DeviceKind};
pub use options::VulkanOptions;
pub use target::VulkanTarget;
