//! Inputs and outputs that stay on a GPU.

use tachylite_ir::{Argument, DType, Result, Tensor, TensorType, ensure, error};
use tachylite_target::{Data, Destination, DeviceBuffer};

use super::{ONLY_TENSORS, Session};
use crate::execute::{Context, Held};
use crate::site::{self, Site};
use crate::{Buffer, GpuMemory, Value, gpu};

impl Session {
    /// Copies a tensor to a new buffer on one of the session's GPUs.
    pub fn upload(&self, target_id: usize, tensor: &Tensor) -> Result<Buffer> {
        self.adopt(&self.gpu(target_id)?.backend.upload(tensor)?)
    }

    /// A buffer of zeros on one of the session's GPUs.
    pub fn allocate(&self, target_id: usize, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        self.adopt(&self.gpu(target_id)?.backend.allocate(dtype, shape)?)
    }

    /// How much memory is in use on one of the session's GPUs.
    pub fn gpu_memory(&self, target_id: usize) -> Result<GpuMemory> {
        let device = self.gpu(target_id)?.device.as_deref();
        Ok(gpu::memory(device.expect("a GPU's site has a device")))
    }

    /// Runs the model on inputs in order, and writes each output into a buffer of its type and
    /// shape. No buffer may be written twice, or be an input too.
    pub fn run_into(&self, inputs: &[Value], outputs: &[Buffer]) -> Result<()> {
        ensure!(
            self.model.flattening().is_none(),
            InvalidInput,
            "outputs go into buffers only if {ONLY_TENSORS}"
        );
        let ports = self.model.outputs();
        ensure!(
            outputs.len() == ports.len(),
            InvalidInput,
            "the model gives {} outputs, not {}",
            ports.len(),
            outputs.len()
        );
        let in_output = |position: usize| {
            let name = ports[position].name();
            move |error: crate::Error| error.context(format_args!("the output {name:?}"))
        };
        for (position, output) in outputs.iter().enumerate() {
            self.adopt(&output.inner).map_err(in_output(position))?;
            let read = inputs.iter().filter_map(|input| match input {
                Value::Buffer(buffer) => Some(buffer),
                _ => None,
            });
            if (read.chain(&outputs[..position])).any(|other| other.inner.aliases(&output.inner)) {
                let error = error!(InvalidInput, "its buffer is already in use in this run");
                return Err(in_output(position)(error));
            }
        }
        let into = |output: &Buffer| Destination::Into(output.inner.clone());
        let destinations: Vec<_> = outputs.iter().map(into).collect();
        let context = Context::new(&self.counters);
        let results = self.execute_each(inputs, &destinations, &context)?;
        for (position, (result, output)) in results.iter().zip(outputs).enumerate() {
            (result.store(&output.inner, &self.counters)).map_err(in_output(position))?;
        }
        Ok(())
    }

    fn gpu(&self, target_id: usize) -> Result<&Site> {
        let site = site::by_id(&self.sites, target_id)?;
        let name = site.backend.name();
        ensure!(site.is_device(), Unsupported, "{name} has no device memory");
        Ok(site)
    }

    /// The first target that keeps its outputs, if any does.
    pub(super) fn home(&self) -> Option<&Site> {
        self.sites.iter().find(|site| !site.offload_copy)
    }

    /// Where the outputs that a caller gets should be made.
    pub(super) fn destination(&self) -> Destination {
        self.home()
            .map_or(Destination::Host, |_| Destination::Resident)
    }

    pub(super) fn adopt(&self, buffer: &DeviceBuffer) -> Result<Buffer> {
        let adopted = self.sites.iter().find_map(|site| site.adopt(buffer));
        adopted.ok_or_else(|| {
            error!(
                InvalidInput,
                "the buffer {} is on the wrong device: {} is not one of this session's",
                TensorType::of(buffer),
                buffer.device_name()
            )
        })
    }

    /// A buffer that nothing else refers to: the result's own if it is on a device that keeps its
    /// outputs, and else a copy on `home`.
    pub(super) fn hand_over(&self, result: Held, home: &Site) -> Result<Buffer> {
        if let Data::Device(buffer) = result.original()
            && result.is_exclusive()
            && let Some(kept) = (self.sites.iter().filter(|site| !site.offload_copy))
                .find_map(|site| site.adopt(&buffer))
        {
            return Ok(kept);
        }
        let tensor = result.into_tensor(&self.counters)?;
        self.counters.count_copy(&tensor as &dyn Argument);
        self.adopt(&home.backend.upload(&tensor)?)
    }
}
