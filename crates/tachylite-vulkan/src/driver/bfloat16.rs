//! `VK_KHR_shader_bfloat16`, which is newer than `ash`.

use std::ffi::{CStr, c_void};
use std::ptr;

use ash::vk;

pub(super) const NAME: &CStr = c"VK_KHR_shader_bfloat16";
pub(super) const COMPONENT_TYPE: vk::ComponentTypeKHR =
    vk::ComponentTypeKHR::from_raw(1_000_141_000);

/// `VkPhysicalDeviceShaderBfloat16FeaturesKHR`.
#[repr(C)]
pub(super) struct Features {
    structure_type: vk::StructureType,
    next: *mut c_void,
    scalars: vk::Bool32,
    dot_products: vk::Bool32,
    matrices: vk::Bool32,
}

impl Features {
    /// Those that cooperative matrices need, all on or all off.
    pub fn of_matrices(are_on: bool) -> Self {
        Self {
            structure_type: vk::StructureType::from_raw(1_000_141_000),
            next: ptr::null_mut(),
            scalars: are_on.into(),
            dot_products: vk::FALSE,
            matrices: are_on.into(),
        }
    }

    pub fn has_matrices(&self) -> bool {
        self.scalars & self.matrices == vk::TRUE
    }
}

impl Default for Features {
    fn default() -> Self {
        Self::of_matrices(false)
    }
}

// SAFETY: the structure is laid out as Vulkan defines it, and Vulkan lets it extend these two.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Features {}
// SAFETY: as above.
unsafe impl vk::ExtendsDeviceCreateInfo for Features {}
