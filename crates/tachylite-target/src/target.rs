//! The traits that a target implements.

use std::time::Duration;

use tachylite_ir::{Argument, DType, Module, Op, Result, Sizes, Tensor, TensorType, error};

use crate::{Cancellation, Data, Destination, DeviceBuffer, Work};

/// Something that runs modules. One instance serves all the plans of a session, so it is where
/// packed weights and pipelines are shared.
pub trait Target: Send + Sync {
    /// The short name, as users write it: `cpu`, `gpu:0`.
    fn name(&self) -> String;

    /// What the hardware is, for people.
    fn description(&self) -> String;

    /// Succeeds if the target can run `op` on such inputs, and else says what it lacks. Operators
    /// with nested modules are the facade's, and are never asked about.
    fn supports(&self, op: &Op, inputs: &[&TensorType]) -> Result<()>;

    /// Rough rates, for deciding where work goes.
    fn speed(&self) -> Speed;

    /// Lowers a module whose every instruction is supported, and packs its weights. `hints` are
    /// typical sizes: they may steer tuning, but the result must be right for any.
    fn compile(&self, module: &Module, hints: &Sizes) -> Result<Box<dyn Executable>>;

    /// Whether the buffer lives in this target's memory. One that has no buffers keeps the
    /// defaults of this method and the next three.
    fn owns(&self, _buffer: &DeviceBuffer) -> bool {
        false
    }

    /// A buffer of zeros.
    fn allocate(&self, _dtype: DType, _shape: &[usize]) -> Result<DeviceBuffer> {
        Err(error!(Unsupported, "{} has no device memory", self.name()))
    }

    /// A buffer holding a copy of the tensor.
    fn upload(&self, tensor: &Tensor) -> Result<DeviceBuffer> {
        let buffer = self.allocate(tensor.dtype(), tensor.shape())?;
        buffer.write(tensor)?;
        Ok(buffer)
    }

    /// Overwrites one of the target's buffers with another of the same type and shape.
    fn copy(&self, from: &DeviceBuffer, to: &DeviceBuffer) -> Result<()> {
        to.write(&from.contents()?)
    }
}

/// A module compiled for one target and any sizes.
pub trait Executable: Send + Sync {
    /// The module as it was lowered.
    fn module(&self) -> &Module;

    /// Plans memory and launches for actual sizes. This should take under a millisecond.
    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>>;

    /// Whether binding to these sizes would first have to compile, and so take far longer.
    fn compiles_to_bind(&self, _sizes: &Sizes) -> Result<bool> {
        Ok(false)
    }
}

/// A compiled module at actual sizes. Several threads may run it at once.
pub trait Bound: Send + Sync {
    /// Runs the module and waits for it.
    ///
    /// The caller guarantees one input for each parameter and one destination for each output, of
    /// the bound types; that every buffer is the target's own; and that no destination buffer is
    /// also an input or another destination. But if the target has buffers, the result of an
    /// [`Op::Append`] goes into the very memory of its state.
    fn run(&self, inputs: &[Data], destinations: &[Destination]) -> Result<Vec<Data>>;

    /// As [`Bound::run`], but fails soon after it is cancelled. By default the run is finished.
    fn run_cancellable(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        _cancellation: &Cancellation,
    ) -> Result<Vec<Data>> {
        self.run(inputs, destinations)
    }

    /// Runs the module once and times each kernel.
    fn profile(&self, inputs: &[Data]) -> Result<Vec<KernelTime>>;
}

/// How long one kernel took.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// What the kernel is: its algorithm and shape.
    pub name: String,
    /// The node of the model that it came from; may be empty.
    pub origin: String,
    /// The time it took.
    pub duration: Duration,
    /// The floating-point operations that it stands for.
    pub flops: u64,
    /// The fewest bytes that it must read and write.
    pub bytes: u64,
}

impl KernelTime {
    /// The record of one kernel.
    pub fn new(name: String, origin: String, duration: Duration, work: Work) -> Self {
        Self {
            name,
            origin,
            duration,
            flops: work.flops,
            bytes: work.bytes,
        }
    }
}

/// A target's rough rates. Only their order of magnitude matters.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// Arithmetic in a large matrix product.
    pub flops_per_second: f64,
    /// Reads and writes of its own memory.
    pub bytes_per_second: f64,
    /// Copies to and from the host; infinite if it computes in host memory.
    pub transfer_bytes_per_second: f64,
    /// The fixed cost of starting a run and waiting for it.
    pub seconds_per_run: f64,
}

impl Speed {
    /// The time that the work takes if only arithmetic or memory limits it.
    pub fn seconds(&self, work: Work) -> f64 {
        let computing = work.flops as f64 / self.flops_per_second;
        computing.max(work.bytes as f64 / self.bytes_per_second)
    }
}
