//! Tachylite's CPU target: SIMD kernels on a thread pool.
//!
//! Each layer uses only those beneath it:
//!
//! | layer | its job |
//! |---|---|
//! | `target` | the `Target` trait and its options |
//! | `plan` | compiles a module, binds it to sizes, and runs it |
//! | `kernels` | cuts each operator into chunks for threads and blocks for caches |
//! | `weights` | packs constants |
//! | `elements` | scalar operators, casts, loads and stores in every element type |
//! | `microkernels` | the inner loops over vectors, compiled once per instruction set |
//! | `simd` | one file for each instruction set |
//! | `base` | memory, views, guard pages and the thread pool |
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

mod base;
mod elements;
mod kernels;
mod microkernels;
mod plan;
mod simd;
mod target;
mod testing;
#[cfg(test)]
mod tests;
mod weights;

pub use base::memory::Side;
pub use simd::isa::Isa;
pub use target::{Cpu, CpuBackend, Options};
#[cfg(feature = "guard-pages")]
pub use testing::with_guard_pages;
