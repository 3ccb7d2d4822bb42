//! The machine's best Vulkan device under test.

use std::sync::{Arc, LazyLock};

use tachylite_target::Target;
use tachylite_vulkan::testing::has_device;
use tachylite_vulkan::{DeviceKind, VulkanOptions, VulkanTarget};

use crate::{Configuration, TestTarget, Tuning, VULKAN};

/// One target for each of a case's tunings.
pub struct TestVulkan;

/// Opening a logical device is slow, so the tests share one.
static DEVICE: LazyLock<VulkanTarget> = LazyLock::new(|| VulkanTarget::new(0, &options()).unwrap());

/// The defaults, with no files written.
pub fn options() -> VulkanOptions {
    VulkanOptions {
        cache_directory: None,
        ..VulkanOptions::default()
    }
}

fn open(tuning: &Tuning) -> VulkanTarget {
    let options = VulkanOptions {
        compute_units: tuning.compute_units.and_then(|units| units.try_into().ok()),
        tiling_rank: tuning.tiling_rank,
        vector_width: tuning.vector_width,
        cooperative_matrices: !tuning.without_cooperative_matrices,
        allocation_limit: tuning.allocation_limit,
        ..options()
    };
    match options.allocation_limit {
        Some(_) => VulkanTarget::new(0, &options).unwrap(),
        None => DEVICE.share(&options),
    }
}

impl TestTarget for TestVulkan {
    fn name(&self) -> &'static str {
        VULKAN
    }

    fn is_present(&self) -> bool {
        has_device()
    }

    fn is_software_gpu(&self) -> bool {
        DEVICE.info().kind == DeviceKind::Software
    }

    fn is_hardware_gpu(&self) -> bool {
        !self.is_software_gpu()
    }

    fn has_feature(&self, name: &str) -> bool {
        DEVICE.info().features.contains(&name)
    }

    fn may_flush_subnormals(&self) -> bool {
        !self.has_feature("subnormals")
    }

    fn instance(&self) -> Arc<dyn Target> {
        Arc::new(DEVICE.share(&options()))
    }

    fn configurations(&self, tunings: &[Tuning]) -> Vec<Configuration> {
        let configure = |tuning| Configuration {
            target: Arc::new(open(tuning)),
            label: format!("{}, {tuning:?}", DEVICE.info().name),
            is_typical: true,
        };
        tunings.iter().map(configure).collect()
    }
}
