//! All that the facade knows of Vulkan: listing devices and opening them.

use std::collections::BTreeMap;
use std::process;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tachylite_ir::{Result, ensure};
use tachylite_passes::Pipeline;
pub(crate) use tachylite_vulkan::VulkanTarget as Device;
use tachylite_vulkan::{DeviceKind, VulkanOptions};

use crate::options::Progress;
use crate::site::{Role, Site};
use crate::{GpuInfo, GpuMemory, Target};

pub(crate) fn list() -> Result<Vec<GpuInfo>> {
    let devices = tachylite_vulkan::devices()?.into_iter().enumerate();
    let described = devices.map(|(index, device)| GpuInfo {
        index,
        name: device.name,
        driver: format!("{}, Vulkan {}", device.driver, device.api_version),
        is_software: device.kind == DeviceKind::Software,
        memory_bytes: device.memory_bytes,
        features: device.features.iter().map(ToString::to_string).collect(),
        unusable: device.unusable,
    });
    Ok(described.collect())
}

/// Opens the GPU with this index, for the target with this id.
pub(crate) fn open(
    index: usize,
    id: usize,
    targets: &[Target],
    pipeline: Pipeline,
    progress: Option<&Progress>,
) -> Result<Site> {
    let (target, earlier) = (&targets[id], targets[..id].iter());
    let repeats = earlier.filter(|other| other.kind == target.kind).count();
    let device = logical_device(index, repeats)?;
    let options = VulkanOptions {
        pipeline,
        cooperative_matrices: target.cooperative_matrices,
        vector_width: target.vector_width,
        tune: target.tune,
        progress: progress.map(|progress| tachylite_vulkan::Progress(progress.0.clone())),
        ..VulkanOptions::default()
    };
    // The last quarter is for activations, and for whatever else uses the GPU.
    let default_budget = match targets.len() {
        1 => u64::MAX,
        _ => device.info().memory_bytes / 4 * 3,
    };
    Ok(Site {
        backend: Arc::new(device.share(&options)),
        device: Some(device),
        role: Role::Listed,
        interprets: false,
        offload_copy: target.offload_copy,
        weight_budget: target.weight_budget.unwrap_or(default_budget),
    })
}

pub(crate) fn memory(device: &Device) -> GpuMemory {
    let memory = device.memory();
    GpuMemory {
        held_bytes: memory.held,
        weight_bytes: memory.weights,
        activation_bytes: memory.activations,
    }
}

/// One of the logical devices on a GPU. It stays open while any session or buffer uses it. One that
/// is lost is replaced.
fn logical_device(index: usize, number: usize) -> Result<Arc<Device>> {
    static OPEN: Mutex<BTreeMap<(usize, usize), Weak<Device>>> = Mutex::new(BTreeMap::new());
    static OPENER: OnceLock<u32> = OnceLock::new();
    // A fork has the driver's state and none of its threads, so it would wait for ever.
    ensure!(
        *OPENER.get_or_init(process::id) == process::id(),
        Device,
        "a process cannot use a GPU if it was forked from one that did; start it afresh"
    );
    let mut open = OPEN.lock();
    if let Some(device) = open.get(&(index, number)).and_then(Weak::upgrade)
        && !device.is_lost()
    {
        return Ok(device);
    }
    // Sessions compile on targets that share this one, so it has no pipelines to keep.
    let options = VulkanOptions {
        cache_directory: None,
        ..VulkanOptions::default()
    };
    let device = Arc::new(Device::new(index, &options)?);
    open.insert((index, number), Arc::downgrade(&device));
    Ok(device)
}
