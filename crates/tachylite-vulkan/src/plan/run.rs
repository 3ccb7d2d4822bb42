//! Running a binding: filling the staging buffer, submitting, and collecting the outputs.

use std::mem;

use rayon::prelude::*;
use tachylite_ir::{Argument, Error, Result, TensorMut, ensure, error};
use tachylite_target::{Bound, Cancellation, Data, Destination, DeviceBuffer, KernelTime};

use super::binding::{Binding, Port};
use super::staging::ADDRESS_BYTES;
use super::workspace::{Recording, Workspace, WorkspaceMemory};
use crate::link::Status;

/// One core copies this much in about 50 µs, which is what waking the others takes.
const COPY_CHUNK_BYTES: usize = 1 << 19;

/// A larger host tensor is copied in pieces, so that no staging memory of its size stays pinned.
const STAGED_BYTES: u64 = 256 << 20;

impl Bound for Binding {
    fn run(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let limit = STAGED_BYTES.min(self.shared.gpu.hardware.allocation_bytes);
        let is_large = |port: &Port| port.bytes as u64 > limit;
        if !self.ports.iter().any(is_large) {
            return self.run_staged(inputs, destinations, cancellation);
        }
        self.check_counts(inputs, destinations)?;
        let (input_ports, output_ports) = self.ports.split_at(inputs.len());
        let uploaded = inputs
            .iter()
            .zip(input_ports)
            .map(|(input, port)| match input {
                Data::Host(tensor) if is_large(port) => {
                    self.shared.gpu.upload(tensor).map(Data::Device)
                }
                _ => Ok(input.clone()),
            });
        let resident = destinations
            .iter()
            .zip(output_ports)
            .map(|(destination, port)| match destination {
                Destination::Host if is_large(port) => Destination::Resident,
                _ => destination.clone(),
            });
        let uploaded = uploaded.collect::<Result<Vec<_>>>()?;
        let outputs = self.run_staged(&uploaded, &Vec::from_iter(resident), cancellation)?;
        let fetched = outputs
            .into_iter()
            .zip(destinations)
            .map(|(output, destination)| match destination {
                Destination::Host => output.contents().map(Data::Host),
                _ => Ok(output),
            });
        fetched.collect()
    }

    fn profile(&self, inputs: &[Data]) -> Result<Vec<KernelTime>> {
        self.kernel_times(inputs)
    }
}

impl Binding {
    /// Runs with host tensors copied by the run's own commands.
    fn run_staged(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let outputs = self.place_outputs(inputs, destinations)?;
        let on_host = on_host(inputs, &outputs);
        self.with_workspace(|workspace| {
            let mut recording = workspace.take(self, &on_host)?;
            self.stage(&mut workspace.memory, &recording, inputs, &outputs)?;
            let commands = &mut recording.commands;
            match cancellation {
                Some(cancellation) => commands.run_cancellable(cancellation)?,
                None => commands.run()?,
            }
            if let Some(fault) = self.fault(&mut workspace.memory, &recording) {
                workspace.keep(recording);
                return Ok(Err(fault));
            }
            let ports = self
                .ports
                .iter()
                .zip(&recording.layout.ports)
                .skip(inputs.len());
            let staging = &*workspace.memory.staging.contents();
            let (mut tensors, mut sources) = (Vec::new(), Vec::new());
            for (port, range) in ports.filter_map(|(port, range)| Some((port, range.clone()?))) {
                tensors.push(TensorMut::zeroed(port.dtype, &port.shape[..])?);
                sources.push(&staging[range]);
            }
            copy(
                sources
                    .into_iter()
                    .zip(tensors.iter_mut().map(TensorMut::as_bytes_mut)),
            );
            workspace.keep(recording);
            let mut tensors = tensors
                .into_iter()
                .map(|tensor| Data::Host(tensor.freeze()));
            let outputs = outputs.into_iter().map(|output| output.map(Data::Device));
            let outputs = outputs.filter_map(|output| output.or_else(|| tensors.next()));
            Ok(Ok(outputs.collect()))
        })?
    }

    /// The error of a finished run in which a check failed. Its workspace is as good as before.
    fn fault(&self, memory: &mut WorkspaceMemory, recording: &Recording) -> Option<Error> {
        let status = &memory.staging.contents()[recording.layout.status.clone()];
        let status: Status = bytemuck::pod_read_unaligned(status);
        let (check, origin) = self.checks.get(status.check.checked_sub(1)? as usize)?;
        Some(check.fault(status.value).at(origin.as_ref()))
    }

    fn check_counts(&self, inputs: &[Data], destinations: &[Destination]) -> Result<()> {
        let schedule = &self.shared.schedule;
        ensure!(
            (inputs.len(), destinations.len()) == (schedule.inputs.len(), schedule.outputs.len()),
            InvalidInput,
            "the module has {} inputs and {} outputs",
            schedule.inputs.len(),
            schedule.outputs.len()
        );
        Ok(())
    }

    /// The buffer that each output goes to, or `None` for the host.
    pub fn place_outputs(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
    ) -> Result<Vec<Option<DeviceBuffer>>> {
        self.check_counts(inputs, destinations)?;
        let place = |(destination, port): (&Destination, &Port)| match destination {
            Destination::Host => Ok(None),
            Destination::Resident => self.shared.gpu.allocate(port.dtype, &port.shape).map(Some),
            Destination::Into(buffer) => Ok(Some(buffer.clone())),
        };
        destinations
            .iter()
            .zip(&self.ports[inputs.len()..])
            .map(place)
            .collect()
    }

    /// Borrows an idle workspace, or makes one. After a failure it is dropped.
    pub fn with_workspace<T>(&self, run: impl FnOnce(&mut Workspace) -> Result<T>) -> Result<T> {
        let idle = self.shared.idle.lock().pop();
        let mut workspace = idle.map_or_else(|| Workspace::new(&self.shared.gpu.device), Ok)?;
        let result = run(&mut workspace)?;
        (self.shared.gpu.workspaces).give_back(workspace, &self.shared.idle);
        Ok(result)
    }

    /// Writes the argument table and the host's inputs where the recording fetches them from.
    pub fn stage(
        &self,
        memory: &mut WorkspaceMemory,
        recording: &Recording,
        inputs: &[Data],
        outputs: &[Option<DeviceBuffer>],
    ) -> Result<()> {
        let [front, back] = memory.staging_addresses(&recording.layout);
        let status = recording.layout.status.clone();
        let clear = Status::clear(memory.staging.buffer().address() + status.start as u64);
        let staging = memory.staging.contents();
        let table: &[u8] = bytemuck::cast_slice(&recording.table);
        staging[..table.len()].copy_from_slice(table);
        staging[status].copy_from_slice(bytemuck::bytes_of(&clear));

        let mut sources = Vec::new();
        for (position, range) in recording.layout.ports.iter().enumerate() {
            let port = &self.ports[position];
            let buffer = match inputs.get(position) {
                Some(Data::Host(tensor)) => {
                    port.check(tensor)?;
                    sources.push((tensor.as_bytes(), range.clone().unwrap_or_default()));
                    None
                }
                Some(Data::Device(buffer)) => Some(buffer),
                None => outputs[position - inputs.len()].as_ref(),
            };
            let start = range.clone().unwrap_or_default().start as u64;
            let address = match buffer {
                Some(buffer) => self.address_of(buffer, port)?,
                None if position < inputs.len() => front + start,
                None => back + start,
            };
            staging[position * ADDRESS_BYTES..][..ADDRESS_BYTES]
                .copy_from_slice(&address.to_le_bytes());
        }
        // The inputs lie one after the other.
        let (mut rest, mut passed) = (staging, 0);
        copy(sources.into_iter().map(|(source, range)| {
            let target;
            (target, rest) = mem::take(&mut rest)[range.start - passed..].split_at_mut(range.len());
            passed = range.end;
            (source, target)
        }));
        memory.send_front(&recording.layout);
        Ok(())
    }

    fn address_of(&self, buffer: &DeviceBuffer, port: &Port) -> Result<u64> {
        port.check(buffer)?;
        let gpu = &self.shared.gpu;
        let memory = gpu
            .buffer_of(buffer)
            .filter(|memory| memory.bytes() >= port.bytes as u64);
        let foreign = || {
            error!(
                InvalidInput,
                "{buffer:?} is not a buffer of this {}", gpu.name
            )
        };
        Ok(memory.ok_or_else(foreign)?.address())
    }
}

impl Port {
    /// Kernels trust these sizes with raw addresses, so the caller's word is not taken for them.
    fn check(&self, tensor: &dyn Argument) -> Result<()> {
        let Self { dtype, shape, .. } = self;
        ensure!(
            (tensor.dtype(), tensor.shape()) == (*dtype, &shape[..]),
            InvalidInput,
            "expected {dtype}{shape:?}, not {}{:?}",
            tensor.dtype(),
            tensor.shape()
        );
        Ok(())
    }
}

/// For each port, whether it is a tensor on the host.
pub(super) fn on_host(inputs: &[Data], outputs: &[Option<DeviceBuffer>]) -> Vec<bool> {
    let inputs = inputs.iter().map(|input| matches!(input, Data::Host(_)));
    inputs.chain(outputs.iter().map(Option::is_none)).collect()
}

/// Copies each source to its target, in parallel if there is enough of them together.
fn copy<'a>(pairs: impl Iterator<Item = (&'a [u8], &'a mut [u8])>) {
    let chunks = Vec::from_iter(pairs.flat_map(|(source, target)| {
        (source.chunks(COPY_CHUNK_BYTES)).zip(target.chunks_mut(COPY_CHUNK_BYTES))
    }));
    let bytes: usize = chunks.iter().map(|(source, _)| source.len()).sum();
    let copy = |(source, target): (&[u8], &mut [u8])| target.copy_from_slice(source);
    match bytes > 2 * COPY_CHUNK_BYTES {
        true => chunks.into_par_iter().for_each(copy),
        false => chunks.into_iter().for_each(copy),
    }
}
