//! Tachylite's CPU target: SIMD kernels on a rayon pool.
//!
//! From the top down:
//!
//! - `target`, `compile` and `run` are the three steps. Compiling lowers a module and packs its
//!   `weights`; `bind` turns each kernel into phases for actual sizes; a `team` of threads runs
//!   them.
//! - `phase` holds the kernels, which cut their work into chunks and cache-sized blocks. `eval`
//!   runs the scalar expressions around them.
//! - `microkernels` are the inner loops, the only code compiled once per instruction set, over `simd`.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

mod base;
mod elements;
mod kernels;
mod microkernels;
mod plan;
mod simd;
mod target;
#[cfg(test)]
mod tests;
mod weights;

pub use base::memory::Side;
pub use simd::isa::Isa;
pub use target::{Cpu, CpuBackend, Options};
