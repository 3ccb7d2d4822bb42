//! The interface between Tachylite and its targets, and the parts that targets have in common.
//!
//! | trait | one for each | its job |
//! |---|---|---|
//! | [`Backend`] | kind of target | has a name, lists devices, opens targets |
//! | [`Target`] | entry in a session's list | says what it supports, and compiles modules |
//! | [`Executable`] | compiled region | binds to actual sizes |
//! | [`Bound`] | set of sizes | runs and profiles |
//! | [`Allocator`] | target that has buffers | makes, fills and copies them |
//! | [`Device`] | target outside host memory | identifies and measures that memory |
//! | [`Allocation`] | buffer | moves its bytes to and from the host |
//!
//! [`Schedule`] orders a lowered module's kernels, [`MemoryPlan`] packs their temporaries into an
//! arena, and [`ShrinkPolicy`] says when to release idle arenas. [`BoundsCheck`] proves at bind that
//! their views fit their buffers. [`CodeReader`] and [`ParameterReader`] read quantised weights in
//! place, for packing.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

mod backend;
mod bounds;
mod cancellation;
mod compile_pool;
mod data;
mod device;
mod memory_planning;
mod partial_sort;
mod quantized;
mod roofline;
mod schedule;
mod shrink_policy;
mod target;

pub use backend::{
    AutotuneProgress, Backend, DeviceProperties, DisabledBackend, OpenRequest, Settings,
};
pub use bounds::{BoundsCheck, check_view};
pub use cancellation::Cancellation;
pub use compile_pool::{COMPILER_STACK_BYTES, compile_pool};
pub use data::{Allocation, Data, Destination, DeviceBuffer};
pub use device::{Allocator, Device, DeviceId, MemoryUse};
pub use memory_planning::{Lifetime, MemoryPlan};
pub use partial_sort::partial_sort;
pub use quantized::{CodeReader, Evaluator, ParameterReader};
pub use roofline::{Speed, Work};
pub use schedule::{Buffer, Kernel, Order, Schedule, Temporary};
pub use shrink_policy::ShrinkPolicy;
pub use target::{Bound, Executable, KernelTime, Target};

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");
