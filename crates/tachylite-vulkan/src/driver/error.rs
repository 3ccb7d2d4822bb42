//! Vulkan's result codes as Tachylite's errors.

use ash::vk;
use tachylite_ir::{Result, error};

pub(super) trait VkResultExt<T> {
    /// Names the Vulkan function that a result came from.
    fn in_call(self, call: &str) -> Result<T>;
}

impl<T> VkResultExt<T> for Result<T, vk::Result> {
    fn in_call(self, call: &str) -> Result<T> {
        self.map_err(|result| match result {
            vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
                error!(OutOfMemory, "the host ran out of memory in {call}")
            }
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => {
                error!(OutOfMemory, "the Vulkan device ran out of memory in {call}")
            }
            vk::Result::ERROR_DEVICE_LOST => error!(
                Device,
                "the Vulkan device was lost in {call}; a new session will open it again"
            ),
            _ => error!(Device, "{call} failed with {result:?}"),
        })
    }
}
