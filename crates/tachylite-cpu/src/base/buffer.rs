//! Buffers: tensors that, unlike the host's ordinary ones, a run may write in place.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tachylite_ir::{Argument, DType, Result, element_count, ensure, error};
use tachylite_target::{Allocation, DeviceBuffer};

use super::memory::{Address, Memory};
use super::view::Shaped;

/// What is behind a [`DeviceBuffer`] of the CPU.
struct HostMemory {
    memory: Mutex<Memory>,
    len: usize,
}

pub fn zeros(dtype: DType, shape: &[usize]) -> Result<DeviceBuffer> {
    let len = dtype.bytes_for(element_count(shape));
    let memory = Mutex::new(Memory::zeroed(len)?);
    let memory = Arc::new(HostMemory { memory, len });
    Ok(DeviceBuffer::new(dtype, shape.to_vec(), memory))
}

pub fn is_own(buffer: &DeviceBuffer) -> bool {
    buffer.memory::<HostMemory>().is_some()
}

impl HostMemory {
    fn lock_for(&self, bytes: &[u8]) -> Result<MutexGuard<'_, Memory>> {
        let (wanted, held) = (bytes.len(), self.len);
        ensure!(
            wanted <= held,
            InvalidInput,
            "{wanted} bytes do not fit a buffer of {held}"
        );
        Ok(self.memory.lock())
    }
}

impl Allocation for HostMemory {
    fn device_name(&self) -> String {
        "cpu".to_owned()
    }

    fn read(&self, bytes: &mut [u8]) -> Result<()> {
        let memory = self.lock_for(bytes)?;
        // SAFETY: the memory is long enough, and locked.
        unsafe {
            memory
                .start()
                .copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len())
        };
        Ok(())
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        let memory = self.lock_for(bytes)?;
        // SAFETY: the memory is long enough, and locked.
        unsafe {
            memory
                .start()
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }
}

/// The buffers that one run has to itself.
#[derive(Default)]
pub struct Claims<'a>(Vec<(&'a DeviceBuffer, MutexGuard<'a, Memory>)>);

impl<'a> Claims<'a> {
    /// Where a buffer of the given type starts. It is the run's until the claims are dropped.
    pub fn claim(&mut self, buffer: &'a DeviceBuffer, (dtype, shape): &Shaped) -> Result<Address> {
        let fits = |_: &&HostMemory| buffer.dtype() == *dtype && buffer.shape() == shape;
        let misfit = || {
            error!(
                InvalidInput,
                "expected {dtype}{shape:?} on cpu, not {buffer:?}"
            )
        };
        let host = buffer.memory().filter(fits).ok_or_else(misfit)?;
        if let Some((_, memory)) = self.0.iter().find(|(known, _)| known.aliases(buffer)) {
            return Ok(Address(memory.start()));
        }
        let memory = (host.memory.try_lock())
            .ok_or_else(|| error!(InvalidInput, "{buffer:?} is in use elsewhere"))?;
        let address = Address(memory.start());
        self.0.push((buffer, memory));
        Ok(address)
    }
}
