//! What the Python and C fronts share in standing in for onnxruntime: its execution providers, its
//! session options, and its way of running. None of this is stable.

mod config;
mod providers;

use std::iter::repeat_n;

use tachylite_ir::{DType, Result, Tensor, TensorMut, element_count};
use tachylite_target::Cancellation;

pub use self::config::SessionConfig;
pub use self::providers::{
    CPU_PROVIDER, GPU_PROVIDER, Provider, available_providers, providers_of,
};
use crate::execute::Context;
pub use crate::session::Location;
use crate::{Buffer, Extent, KernelProfile, Options, Session, Value, arguments, open_target};

/// The release of onnxruntime whose interface the fronts have.
pub const VERSION: &str = "1.32.0";

/// What a caller may ask of a run besides its outputs.
#[derive(Default)]
pub struct RunControl<'a> {
    /// Stops the run.
    pub cancellation: Option<&'a Cancellation>,
    /// Whether a cancelled run leaves its compiling to go on in the [background](crate::background).
    pub interruptible: bool,
    /// Gets the time of each kernel.
    pub profile: Option<&'a mut Vec<KernelProfile>>,
}

/// A value for an input that the caller has left out, if nothing in the model reads it.
pub fn filler(session: &Session, position: usize) -> Option<Value> {
    let (port, graph) = (
        &session.inputs()[position],
        session.model().definition.graph()?,
    );
    if graph.uses_input(position) || !port.containers().is_empty() {
        return None;
    }
    let size = |extent: &Extent| match extent {
        Extent::Fixed(size) => *size,
        _ => 0,
    };
    let shape = Vec::from_iter(port.shape().unwrap_or_default().iter().map(size));
    let tensor = match port.dtype().unwrap_or(DType::F32) {
        DType::String => Tensor::from_strings(&shape[..], repeat_n("", element_count(&shape))),
        dtype => TensorMut::zeroed(dtype, shape).map(TensorMut::freeze),
    };
    tensor.ok().map(Value::Tensor)
}

/// The position of the output with this name.
pub fn output_position(session: &Session, name: &str) -> Result<usize> {
    arguments::position(session.model().outputs(), name, "output")
}

/// The position of the input that is the past of the same KV cache as an output, if that may have room to
/// spare. Where the caller has the two in one buffer, the output can be [`Location::InPlace`].
pub fn past_of(session: &Session, output: usize) -> Option<usize> {
    session.model().past_of(output)
}

/// Computes the outputs at some positions, and nothing that they do not need. The inputs are in order,
/// and may be on any device.
pub fn run(
    session: &Session,
    inputs: &[Value],
    outputs: &[(usize, Location)],
    control: RunControl<'_>,
) -> Result<Vec<Value>> {
    let mut context = match control.profile {
        Some(_) => Context::profiling(session.counters()),
        None => Context::new(session.counters()),
    };
    context.cancellation = control.cancellation;
    context.compiles_in_background = control.interruptible;
    let values = session.run_selected(&session.reachable(inputs)?, outputs, &context)?;
    if let Some(profile) = control.profile {
        profile.extend(context.into_profile());
    }
    Ok(values)
}

/// Copies a tensor to the GPU that a provider with this `device_id` would use.
pub fn upload(device_id: usize, tensor: &Tensor) -> Result<Buffer> {
    let targets = open_target::open_all(&Options::new().targets([config::device(device_id)?]))?;
    let inner = open_target::device_by_id(&targets, 0)?.upload(tensor)?;
    Ok(Buffer { inner })
}

/// From now on, the process's runs draw random numbers that depend only on `seed` and on their order.
pub fn set_seed(seed: i64) {
    *arguments::SEEDS.lock() = Some(seed.cast_unsigned());
}
