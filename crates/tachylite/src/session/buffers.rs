//! I/O binding: inputs and outputs that stay on a device.

use tachylite_ir::{DType, Result, Tensor, TensorType, ensure, error};
use tachylite_target::{Data, Destination, Device, DeviceBuffer};

use super::{Location, ONLY_TENSORS, Session};
use crate::execute::{Context, RuntimeTensor};
use crate::open_target;
use crate::{Buffer, GpuMemory, Value};

impl Session {
    /// Copies a tensor to a new buffer on one of the session's GPUs.
    pub fn upload(&self, target_id: usize, tensor: &Tensor) -> Result<Buffer> {
        let inner = self.device(target_id)?.upload(tensor)?;
        Ok(Buffer { inner })
    }

    /// Allocates a buffer of zeros on one of the session's GPUs.
    pub fn allocate(&self, target_id: usize, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        let inner = self.device(target_id)?.allocate(dtype, shape)?;
        Ok(Buffer { inner })
    }

    /// How much memory is in use on one of the session's GPUs.
    pub fn gpu_memory(&self, target_id: usize) -> Result<GpuMemory> {
        let memory = self.device(target_id)?.memory_use();
        Ok(GpuMemory {
            held_bytes: memory.held,
            weight_bytes: memory.weights,
            activation_bytes: memory.activations,
        })
    }

    /// Runs the model on inputs in order, and writes each output into a buffer of its type and
    /// shape. An output buffer must not also be an input, or another output.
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
            self.check_buffer(&output.inner)
                .map_err(in_output(position))?;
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
        let results = self.execute(inputs, &destinations, &context)?;
        for (position, (result, output)) in results.iter().zip(outputs).enumerate() {
            (result.store(&output.inner, &self.counters)).map_err(in_output(position))?;
        }
        Ok(())
    }

    fn device(&self, target_id: usize) -> Result<&dyn Device> {
        open_target::device_by_id(&self.targets, target_id)
    }

    /// The devices that an output at this location may be on. With none, it is on the host.
    pub(super) fn devices_at(&self, location: Location) -> impl Iterator<Item = &dyn Device> {
        let keeping = self.targets.iter().filter(move |target| match location {
            Location::Default => !target.offload_copy,
            Location::Host | Location::InPlace => false,
            Location::Device => true,
        });
        keeping.filter_map(|target| target.device())
    }

    /// Where an output that a caller wants at this location should be made.
    pub(super) fn destination(&self, location: Location) -> Destination {
        match self.devices_at(location).next() {
            Some(_) => Destination::Resident,
            None => Destination::Host,
        }
    }

    /// The inputs, with any buffer that is not on one of the session's devices downloaded.
    #[cfg(feature = "onnx")]
    pub(crate) fn reachable<'a>(
        &self,
        inputs: &'a [Value],
    ) -> Result<std::borrow::Cow<'a, [Value]>> {
        let mut reachable = std::borrow::Cow::Borrowed(inputs);
        for (position, input) in inputs.iter().enumerate() {
            if let Value::Buffer(buffer) = input
                && self.check_buffer(&buffer.inner).is_err()
            {
                reachable.to_mut()[position] = buffer.download()?.into();
            }
        }
        Ok(reachable)
    }

    /// Fails unless a user's buffer is on one of the session's devices.
    pub(super) fn check_buffer(&self, buffer: &DeviceBuffer) -> Result<()> {
        ensure!(
            self.targets.iter().any(|target| target.owns(buffer)),
            InvalidInput,
            "the buffer {} is on the wrong device: {} is not one of this session's",
            TensorType::of(buffer),
            buffer.device_name()
        );
        Ok(())
    }

    /// A result as a buffer that nothing else refers to: its own if that is at the location, and
    /// else a copy on `default_device`.
    pub(super) fn output_buffer(
        &self,
        result: RuntimeTensor,
        location: Location,
        default_device: &dyn Device,
    ) -> Result<Buffer> {
        if let Data::Device(inner) = result.original()
            && result.is_exclusive()
            && self.devices_at(location).any(|device| device.owns(&inner))
        {
            return Ok(Buffer { inner });
        }
        let tensor = result.into_tensor(&self.counters)?;
        self.counters.count_copy(&tensor);
        let inner = default_device.upload(&tensor)?;
        Ok(Buffer { inner })
    }
}
