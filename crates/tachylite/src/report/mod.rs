//! Reports on a session: its targets, statistics, memory, profiles and plans.

mod dot;
mod lowering;
mod plan;

use std::time::Duration;

use tachylite_ir::Tensor;
use tachylite_target::KernelTime;

pub use self::plan::{Fallback, Plan, Reason, Region};

/// One of a session's targets.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TargetInfo {
    /// The short name: `cpu`, `gpu:0` or `ref`.
    pub name: String,
    /// What the hardware is, for people.
    pub description: String,
}

/// Totals over the life of a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The plans that it has compiled.
    pub plans_compiled: u64,
    /// The tensors that its runs have copied to or from a GPU. Weights do not count, and a copy
    /// from one GPU to another counts as two.
    pub copies: u64,
    /// The size of those tensors.
    pub bytes_copied: u64,
}

/// The GPU memory that Tachylite has allocated, for all the sessions of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuMemory {
    /// All that is allocated, in use or not.
    pub held_bytes: u64,
    /// The weights, in the form that kernels read.
    pub weight_bytes: u64,
    /// The most that a run has needed at one time for inputs, outputs and intermediate results.
    pub activation_bytes: u64,
}

/// An instruction whose result is not the reference evaluator's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// The instruction, as it is numbered in the unoptimised IR of its stage.
    pub instruction: String,
    /// The node of the model that it came from; may be empty.
    pub node: String,
    /// The session's result.
    pub actual: Tensor,
    /// The reference evaluator's result.
    pub expected: Tensor,
}

/// How long one kernel took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelProfile {
    /// What the kernel is: its algorithm and shape.
    pub name: String,
    /// The node of the model that it came from; may be empty.
    pub node: String,
    /// The name of the target that ran it, or `host` for a host kernel.
    pub target: String,
    /// The time it took.
    pub duration: Duration,
    /// The floating-point operations that it performs, counting a multiply-add as two.
    pub flops: u64,
    /// The fewest bytes that it must read and write.
    pub bytes: u64,
}

impl KernelProfile {
    pub(crate) fn new(time: KernelTime, target: String) -> Self {
        Self {
            name: time.name,
            node: time.origin,
            target,
            duration: time.duration,
            flops: time.flops,
            bytes: time.bytes,
        }
    }
}
