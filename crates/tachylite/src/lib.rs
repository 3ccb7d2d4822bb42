//! A tensor-graph compiler and inference engine for CPUs and Vulkan GPUs.

#[cfg(feature = "hub")]
pub mod hub;
