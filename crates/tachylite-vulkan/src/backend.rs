//! Listing GPUs, and opening the logical devices that sessions share.

use std::collections::BTreeMap;
use std::process;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tachylite_ir::{Result, ensure, error};
use tachylite_passes::Pipeline;
use tachylite_target::{Backend, DeviceProperties, OpenRequest, Target};

use crate::driver::{Adapter, Device, DeviceInfo, DeviceKind, Instance};
use crate::{VulkanOptions, VulkanTarget};

/// The backend named `gpu`.
pub struct VulkanBackend;

impl Backend for VulkanBackend {
    fn name(&self) -> &'static str {
        "gpu"
    }

    fn has_devices(&self) -> bool {
        true
    }

    fn devices(&self) -> Result<Vec<DeviceProperties>> {
        let properties = |device: DeviceInfo| DeviceProperties {
            name: device.name,
            driver: format!("{}, Vulkan {}", device.driver, device.api_version),
            is_software: device.kind == DeviceKind::Software,
            memory_bytes: device.memory_bytes,
            features: device.features.iter().map(ToString::to_string).collect(),
            unusable: device.unusable,
        };
        Ok(devices()?.into_iter().map(properties).collect())
    }

    fn open(&self, request: &OpenRequest<'_>) -> Result<Arc<dyn Target>> {
        let (index, settings) = (request.device_index, request.settings);
        let options = VulkanOptions {
            pipeline: Pipeline::without_all(request.disabled_passes)?,
            cooperative_matrices: settings.cooperative_matrices,
            vector_width: settings.vector_width,
            autotune: settings.autotune,
            progress: request.autotune_progress.cloned(),
            ..VulkanOptions::default()
        };
        let device = shared_device(index, request.occurrence, &options)?;
        let name = format!("{}:{index}", self.name());
        Ok(Arc::new(VulkanTarget::on(device, name, &options)))
    }
}

/// The machine's Vulkan devices, best first; unusable ones come last. If there are none, the error
/// says why.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let adapters = Adapter::enumerate(Instance::shared(VulkanOptions::default().validation)?)?;
    Ok(adapters.into_iter().map(|adapter| adapter.info).collect())
}

/// A new logical device, with a queue and memory of its own, on the GPU at `index`.
pub(crate) fn open_device(index: usize, options: &VulkanOptions) -> Result<Arc<Device>> {
    let adapters = Adapter::enumerate(Instance::shared(options.validation)?)?;
    let count = adapters.len();
    let mut adapter = (adapters.into_iter().nth(index))
        .ok_or_else(|| error!(Device, "there is no Vulkan device {index}: {count} found"))?;
    let limit = &mut adapter.hardware.allocation_bytes;
    *limit = options.allocation_limit.unwrap_or(u64::MAX).min(*limit);
    let device = Device::open(adapter)?;
    device.check_validation()?;
    Ok(device)
}

/// The logical device that the whole process uses for one occurrence of a GPU. It stays open while
/// any target or buffer holds it. One that is lost is replaced.
fn shared_device(index: usize, occurrence: usize, options: &VulkanOptions) -> Result<Arc<Device>> {
    static OPEN: Mutex<BTreeMap<(usize, usize), Weak<Device>>> = Mutex::new(BTreeMap::new());
    static OPENER: OnceLock<u32> = OnceLock::new();
    // A fork has the driver's state and none of its threads, so it would wait for ever.
    ensure!(
        *OPENER.get_or_init(process::id) == process::id(),
        Device,
        "a process cannot use a GPU if it was forked from one that did; start it afresh"
    );
    let mut open = OPEN.lock();
    if let Some(device) = open.get(&(index, occurrence)).and_then(Weak::upgrade)
        && !device.is_lost()
    {
        return Ok(device);
    }
    let device = open_device(index, options)?;
    open.insert((index, occurrence), Arc::downgrade(&device));
    Ok(device)
}
