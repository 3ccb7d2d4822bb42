//! What all the plans and buffers of one target share.

use std::sync::Arc;

use tachylite_ir::{DType, Result, Tensor, element_count, ensure};
use tachylite_target::{Allocation, DeviceBuffer, Speed};

use crate::VulkanOptions;
use crate::driver::{Buffer, Device, DeviceKind, Hardware, Pipelines, Transfers};
use crate::kernel::FragmentLayouts;
use crate::plan::WorkspacePool;
use crate::tensor_pool::TensorPool;
use crate::weights::Weights;

pub(crate) struct Gpu {
    /// As users write it: `gpu:0`.
    pub name: String,
    pub options: VulkanOptions,
    pub device: Arc<Device>,
    /// The device's, as the options amend it.
    pub hardware: Hardware,
    pub pipelines: Pipelines,
    pub transfers: Transfers,
    pub tensors: TensorPool,
    pub workspaces: WorkspacePool,
    pub weights: Weights,
    pub fragment_layout: FragmentLayouts,
}

impl Gpu {
    /// Typical rates for the kind and size of the device.
    pub fn speed(&self) -> Speed {
        let (unit_flops, unit_bytes) = match self.device.adapter.info.kind {
            DeviceKind::Discrete | DeviceKind::Virtual => (2e11, 1e10),
            DeviceKind::Integrated => (1e11, 5e9),
            DeviceKind::Software => (1e9, 5e8),
        };
        let units = f64::from(self.hardware.compute_units);
        Speed {
            flops_per_second: units * unit_flops,
            bytes_per_second: units * unit_bytes,
            transfer_bytes_per_second: 1e10,
            seconds_per_run: 3e-5,
        }
    }

    /// A tensor with unspecified contents.
    pub fn allocate(self: &Arc<Self>, dtype: DType, shape: &[usize]) -> Result<DeviceBuffer> {
        let bytes = dtype.bytes_for(element_count(shape)) as u64;
        let memory = TensorMemory {
            buffer: self.tensors.allocate(&self.device, bytes)?,
            bytes,
            gpu: self.clone(),
        };
        Ok(DeviceBuffer::new(dtype, shape.to_vec(), Arc::new(memory)))
    }

    pub fn zeros(self: &Arc<Self>, dtype: DType, shape: &[usize]) -> Result<DeviceBuffer> {
        let tensor = self.allocate(dtype, shape)?;
        if let Some(buffer) = self.buffer_of(&tensor) {
            self.transfers.clear(buffer)?;
        }
        Ok(tensor)
    }

    pub fn upload(self: &Arc<Self>, tensor: &Tensor) -> Result<DeviceBuffer> {
        let buffer = self.allocate(tensor.dtype(), tensor.shape())?;
        buffer.write(tensor)?;
        Ok(buffer)
    }

    /// The memory of a tensor, if it is on this device.
    pub fn buffer_of<'a>(&self, tensor: &'a DeviceBuffer) -> Option<&'a Buffer> {
        let buffer = &*tensor.memory::<TensorMemory>()?.buffer;
        buffer.is_on(&self.device).then_some(buffer)
    }
}

/// What is behind a [`DeviceBuffer`].
struct TensorMemory {
    buffer: Arc<Buffer>,
    /// The buffer may have more, left by an earlier tensor.
    bytes: u64,
    gpu: Arc<Gpu>,
}

impl TensorMemory {
    fn check_length(&self, bytes: &[u8]) -> Result<()> {
        let (wanted, held) = (bytes.len() as u64, self.bytes);
        ensure!(
            wanted <= held,
            InvalidInput,
            "{wanted} bytes do not fit a buffer of {held}"
        );
        Ok(())
    }
}

impl Allocation for TensorMemory {
    fn device_name(&self) -> String {
        self.gpu.name.clone()
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_length(bytes)?;
        self.gpu.transfers.download(&self.buffer, bytes)
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        self.check_length(bytes)?;
        self.gpu.transfers.upload(bytes, &self.buffer, 0)
    }
}
