//! What can go wrong between a lowered module and a Vulkan device.

use ash::vk;

/// A failure of the Vulkan target.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum VulkanError {
    /// The Vulkan loader is not installed.
    #[error("the Vulkan loader could not be opened: {0}")]
    NoLoader(String),
    /// The loader is installed, but no driver with a device is.
    #[error("the Vulkan loader found no driver with a device")]
    NoDriver,
    /// There are fewer devices than the index asks for.
    #[error("there is no Vulkan device {index}: {count} found")]
    NoSuchDevice {
        /// The index that was asked for.
        index: usize,
        /// How many devices there are.
        count: usize,
    },
    /// The device lacks something that every kernel needs.
    #[error("{name} cannot be used: {reason}")]
    UnusableDevice {
        /// The device's name.
        name: String,
        /// What it lacks.
        reason: String,
    },
    /// Validation was asked for, but its layer is not installed.
    #[error("validation was asked for, but VK_LAYER_KHRONOS_validation could not be loaded")]
    NoValidationLayer,
    /// The validation layer objected.
    #[error("the Vulkan validation layer reported: {0}")]
    Validation(String),
    /// Memory ran out.
    #[error("could not allocate {bytes} bytes for {purpose}: {reason}")]
    OutOfMemory {
        /// The size of the request.
        bytes: u64,
        /// What the memory was for.
        purpose: &'static str,
        /// Why it was refused.
        reason: String,
    },
    /// The driver reset the device. The target must be created again.
    #[error("the Vulkan device was lost during {call}")]
    DeviceLost {
        /// The call that found out.
        call: &'static str,
    },
    /// Any other error from the driver.
    #[error("{call} failed: {result:?}")]
    Call {
        /// The Vulkan function.
        call: &'static str,
        /// What it returned.
        result: vk::Result,
    },
    /// A valid kernel that this device cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// A shader and the code that fills its hooks disagree, which is a bug in this crate.
    #[error("a kernel could not be assembled: {0}")]
    Assembly(String),
}

pub(crate) type Result<T, E = VulkanError> = std::result::Result<T, E>;

/// Names the Vulkan function that a result came from.
pub(crate) trait During<T> {
    fn during(self, call: &'static str) -> Result<T>;
}

impl<T> During<T> for Result<T, vk::Result> {
    fn during(self, call: &'static str) -> Result<T> {
        self.map_err(|result| match result {
            vk::Result::ERROR_DEVICE_LOST => VulkanError::DeviceLost { call },
            result => VulkanError::Call { call, result },
        })
    }
}
