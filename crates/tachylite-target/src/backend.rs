//! Backends: the kinds of target, each of which lists its devices and opens targets by name.

use std::fmt;
use std::num::NonZeroUsize;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use tachylite_ir::{Result, bail};

use crate::Target;

/// A kind of target, such as the CPU or Vulkan. The facade's registry has one value of each, and
/// needs nothing else from a target's crate.
pub trait Backend: Sync + RefUnwindSafe {
    /// The name that users write, such as `cpu` or `gpu`. Saved models hold it, so it never changes.
    fn name(&self) -> &'static str;

    /// Whether its targets run on [`Device`](crate::Device)s, and not in host memory. `NAME:N` then
    /// names the Nth device, and `NAME` the first.
    fn has_devices(&self) -> bool {
        false
    }

    /// The machine's devices, best first, without opening any. If it should have some and has none,
    /// the error says why.
    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        Ok(Vec::new())
    }

    /// Opens one entry of a session's list of targets.
    fn open(&self, request: &OpenRequest<'_>) -> Result<Arc<dyn Target>>;
}

/// Stands in for a device backend that a cargo feature has left out of the build. Its name still
/// parses, so a saved model that lists it can be loaded and run elsewhere.
pub struct DisabledBackend {
    /// The name of the real backend.
    pub name: &'static str,
    /// The message of every attempt to use it.
    pub reason: &'static str,
}

impl Backend for DisabledBackend {
    fn name(&self) -> &'static str {
        self.name
    }

    fn has_devices(&self) -> bool {
        true
    }

    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        bail!(Device, "{}", self.reason)
    }

    fn open(&self, _request: &OpenRequest<'_>) -> Result<Arc<dyn Target>> {
        bail!(Device, "{}", self.reason)
    }
}

/// What can be known of a device before it is opened.
#[derive(Clone, Debug)]
pub struct DeviceProperties {
    /// The name that its driver gives it.
    pub name: String,
    /// The driver's name and version.
    pub driver: String,
    /// Whether it is emulated on the CPU. `auto` never chooses such a device.
    pub is_software: bool,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// The optional features that it has and the backend uses, for people to read.
    pub features: Vec<String>,
    /// Why it cannot be opened, if it cannot.
    pub unusable: Option<String>,
}

/// Which target to open, and how it is to compile.
#[derive(Debug)]
pub struct OpenRequest<'a> {
    /// The device's position in [`Backend::devices`]; 0 for a backend that has none.
    pub device_index: usize,
    /// How many earlier entries of the session's list name the same device. Sessions expect to
    /// exchange buffers between targets that agree in this and in the index.
    pub occurrence: usize,
    /// What the user chose for this target.
    pub settings: &'a Settings,
    /// The optional passes to leave out when lowering.
    pub disabled_passes: &'a [&'a str],
    /// Where to report the progress of autotuning.
    pub autotune_progress: Option<&'a AutotuneProgress>,
}

/// The settings that every backend is given. Each ignores those that do not apply to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The most host threads that a run uses. By default, all that the process may use.
    pub threads: Option<NonZeroUsize>,
    /// The name of the instruction set to use in place of the best one.
    pub instruction_set: Option<&'static str>,
    /// The most elements that a kernel moves at a time: 1, 2, 4, 8 or 16.
    pub vector_width: Option<usize>,
    /// Whether matmuls may use matrix units.
    pub cooperative_matrices: bool,
    /// Whether to time candidate kernels and use the fastest.
    pub autotune: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            threads: None,
            instruction_set: None,
            vector_width: None,
            cooperative_matrices: true,
            autotune: false,
        }
    }
}

/// A callback that takes the number of autotuning trials done, and their total.
#[derive(Clone)]
pub struct AutotuneProgress(pub Arc<dyn Fn(usize, usize) + Send + Sync>);

impl fmt::Debug for AutotuneProgress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("AutotuneProgress")
    }
}
