//! Finding devices, and the [`Target`] for one of them.

use std::sync::Arc;

use tachylite_ir::{DType, Module, Op, Result, Sizes, Tensor, TensorType, error};
use tachylite_target::{DeviceBuffer, Executable, Speed, Target};

use crate::driver::{Adapter, Device, DeviceInfo, Instance, MemoryUse, Pipelines, Transfers};
use crate::gpu::Gpu;
use crate::{VulkanOptions, kernel, plan};

/// The machine's Vulkan devices, best first; unusable ones come last. If there are none, the error
/// says why.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    let adapters = Adapter::enumerate(Instance::shared(VulkanOptions::default().validation)?)?;
    Ok(adapters.into_iter().map(|adapter| adapter.info).collect())
}

/// One logical device, with a queue and memory of its own. Several may be open on one GPU.
pub struct VulkanTarget {
    gpu: Arc<Gpu>,
}

impl VulkanTarget {
    /// Opens the device at `index` in the list of [`devices`].
    pub fn new(index: usize, options: &VulkanOptions) -> Result<Self> {
        let adapters = Adapter::enumerate(Instance::shared(options.validation)?)?;
        let count = adapters.len();
        let mut adapter = (adapters.into_iter().nth(index))
            .ok_or_else(|| error!(Device, "there is no Vulkan device {index}: {count} found"))?;
        let limit = &mut adapter.hardware.allocation_bytes;
        *limit = options
            .allocation_limit
            .map_or(*limit, |lower| lower.min(*limit));
        let device = Device::open(adapter)?;
        device.check_validation()?;
        Ok(Self::on(device, format!("gpu:{index}"), options))
    }

    /// Another target on the same logical device, with weights and pipelines of its own. Each of the
    /// two accepts the other's buffers. Validation and the allocation limit stay as they were when the device was opened.
    #[must_use]
    pub fn share(&self, options: &VulkanOptions) -> Self {
        Self::on(self.gpu.device.clone(), self.gpu.name.clone(), options)
    }

    fn on(device: Arc<Device>, name: String, options: &VulkanOptions) -> Self {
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
            code_bits: Default::default(),
            device,
        };
        Self { gpu: Arc::new(gpu) }
    }

    #[cfg(test)]
    pub(crate) fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// How much memory this logical device holds, and what for.
    pub fn memory(&self) -> MemoryUse {
        self.gpu.device.memory()
    }

    /// Whether the logical device has failed for good, so that another must be opened.
    pub fn is_lost(&self) -> bool {
        self.gpu.device.is_lost()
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
        let lowered = (self.gpu.options.pipeline).lower(module, &self.gpu.hardware)?;
        Ok(Box::new(plan::Compiled::new(
            self.gpu.clone(),
            lowered,
            hints,
        )?))
    }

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
