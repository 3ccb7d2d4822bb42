//! Buffers on the device, and mapped buffers on the host to stage copies through.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ash::vk;
use gpu_allocator::MemoryLocation;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use tachylite_ir::{Result, error};

use super::device::{Device, MemoryPool};
use super::error::VkResultExt;

/// The size of allocation that every device allows.
const SPARSE_PIECE_BYTES: u64 = 1 << 30;

/// A device may allow only 4096 allocations, and each takes a call to the operating system.
const MAX_DEDICATED_BUFFERS: u64 = 256;

/// An address as kernels take it.
pub(crate) fn address_words(address: u64) -> [u32; 2] {
    [address as u32, (address >> 32) as u32]
}

pub(crate) struct Buffer {
    device: Arc<Device>,
    pub(super) raw: vk::Buffer,
    pool: MemoryPool,
    is_dedicated: bool,
    /// More than one only if the buffer is larger than an allocation can be.
    allocations: Vec<Allocation>,
    address: u64,
    bytes: u64,
}

impl Buffer {
    /// Every buffer's address is a multiple of this: a cache line, and more than any access needs.
    pub const ALIGNMENT: u64 = 256;

    /// Device-local memory with unspecified contents. `purpose` names it in errors.
    pub fn new(device: &Arc<Device>, bytes: u64, purpose: &'static str) -> Result<Self> {
        Self::allocate(device, bytes, purpose, MemoryPool::Persistent)
    }

    /// The same, for what may be made and dropped with every run.
    pub fn transient(device: &Arc<Device>, bytes: u64, purpose: &'static str) -> Result<Self> {
        Self::allocate(device, bytes, purpose, MemoryPool::Transient)
    }

    fn allocate(
        device: &Arc<Device>,
        bytes: u64,
        purpose: &'static str,
        pool: MemoryPool,
    ) -> Result<Self> {
        let (info, hardware) = (&device.adapter.info, &device.adapter.hardware);
        let refuse = |reason: String| {
            let name = &info.name;
            error!(
                OutOfMemory,
                "{name} has no room for {bytes} bytes of {purpose}: {reason}"
            )
        };
        let limit = hardware.allocation_bytes;
        let is_sparse = bytes > limit && pool != MemoryPool::Staging;
        if is_sparse && !hardware.sparse_binding {
            return Err(refuse(format!("one allocation can have at most {limit}")));
        }
        if bytes > info.memory_bytes.max(limit) {
            return Err(refuse(format!("it has {} in all", info.memory_bytes)));
        }
        let description = vk::BufferCreateInfo::default()
            .flags(match is_sparse {
                true => vk::BufferCreateFlags::SPARSE_BINDING,
                false => vk::BufferCreateFlags::empty(),
            })
            // Vulkan has no empty buffers.
            .size(bytes.max(1).next_multiple_of(Self::ALIGNMENT))
            .usage(
                vk::BufferUsageFlags::STORAGE_BUFFER
                    | vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
                    | vk::BufferUsageFlags::TRANSFER_SRC
                    | vk::BufferUsageFlags::TRANSFER_DST,
            );
        // SAFETY: the size is not zero, and device addresses and any sparse binding are enabled.
        let raw = unsafe { device.raw.create_buffer(&description, None) }
            .map_err(|result| refuse(result.to_string()))?;
        let take = |count| (count < MAX_DEDICATED_BUFFERS).then_some(count + 1);
        let is_dedicated = matches!(pool, MemoryPool::Persistent | MemoryPool::Mapped)
            && !is_sparse
            && (device.dedicated_buffers)
                .try_update(Ordering::Relaxed, Ordering::Relaxed, take)
                .is_ok();
        let mut buffer = Self {
            device: device.clone(),
            raw,
            pool,
            is_dedicated,
            allocations: Vec::new(),
            address: 0,
            bytes,
        };

        // SAFETY: the buffer was just created on this device.
        let whole = unsafe { device.raw.get_buffer_memory_requirements(raw) };
        let alignment = whole.alignment.max(Self::ALIGNMENT);
        let piece = match is_sparse {
            true => (limit.min(SPARSE_PIECE_BYTES) / alignment).max(1) * alignment,
            false => whole.size,
        };
        for index in 0..whole.size.div_ceil(piece) {
            let size = piece.min(whole.size - index * piece);
            let allocation = device.allocator(pool).allocate(&AllocationCreateDesc {
                name: purpose,
                requirements: whole.size(size).alignment(alignment),
                location: match pool {
                    // Also for uploads: `CpuToGpu` prefers mapped device memory, which can be tiny
                    // or slow.
                    MemoryPool::Staging => MemoryLocation::GpuToCpu,
                    MemoryPool::Mapped => MemoryLocation::CpuToGpu,
                    _ => MemoryLocation::GpuOnly,
                },
                linear: true,
                allocation_scheme: match is_dedicated {
                    true => AllocationScheme::DedicatedBuffer(raw),
                    false => AllocationScheme::GpuAllocatorManaged,
                },
            });
            (buffer.allocations).push(allocation.map_err(|error| refuse(error.to_string()))?);
        }
        match is_sparse {
            true => buffer.bind_pieces(piece)?,
            false => buffer.bind_whole()?,
        }
        let query = vk::BufferDeviceAddressInfo::default().buffer(raw);
        // SAFETY: the buffer is bound.
        buffer.address = unsafe { device.raw.get_buffer_device_address(&query) };
        Ok(buffer)
    }

    fn bind_whole(&self) -> Result<()> {
        let (device, allocation) = (&self.device.raw, &self.allocations[0]);
        // SAFETY: the allocation meets the buffer's requirements.
        unsafe { device.bind_buffer_memory(self.raw, allocation.memory(), allocation.offset()) }
            .in_call("vkBindBufferMemory")
    }

    fn bind_pieces(&self, piece: u64) -> Result<()> {
        let bind = |(allocation, index): (&Allocation, u64)| {
            vk::SparseMemoryBind::default()
                .resource_offset(index * piece)
                .size(allocation.size())
                // SAFETY: the allocation lives as long as the buffer.
                .memory(unsafe { allocation.memory() })
                .memory_offset(allocation.offset())
        };
        let binds = Vec::from_iter(self.allocations.iter().zip(0..).map(bind));
        let buffers = [vk::SparseBufferMemoryBindInfo::default()
            .buffer(self.raw)
            .binds(&binds)];
        let work = [vk::BindSparseInfo::default().buffer_binds(&buffers)];
        let (device, queue) = (&self.device.raw, self.device.queue.lock());
        // SAFETY: the queue binds sparsely and the lock gives exclusive use of it; the pieces are
        // whole pages, and cover the buffer.
        unsafe {
            (device.queue_bind_sparse(*queue, &work, vk::Fence::null()))
                .in_call("vkQueueBindSparse")?;
            device.queue_wait_idle(*queue).in_call("vkQueueWaitIdle")
        }
    }

    /// Where kernels find the buffer.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn is_on(&self, device: &Arc<Device>) -> bool {
        Arc::ptr_eq(&self.device, device)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: a submission borrows its buffers until it has finished.
        unsafe { self.device.raw.destroy_buffer(self.raw, None) };
        (self.device.dedicated_buffers).fetch_sub(self.is_dedicated.into(), Ordering::Relaxed);
        for allocation in self.allocations.drain(..) {
            if let Err(error) = self.device.allocator(self.pool).free(allocation) {
                tracing::error!("freeing device memory failed: {error}");
            }
        }
    }
}

/// A buffer that the host has mapped.
pub(crate) struct StagingBuffer(Buffer);

impl StagingBuffer {
    /// In the host's cached memory. The device reaches it with copy commands, and kernels only to write a
    /// fault or a few results.
    pub fn new(device: &Arc<Device>, bytes: u64) -> Result<Self> {
        Buffer::allocate(device, bytes, "staging", MemoryPool::Staging).map(Self)
    }

    /// In the device's own memory, if it has any left that can be mapped. The host should only write it.
    pub fn on_device(device: &Arc<Device>, bytes: u64) -> Option<Self> {
        let buffer = Buffer::allocate(device, bytes, "arguments", MemoryPool::Mapped).ok()?;
        let properties = buffer.allocations[0].memory_properties();
        (properties.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)).then_some(Self(buffer))
    }

    pub fn buffer(&self) -> &Buffer {
        &self.0
    }

    pub fn contents(&mut self) -> &mut [u8] {
        let contents = self.0.allocations[0].mapped_slice_mut();
        contents.expect("the allocator maps all host-visible memory")
    }
}
