//! The [`Target`] on one logical device, and its view of that device's memory.

use std::sync::Arc;

use tachylite_ir::{DType, Module, Op, Result, Sizes, Tensor, TensorType, error};
use tachylite_target::{
    self as target, Allocator, DeviceBuffer, DeviceId, Executable, MemoryUse, Speed, Target,
};

use crate::backend::open_device;
use crate::driver::{Device, DeviceInfo, Pipelines, Transfers};
use crate::gpu::Gpu;
use crate::{VulkanOptions, kernel, plan};

/// Compiles for a logical device, with weights and pipelines of its own. Other targets may share the
/// device.
pub struct VulkanTarget {
    gpu: Arc<Gpu>,
}

impl VulkanTarget {
    /// Opens a logical device of its own on the GPU at `index` in [`devices`](crate::devices).
    pub fn new(index: usize, options: &VulkanOptions) -> Result<Self> {
        let device = open_device(index, options)?;
        Ok(Self::on(device, format!("gpu:{index}"), options))
    }

    /// Another target on the same logical device, so that each accepts the other's buffers.
    /// Validation and the allocation limit stay as they were when the device was opened.
    #[must_use]
    pub fn share(&self, options: &VulkanOptions) -> Self {
        Self::on(self.gpu.device.clone(), self.gpu.name.clone(), options)
    }

    pub(crate) fn on(device: Arc<Device>, name: String, options: &VulkanOptions) -> Self {
        let mut hardware = device.adapter.hardware.clone();
        if !options.cooperative_matrices {
            hardware.fragment = None;
        }
        if let Some(units) = options.compute_units {
            hardware.compute_units = units.get();
        }
        hardware.vector_width = options
            .vector_width
            .map(|width| 1 << width.clamp(1, 16).ilog2());
        let gpu = Gpu {
            options: options.clone(),
            fragment_layout: Default::default(),
            name,
            hardware,
            pipelines: Pipelines::new(&device, options.cache_directory.as_deref()),
            transfers: Transfers::new(&device),
            tensors: Default::default(),
            workspaces: Default::default(),
            weights: Default::default(),
            device,
        };
        Self { gpu: Arc::new(gpu) }
    }

    #[cfg(test)]
    pub(crate) fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// The device.
    pub fn info(&self) -> &DeviceInfo {
        &self.gpu.device.adapter.info
    }
}

impl Target for VulkanTarget {
    fn name(&self) -> String {
        self.gpu.name.clone()
    }

    fn description(&self) -> String {
        self.info().name.clone()
    }

    fn supports(&self, op: &Op, inputs: &[&TensorType]) -> Result<()> {
        kernel::supports(&self.gpu.hardware, op, inputs)
    }

    fn speed(&self) -> Speed {
        self.gpu.speed()
    }

    fn compile(&self, module: &Module, hints: &Sizes) -> Result<Box<dyn Executable>> {
        let lowered = (self.gpu.options.pipeline).lower(module, &*self.gpu)?;
        Ok(Box::new(plan::Compiled::new(
            self.gpu.clone(),
            lowered,
            hints,
        )?))
    }

    fn device(&self) -> Option<&dyn target::Device> {
        Some(self)
    }
}

impl target::Device for VulkanTarget {
    fn id(&self) -> DeviceId {
        DeviceId::of(&self.gpu.device)
    }

    fn capacity_bytes(&self) -> u64 {
        self.info().memory_bytes
    }

    fn memory_use(&self) -> MemoryUse {
        self.gpu.device.memory()
    }
}

impl Allocator for VulkanTarget {
    fn owns(&self, buffer: &DeviceBuffer) -> bool {
        self.gpu.buffer_of(buffer).is_some()
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<DeviceBuffer> {
        self.gpu.zeros(dtype, shape)
    }

    fn upload(&self, tensor: &Tensor) -> Result<DeviceBuffer> {
        self.gpu.upload(tensor)
    }

    fn copy(&self, from: &DeviceBuffer, to: &DeviceBuffer) -> Result<()> {
        let ty = TensorType::of(from);
        match (self.gpu.buffer_of(from), self.gpu.buffer_of(to)) {
            (Some(source), Some(target)) if ty == TensorType::of(to) => {
                let bytes = ty.bytes(&Sizes::default())?;
                self.gpu.transfers.copy(source, target, bytes as u64)
            }
            _ => Err(error!(InvalidInput, "cannot copy {from:?} to {to:?}")),
        }
    }
}
