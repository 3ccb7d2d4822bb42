//! A logical device, with its one queue and its allocators.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ash::{ext, khr, vk};
use gpu_allocator::AllocationSizes;
use gpu_allocator::vulkan::{Allocator, AllocatorCreateDesc};
use parking_lot::{Mutex, MutexGuard};
use tachylite_ir::{Result, error};
use tachylite_target::MemoryUse;

use super::adapter::Adapter;
use super::bfloat16;
use super::error::VkResultExt;
use super::pipeline::PUSH_CONSTANT_WORDS;

const MEBIBYTE: u64 = 1 << 20;

/// The first block of [`MemoryPool::Transient`].
pub(crate) const BLOCK_BYTES: u64 = 32 * MEBIBYTE;

pub(crate) struct Device {
    pub adapter: Adapter,
    /// The figures of [`MemoryUse`] that only the users of its buffers know.
    pub weight_bytes: AtomicU64,
    pub activation_bytes: AtomicU64,
    /// The buffers that have an allocation to themselves.
    pub(super) dedicated_buffers: AtomicU64,
    pub(super) queue: Mutex<vk::Queue>,
    pub(super) is_lost: AtomicBool,
    // Declared before `raw`, so that their memory is freed while the device still exists.
    allocators: [Mutex<Allocator>; 3],
    pub(super) raw: RawDevice,
}

/// Where memory comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MemoryPool {
    /// An allocation of just the right size or, once there are many of those, small blocks.
    Persistent,
    /// Large blocks, so that a tensor made for one run seldom costs a call to the driver.
    Transient,
    /// The host's cached memory.
    Staging,
    /// The device's memory where the host can write it. It is allocated as persistent memory is.
    Mapped,
}

/// The handles that are destroyed after everything else.
pub(super) struct RawDevice {
    device: ash::Device,
    /// Kernels take push constants and no descriptors, so all pipelines share one layout.
    pub pipeline_layout: vk::PipelineLayout,
}

impl Device {
    /// Opens a device with exactly the features that `adapter.hardware` lists.
    pub fn open(adapter: Adapter) -> Result<Arc<Self>> {
        let unusable =
            |reason: &str| error!(Device, "{} cannot be used: {reason}", adapter.info.name);
        if let Some(reason) = &adapter.info.unusable {
            return Err(unusable(reason));
        }
        let raw = RawDevice::create(&adapter)?;
        // SAFETY: the device was created with one queue of this family.
        let queue = unsafe { raw.get_device_queue(adapter.queue_family, 0) };
        let allocator = |allocation_sizes| {
            let allocator = Allocator::new(&AllocatorCreateDesc {
                instance: adapter.instance.raw.clone(),
                device: raw.device.clone(),
                physical_device: adapter.raw,
                debug_settings: Default::default(),
                buffer_device_address: true,
                allocation_sizes,
            });
            allocator
                .map(Mutex::new)
                .map_err(|error| unusable(&error.to_string()))
        };
        let transient = AllocationSizes::new(BLOCK_BYTES, 4 * MEBIBYTE);
        let allocators = [
            allocator(AllocationSizes::new(4 * MEBIBYTE, 4 * MEBIBYTE))?,
            allocator(transient.with_max_device_memblock_size(4 * BLOCK_BYTES))?,
            allocator(AllocationSizes::new(16 * MEBIBYTE, 16 * MEBIBYTE))?,
        ];
        Ok(Arc::new(Self {
            adapter,
            weight_bytes: AtomicU64::new(0),
            activation_bytes: AtomicU64::new(0),
            dedicated_buffers: AtomicU64::new(0),
            queue: Mutex::new(queue),
            is_lost: AtomicBool::new(false),
            allocators,
            raw,
        }))
    }

    pub(super) fn allocator(&self, pool: MemoryPool) -> MutexGuard<'_, Allocator> {
        let [persistent, transient, staging] = &self.allocators;
        match pool {
            MemoryPool::Persistent | MemoryPool::Mapped => persistent.lock(),
            MemoryPool::Transient => transient.lock(),
            MemoryPool::Staging => staging.lock(),
        }
    }

    pub fn memory(&self) -> MemoryUse {
        let capacity = |pool| self.allocator(pool).capacity();
        MemoryUse {
            held: capacity(MemoryPool::Persistent) + capacity(MemoryPool::Transient),
            weights: self.weight_bytes.load(Ordering::Relaxed),
            activations: self.activation_bytes.load(Ordering::Relaxed),
        }
    }

    /// Whether the device has failed for good.
    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::Relaxed)
    }

    /// Fails if the validation layer is on and has objected to anything so far.
    pub fn check_validation(&self) -> Result<()> {
        self.adapter.instance.check_validation()
    }
}

impl RawDevice {
    fn create(adapter: &Adapter) -> Result<Self> {
        let hardware = &adapter.hardware;
        let cooperative = hardware.fragment.is_some();
        let features = vk::PhysicalDeviceFeatures::default()
            .sparse_binding(hardware.sparse_binding)
            .shader_int16(hardware.storage_16_bit)
            .shader_int64(hardware.int64)
            .shader_float64(hardware.float64);
        let mut features_11 = vk::PhysicalDeviceVulkan11Features::default()
            .storage_buffer16_bit_access(hardware.storage_16_bit);
        let mut features_12 = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .storage_buffer8_bit_access(hardware.storage_8_bit)
            .shader_int8(hardware.storage_8_bit)
            .shader_float16(cooperative || hardware.float_controls.converts_to_f16())
            .vulkan_memory_model(cooperative)
            .vulkan_memory_model_device_scope(cooperative);
        let mut size_control = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let mut matrices =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut bf16 = bfloat16::Features::of_matrices(true);
        let mut dots = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default()
            .shader_integer_dot_product(true);
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(adapter.queue_family)
            .queue_priorities(&[1.0])];

        let mut extensions = Vec::new();
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_features(&features)
            .push_next(&mut features_11)
            .push_next(&mut features_12);
        if cooperative {
            extensions.push(khr::cooperative_matrix::NAME.as_ptr());
            extensions.push(ext::subgroup_size_control::NAME.as_ptr());
            info = info.push_next(&mut size_control).push_next(&mut matrices);
        }
        if hardware.bf16_fragments {
            extensions.push(bfloat16::NAME.as_ptr());
            info = info.push_next(&mut bf16);
        }
        if hardware.dot_products {
            extensions.push(khr::shader_integer_dot_product::NAME.as_ptr());
            info = info.push_next(&mut dots);
        }
        if adapter.portability_subset {
            extensions.push(khr::portability_subset::NAME.as_ptr());
        }
        let info = info.enabled_extension_names(&extensions);
        // SAFETY: the adapter reported every feature and extension that is asked for.
        let device = unsafe { adapter.instance.raw.create_device(adapter.raw, &info, None) }
            .in_call("vkCreateDevice")?;
        #[cfg(feature = "testing")]
        let device = super::fault_injection::intercept(adapter.instance, device);
        let mut raw = Self {
            device,
            pipeline_layout: vk::PipelineLayout::null(),
        };

        let ranges = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(4 * PUSH_CONSTANT_WORDS as u32)];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&ranges);
        // SAFETY: every device allows this many push constants.
        raw.pipeline_layout =
            unsafe { raw.create_pipeline_layout(&info, None) }.in_call("vkCreatePipelineLayout")?;
        Ok(raw)
    }
}

impl Deref for RawDevice {
    type Target = ash::Device;

    fn deref(&self) -> &ash::Device {
        &self.device
    }
}

impl Drop for RawDevice {
    fn drop(&mut self) {
        // SAFETY: every other object of the device holds the `Device`, so all are gone; and every
        // submission is waited for by the call that makes it.
        unsafe {
            self.destroy_pipeline_layout(self.pipeline_layout, None);
            self.destroy_device(None);
        }
    }
}
