//! The interface between Tachylite and the devices it runs on.
//!
//! Work reaches a device in three steps, each rarer than the next: a [`Target`] compiles a module
//! into an [`Executable`], which is bound to actual sizes, and the [`Bound`] plan is run.
//! [`Schedule`] and [`MemoryPlan`] are the parts of that which targets have in common.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

mod cancellation;
mod data;
mod memory;
mod pool;
mod retention;
mod schedule;
mod sorting;
mod target;
mod work;

pub use cancellation::Cancellation;
pub use data::{Data, Destination, DeviceBuffer, DeviceMemory};
pub use memory::{Lifetime, MemoryPlan};
pub use pool::{COMPILER_STACK_BYTES, compile_pool};
pub use retention::Retention;
pub use schedule::{Buffer, Kernel, Order, Schedule, Temporary};
pub use sorting::sort_front;
pub use target::{Bound, Executable, KernelTime, Speed, Target};
pub use work::Work;

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");
