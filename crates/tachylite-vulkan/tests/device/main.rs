//! The Vulkan target's memory, devices and autotuning. Its kernels are tested in `tests/kernels`.

mod memory;
mod runs;

use tachylite_vulkan::testing::has_device;
use tachylite_vulkan::{VulkanOptions, VulkanTarget};

/// A logical device that no other test uses, if there is a GPU.
fn open(options: &VulkanOptions) -> Option<VulkanTarget> {
    has_device().then(|| VulkanTarget::new(0, options).unwrap())
}
