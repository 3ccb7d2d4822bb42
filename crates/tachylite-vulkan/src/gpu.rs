//! What all the plans and buffers of one target share.

use std::sync::{Arc, OnceLock};

use tachylite_ir::{DType, Result, Tensor, element_count, ensure};
use tachylite_target::{Allocation, DeviceBuffer, Speed};

use crate::VulkanOptions;
use crate::driver::{
    Buffer, CommandPool, Commands, Device, DeviceKind, Hardware, Pipelines, Shader, Transfers,
    address_words,
};
use crate::kernel::{CodeBits, FragmentLayout};
use crate::plan::WorkspacePool;
use crate::tensors::Tensors;
use crate::weights::Weights;

/// The types that there may be cooperative matrices of.
const FRAGMENT_TYPES: [DType; 3] = [DType::F16, DType::BF16, DType::I8];

pub(crate) struct Gpu {
    /// As users write it: `gpu:0`.
    pub name: String,
    pub options: VulkanOptions,
    pub device: Arc<Device>,
    /// The device's, as the options amend it.
    pub hardware: Hardware,
    pub pipelines: Pipelines,
    pub transfers: Transfers,
    pub tensors: Tensors,
    pub workspaces: WorkspacePool,
    pub weights: Weights,
    pub code_bits: CodeBits,
    pub fragment_layout: [OnceLock<Option<FragmentLayout>>; FRAGMENT_TYPES.len()],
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

    /// How lanes hold cooperative matrices of a type, if kernels can make use of that. Measured on
    /// first use.
    pub fn fragment_layout(&self, dtype: DType) -> Result<Option<&FragmentLayout>> {
        let Some(position) = FRAGMENT_TYPES.iter().position(|&known| known == dtype) else {
            return Ok(None);
        };
        let fragment_layout = &self.fragment_layout[position];
        // Nothing waits on the cell while the probe runs: a waiting rayon thread may come here again.
        if fragment_layout.get().is_none() {
            let _ = fragment_layout.set(self.probe_fragment_layout(dtype)?);
        }
        Ok(fragment_layout.get().and_then(Option::as_ref))
    }

    fn probe_fragment_layout(&self, dtype: DType) -> Result<Option<FragmentLayout>> {
        if dtype == DType::I8 {
            let (Some(fragment_layout), Some((shader, length))) = (
                self.fragment_layout(DType::F16)?,
                FragmentLayout::probe_int8(&self.hardware)?,
            ) else {
                return Ok(None);
            };
            let agrees = self.run_probe::<u32>(&shader, length)? == vec![1; length];
            return Ok(agrees.then(|| fragment_layout.clone()));
        }
        let Some((shader, length)) = FragmentLayout::probe(&self.hardware, dtype)? else {
            return Ok(None);
        };
        Ok(FragmentLayout::from_report(
            &self.run_probe(&shader, length)?,
        ))
    }

    /// Runs one workgroup of a shader that writes so many elements at its one argument.
    pub fn run_probe<T: bytemuck::Pod>(&self, shader: &Shader, length: usize) -> Result<Vec<T>> {
        let pipeline = self.pipelines.get(&[shader])?.remove(0);
        let mut report = vec![T::zeroed(); length];
        let buffer = Buffer::new(&self.device, size_of_val(&report[..]) as u64, "a probe")?;
        let mut commands = Commands::new(CommandPool::new(&self.device)?)?;
        commands.record(|recorder| {
            recorder.dispatch(&pipeline, &address_words(buffer.address()), 1);
            Ok(())
        })?;
        commands.run()?;
        (self.transfers).download(&buffer, bytemuck::cast_slice_mut(&mut report))?;
        Ok(report)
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
