//! Tachylite's reference evaluator: the plainest correct meaning of every operator.
//!
//! It is the oracle that targets and passes are tested against, the constant folder, and the last
//! fallback. Each operator computes in `f64` or in exact integers and rounds once, at the end.
//! There are no threads and no SIMD.
//!
//! This crate is an internal layer of `tachylite`. Its interface may change in any release.

#![forbid(unsafe_code)]

mod attention;
mod cancellation;
mod composite;
mod compute_type;
mod contraction;
mod elementwise;
mod elimination;
mod fused;
mod interpreter;
mod movement;
mod operator;
mod projection;
mod quantized;
mod recurrent;
mod reduction;
mod sorting;
mod strided;
mod target;
mod view;

pub use interpreter::{always_passes, evaluate, materialize, run};
pub use target::{Reference, ReferenceBackend};

/// A hash of this crate's source.
pub const FINGERPRINT: &str = env!("SOURCE_FINGERPRINT");
