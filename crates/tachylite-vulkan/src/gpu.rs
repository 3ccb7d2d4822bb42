//! What all the plans and buffers of one target share.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rayon::prelude::*;
use tachylite_ir::{Constant, DType, Result, ensure};
use tachylite_target::{DeviceBuffer, DeviceMemory, Speed};

use crate::driver::{Buffer, Device, DeviceKind, Hardware, Pipelines, Transfers};

pub(crate) struct Gpu {
    /// As users write it: `gpu:0`.
    pub name: String,
    pub device: Arc<Device>,
    /// The device's, as the options amend it.
    pub hardware: Hardware,
    pub pipelines: Pipelines,
    pub transfers: Transfers,
    /// Each weight lives as long as some plan uses it.
    pub weights: Mutex<HashMap<Constant, Weak<Buffer>>>,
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

    /// The given weights on the device. Those not yet there are evaluated and copied in parallel.
    pub fn load_weights(
        &self,
        constants: HashSet<&Constant>,
    ) -> Result<HashMap<Constant, Arc<Buffer>>> {
        self.weights
            .lock()
            .retain(|_, weak| weak.strong_count() > 0);
        let constants = Vec::from_iter(constants).into_par_iter().with_max_len(1);
        constants
            .map(|constant| Ok((constant.clone(), self.load_weight(constant)?)))
            .collect()
    }

    fn load_weight(&self, constant: &Constant) -> Result<Arc<Buffer>> {
        if let Some(buffer) = self.weights.lock().get(constant).and_then(Weak::upgrade) {
            return Ok(buffer);
        }
        let bytes = constant.dtype().bytes_for(constant.count());
        let buffer = Arc::new(Buffer::new(&self.device, bytes as u64, "weights")?);
        let tensor = tachylite_ref::materialize(constant)?;
        self.transfers.upload(tensor.as_bytes(), &buffer)?;
        (self.weights.lock()).insert(constant.clone(), Arc::downgrade(&buffer));
        Ok(buffer)
    }

    /// A tensor with unspecified contents.
    pub fn allocate(self: &Arc<Self>, dtype: DType, shape: &[usize]) -> Result<DeviceBuffer> {
        let count = (shape.iter()).fold(1_usize, |count, &size| count.saturating_mul(size));
        let memory = TensorMemory {
            buffer: Buffer::new(&self.device, dtype.bytes_for(count) as u64, "a tensor")?,
            gpu: self.clone(),
        };
        Ok(DeviceBuffer::new(dtype, shape.to_vec(), Arc::new(memory)))
    }

    /// The memory of a tensor, if it is on this device.
    pub fn buffer_of<'a>(&self, tensor: &'a DeviceBuffer) -> Option<&'a Buffer> {
        let buffer = &tensor.memory::<TensorMemory>()?.buffer;
        buffer.is_on(&self.device).then_some(buffer)
    }
}

/// What is behind a [`DeviceBuffer`].
struct TensorMemory {
    buffer: Buffer,
    gpu: Arc<Gpu>,
}

impl TensorMemory {
    fn check_length(&self, bytes: &[u8]) -> Result<()> {
        let (wanted, held) = (bytes.len() as u64, self.buffer.bytes());
        ensure!(
            wanted <= held,
            InvalidInput,
            "{wanted} bytes do not fit a buffer of {held}"
        );
        Ok(())
    }
}

impl DeviceMemory for TensorMemory {
    fn device_name(&self) -> String {
        self.gpu.name.clone()
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_length(bytes)?;
        self.gpu.transfers.download(&self.buffer, bytes)
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        self.check_length(bytes)?;
        self.gpu.transfers.upload(bytes, &self.buffer)
    }
}
