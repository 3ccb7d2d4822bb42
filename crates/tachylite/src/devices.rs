//! What the machine has.

use std::num::NonZeroUsize;

use crate::{InstructionSet, Result};

/// A Vulkan device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The number that [`Target::gpu_at`](crate::Target::gpu_at) takes.
    pub index: usize,
    /// The name that its driver gives it.
    pub name: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is an emulation on the CPU, such as lavapipe.
    pub is_software: bool,
    /// The size of its largest memory heap.
    pub memory_bytes: u64,
    /// The optional features that it has and Tachylite uses, for people to read.
    pub features: Vec<String>,
    /// Why Tachylite cannot use it, if it cannot.
    pub unusable: Option<String>,
}

/// The machine's Vulkan devices, best first. If there are none, the error says why.
///
/// ```
/// match tachylite::gpus() {
///     Ok(gpus) => gpus.iter().for_each(|gpu| println!("gpu:{} is {}", gpu.index, gpu.name)),
///     Err(reason) => println!("there is no GPU: {reason}"),
/// }
/// # Ok::<(), tachylite::Error>(())
/// ```
pub fn gpus() -> Result<Vec<GpuInfo>> {
    crate::gpu::list()
}

/// The processor, as [`Target::cpu`](crate::Target::cpu) uses it by default.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CpuInfo {
    /// The best instruction set that it has.
    pub instruction_set: InstructionSet,
    /// The threads that the process may use, given its affinity and its container's limits.
    pub threads: usize,
}

/// The machine's processor.
///
/// ```
/// let cpu = tachylite::cpu();
/// println!("{} threads with {}", cpu.threads, cpu.instruction_set);
/// # Ok::<(), tachylite::Error>(())
/// ```
pub fn cpu() -> CpuInfo {
    let best = InstructionSet::detected().into_iter().next();
    CpuInfo {
        instruction_set: best.unwrap_or(InstructionSet::Portable),
        threads: std::thread::available_parallelism().map_or(1, NonZeroUsize::get),
    }
}
