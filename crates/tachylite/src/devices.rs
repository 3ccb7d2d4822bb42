//! Listing the machine's processor and devices.

use std::num::NonZeroUsize;

use tachylite_target::{Backend, DeviceProperties};

use crate::{InstructionSet, Result, Target, registry};

/// A GPU, or any other device with memory of its own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The target that runs on it.
    pub target: Target,
    /// Its position among the devices of its kind: the N of `gpu:N` and of [`Target::gpu_at`].
    pub index: usize,
    /// The name that its driver gives it.
    pub name: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is emulated on the CPU, as lavapipe is.
    pub is_software: bool,
    /// The size of its largest memory heap.
    pub memory_bytes: u64,
    /// The optional features that it has and Tachylite uses, for people to read.
    pub features: Vec<String>,
    /// Why Tachylite cannot use it, if it cannot.
    pub unusable: Option<String>,
}

/// The machine's devices of one kind.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceList {
    /// The name of the kind in a list of targets, such as `gpu`.
    pub kind: &'static str,
    /// The devices, best first, or the reason why there are none.
    pub devices: Result<Vec<GpuInfo>>,
}

/// One list for each kind of device that Tachylite knows.
///
/// ```
/// for list in tachylite::devices() {
///     for device in list.devices.unwrap_or_default() {
///         println!("{} is {}", device.target, device.name);
///     }
/// }
/// ```
pub fn devices() -> Vec<DeviceList> {
    let backends = registry::BACKENDS.iter().copied();
    let list = |backend: &'static dyn Backend| DeviceList {
        kind: backend.name(),
        devices: devices_of(backend),
    };
    (backends.filter(|backend| backend.has_devices()).map(list)).collect()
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
    devices_of(registry::GPU)
}

fn devices_of(backend: &'static dyn Backend) -> Result<Vec<GpuInfo>> {
    let describe = |(index, device): (usize, DeviceProperties)| GpuInfo {
        target: Target::new(backend, index),
        index,
        name: device.name,
        driver: device.driver,
        is_software: device.is_software,
        memory_bytes: device.memory_bytes,
        features: device.features,
        unusable: device.unusable,
    };
    let devices = backend.devices()?.into_iter();
    Ok(devices.enumerate().map(describe).collect())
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
