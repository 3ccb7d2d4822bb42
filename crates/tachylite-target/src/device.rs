//! A target's memory: the allocator of its buffers, and the device that they are on.

use std::sync::Arc;

use tachylite_ir::{Argument, DType, Result, Tensor};

use crate::DeviceBuffer;

/// Makes the buffers that a target's runs read and write in place.
pub trait Allocator: Send + Sync {
    /// Whether the target's runs accept the buffer.
    fn owns(&self, buffer: &DeviceBuffer) -> bool;

    /// A buffer of zeros.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<DeviceBuffer>;

    /// A buffer that holds a copy of the tensor.
    fn upload(&self, tensor: &Tensor) -> Result<DeviceBuffer> {
        let buffer = self.allocate(tensor.dtype(), tensor.shape())?;
        buffer.write(tensor)?;
        Ok(buffer)
    }

    /// Overwrites one of its buffers with another of the same type and shape. By default the bytes
    /// go through the host.
    fn copy(&self, from: &DeviceBuffer, to: &DeviceBuffer) -> Result<()> {
        to.write(&from.contents()?)
    }
}

/// A target's handle on memory apart from the host's.
///
/// Several targets may share a device, and each then [owns](Allocator::owns) the buffers of all. A
/// buffer keeps its device open, so a session that is made later can still use it.
pub trait Device: Allocator {
    /// The same for all the targets that share the device.
    fn id(&self) -> DeviceId;

    /// The size of the memory, of which the default weight budget is a share.
    fn capacity_bytes(&self) -> u64;

    /// How much of the memory is in use, by all the targets that share it.
    fn memory_use(&self) -> MemoryUse;
}

/// Tells open devices apart, across backends too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceId(usize);

impl DeviceId {
    /// The id of the device whose targets all hold `shared`.
    pub fn of<State>(shared: &Arc<State>) -> Self {
        Self(Arc::as_ptr(shared).addr())
    }
}

/// The bytes of a device's memory that are in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUse {
    /// All that is allocated, in use or not.
    pub held: u64,
    /// The weights, in the form that kernels read.
    pub weights: u64,
    /// The most that any module so far has needed at one time for its inputs, its outputs and the
    /// intermediate results that are still to be read.
    pub activations: u64,
}
