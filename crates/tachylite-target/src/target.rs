//! A module is compiled once, bound for each set of sizes, and run many times.

use std::time::Duration;

use tachylite_ir::{DType, Module, Op, Result, Sizes, TensorType, Threads};

use crate::{Allocator, Cancellation, Data, Destination, Device, Speed, Work};

/// Compiles and runs modules. One instance serves all the plans of a session, so it is where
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

    /// Whether it is quicker to keep all activations in 16 bits than only the operands of some
    /// contractions.
    fn gains_from_half_activations(&self) -> bool {
        true
    }

    /// Whether a contraction of `f32` is quicker with operands of `dtype`: a 16-bit float, or `u8`.
    /// The shapes are typical ones of its first two inputs and of its result.
    fn gains_from(&self, _dtype: DType, _op: &Op, _shapes: [&[usize]; 3]) -> bool {
        true
    }

    /// Lowers a module whose every instruction is supported, and packs its weights. `hints` are
    /// typical sizes: they may steer the choice of kernels, but the result must be right for any.
    fn compile(&self, module: &Module, hints: &Sizes) -> Result<Box<dyn Executable>>;

    /// The device that it computes on, or `None` if it computes in host memory.
    fn device(&self) -> Option<&dyn Device> {
        None
    }

    /// The allocator of its buffers, if it has any; by default, its device. A target in host memory
    /// needs one only to grow a KV cache in place.
    fn allocator(&self) -> Option<&dyn Allocator> {
        Some(self.device()?)
    }

    /// The threads that it lends to host kernels, if it has any.
    fn host_threads(&self) -> Option<&dyn Threads> {
        None
    }

    /// Whether it runs operators as they are written, instead of lowering them to fused kernels.
    fn is_interpreter(&self) -> bool {
        false
    }
}

/// A module compiled for one target and any sizes.
pub trait Executable: Send + Sync {
    /// The module as it was lowered.
    fn module(&self) -> &Module;

    /// Plans memory and launches for actual sizes. This should take under a millisecond.
    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>>;

    /// Whether binding to these sizes would first have to compile, and so take far longer.
    fn bind_will_compile(&self, _sizes: &Sizes) -> Result<bool> {
        Ok(false)
    }
}

/// A compiled module at actual sizes. Several threads may run it at once.
pub trait Bound: Send + Sync {
    /// Runs the module and waits for it.
    ///
    /// The caller guarantees one input for each parameter and one destination for each output, of
    /// the bound types; that every buffer is the target's own; and that no destination buffer is
    /// also an input or another destination. But if the target has an allocator, the result of an
    /// [`Op::Append`] or an [`Op::ScatterInPlace`] goes into the same memory as its state.
    ///
    /// A target in host memory may give a host tensor for any other destination. The run should fail
    /// soon after it is cancelled.
    fn run(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>>;

    /// Runs the module once and times each kernel. An [`Op::ScatterInPlace`] writes to its state.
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
