//! Buffers on the device, and mapped buffers on the host to stage copies through.

use std::sync::Arc;

use ash::vk;
use gpu_allocator::MemoryLocation;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use tachylite_ir::{Result, error};

use super::device::Device;
use super::outcome::During;

/// An address as kernels take it.
pub(crate) fn address_words(address: u64) -> [u32; 2] {
    [address as u32, (address >> 32) as u32]
}

pub(crate) struct Buffer {
    device: Arc<Device>,
    pub(super) raw: vk::Buffer,
    allocation: Allocation,
    address: u64,
    bytes: u64,
}

impl Buffer {
    /// Every buffer's address is a multiple of this: a cache line, and more than any access needs.
    pub const ALIGNMENT: u64 = 256;

    /// Device-local memory with unspecified contents. `purpose` names it in errors.
    pub fn new(device: &Arc<Device>, bytes: u64, purpose: &'static str) -> Result<Self> {
        Self::allocate(device, bytes, purpose, MemoryLocation::GpuOnly)
    }

    fn allocate(
        device: &Arc<Device>,
        bytes: u64,
        purpose: &'static str,
        location: MemoryLocation,
    ) -> Result<Self> {
        let refuse = |reason: String| {
            let name = &device.adapter.info.name;
            error!(
                OutOfMemory,
                "{name} has no room for {bytes} bytes of {purpose}: {reason}"
            )
        };
        let limit = device.adapter.hardware.allocation_bytes;
        if bytes > limit {
            return Err(refuse(format!("one allocation can have at most {limit}")));
        }
        let info = vk::BufferCreateInfo::default()
            // Vulkan has no empty buffers.
            .size(bytes.max(1).next_multiple_of(Self::ALIGNMENT))
            .usage(
                vk::BufferUsageFlags::STORAGE_BUFFER
                    | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
                    | vk::BufferUsageFlags::TRANSFER_SRC
                    | vk::BufferUsageFlags::TRANSFER_DST,
            );
        // SAFETY: the size is not zero, and device addresses are enabled.
        let raw = unsafe { device.raw.create_buffer(&info, None) }
            .map_err(|result| refuse(result.to_string()))?;
        let mut buffer = Self {
            device: device.clone(),
            raw,
            allocation: Allocation::default(),
            address: 0,
            bytes,
        };

        // SAFETY: the buffer was just created on this device.
        let mut requirements = unsafe { device.raw.get_buffer_memory_requirements(raw) };
        requirements.alignment = requirements.alignment.max(Self::ALIGNMENT);
        let allocation = device.allocator.lock().allocate(&AllocationCreateDesc {
            name: purpose,
            requirements,
            location,
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        });
        buffer.allocation = allocation.map_err(|error| refuse(error.to_string()))?;
        // SAFETY: the allocation meets the buffer's requirements, and is bound before its address is
        // asked for.
        buffer.address = unsafe {
            let (memory, offset) = (buffer.allocation.memory(), buffer.allocation.offset());
            (device.raw.bind_buffer_memory(raw, memory, offset)).during("vkBindBufferMemory")?;
            let info = vk::BufferDeviceAddressInfo::default().buffer(raw);
            device.raw.get_buffer_device_address(&info)
        };
        Ok(buffer)
    }

    /// Where kernels find the buffer.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: a submission borrows its buffers until it has finished.
        unsafe { self.device.raw.destroy_buffer(self.raw, None) };
        let allocation = std::mem::take(&mut self.allocation);
        if let Err(error) = self.device.allocator.lock().free(allocation) {
            tracing::error!("freeing device memory failed: {error}");
        }
    }
}

/// A buffer in the host's cached memory, which the device reaches with copy commands.
pub(crate) struct StagingBuffer(Buffer);

impl StagingBuffer {
    pub fn new(device: &Arc<Device>, bytes: u64) -> Result<Self> {
        // Also for uploads: `CpuToGpu` prefers mapped device memory, which can be tiny or slow.
        Buffer::allocate(device, bytes, "staging", MemoryLocation::GpuToCpu).map(Self)
    }

    pub fn buffer(&self) -> &Buffer {
        &self.0
    }

    pub fn contents(&mut self) -> &mut [u8] {
        let contents = self.0.allocation.mapped_slice_mut();
        contents.expect("the allocator maps all host-visible memory")
    }
}
