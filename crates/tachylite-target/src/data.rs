//! Tensors on their way into and out of a target.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use tachylite_ir::{Argument, DType, Result, Tensor, TensorMut, TensorType, element_count, ensure};

/// The memory behind a [`DeviceBuffer`]. It keeps its device open, and frees itself when dropped.
pub trait Allocation: Any + Send + Sync {
    /// The name of the target that allocated it.
    fn device_name(&self) -> String;
    /// Copies the start of the allocation to the host.
    fn read(&self, bytes: &mut [u8]) -> Result<()>;
    /// Overwrites the start of the allocation.
    fn write(&self, bytes: &[u8]) -> Result<()>;
}

/// A row-major tensor in memory from an [`Allocator`](crate::Allocator), which runs may write in
/// place. Clones refer to the same memory.
#[derive(Clone)]
pub struct DeviceBuffer {
    dtype: DType,
    shape: Vec<usize>,
    /// The elements that the memory has room for.
    capacity: usize,
    memory: Arc<dyn Allocation>,
}

impl DeviceBuffer {
    /// Gives a type to memory that is large enough for it.
    pub fn new(dtype: DType, shape: Vec<usize>, memory: Arc<dyn Allocation>) -> Self {
        Self {
            dtype,
            capacity: element_count(&shape),
            shape,
            memory,
        }
    }

    /// The start of the same memory under another shape, if that has no more elements than the
    /// buffer was made with.
    pub fn resized(&self, shape: &[usize]) -> Option<Self> {
        (element_count(shape) <= self.capacity).then(|| Self {
            shape: shape.to_vec(),
            memory: self.memory.clone(),
            ..*self
        })
    }

    /// The allocation, if it is of the given kind.
    pub fn memory<Memory: Allocation>(&self) -> Option<&Memory> {
        (&*self.memory as &dyn Any).downcast_ref()
    }

    /// The name of the target that allocated it.
    pub fn device_name(&self) -> String {
        self.memory.device_name()
    }

    /// Whether two buffers are the same memory.
    pub fn aliases(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }

    /// Overwrites the buffer with a tensor of the same type.
    pub fn write(&self, tensor: &Tensor) -> Result<()> {
        ensure!(
            (tensor.dtype(), tensor.shape()) == (self.dtype, &self.shape[..]),
            InvalidInput,
            "cannot write {} into a buffer of {}",
            TensorType::of(tensor),
            TensorType::of(self)
        );
        self.memory.write(tensor.as_bytes())
    }
}

impl Argument for DeviceBuffer {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn contents(&self) -> Result<Tensor> {
        let mut tensor = TensorMut::zeroed(self.dtype, &self.shape[..])?;
        self.memory.read(tensor.as_bytes_mut())?;
        Ok(tensor.freeze())
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ty = TensorType::of(self);
        write!(formatter, "{ty} on {}", self.device_name())
    }
}

/// A tensor on the host or on a device.
#[derive(Clone, Debug)]
pub enum Data {
    /// In host memory. A device copies it as part of the run.
    Host(Tensor),
    /// In a device's memory.
    Device(DeviceBuffer),
}

impl Data {
    fn inner(&self) -> &dyn Argument {
        match self {
            Self::Host(tensor) => tensor,
            Self::Device(buffer) => buffer,
        }
    }
}

impl Argument for Data {
    fn dtype(&self) -> DType {
        self.inner().dtype()
    }

    fn shape(&self) -> &[usize] {
        self.inner().shape()
    }

    fn contents(&self) -> Result<Tensor> {
        self.inner().contents()
    }
}

/// Where an output should go.
#[derive(Clone, Debug)]
pub enum Destination {
    /// To a new host tensor.
    Host,
    /// To new memory wherever the target computes: a buffer on a device, a tensor on the host.
    Resident,
    /// Into this buffer.
    Into(DeviceBuffer),
}
