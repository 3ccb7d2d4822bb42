//! What the Python and C fronts share in standing in for onnxruntime: its execution providers, its
//! session options, and its way of running. None of this is stable.

mod config;
mod providers;

use tachylite_ir::{Result, Tensor};
use tachylite_target::Cancellation;

pub use self::config::SessionConfig;
pub use self::providers::{
    CPU_PROVIDER, GPU_PROVIDER, Provider, available_providers, providers_of,
};
use crate::execute::Context;
pub use crate::session::Location;
use crate::{Buffer, KernelProfile, Options, Session, Value, arguments, open_target};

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

/// Named values in the order of the session's inputs.
pub fn in_order(
    session: &Session,
    named: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value>)>,
) -> Result<Vec<Value>> {
    arguments::in_order(session.inputs(), named)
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
