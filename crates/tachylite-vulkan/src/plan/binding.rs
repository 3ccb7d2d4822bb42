//! A module at actual sizes: where its temporaries lie, and what each launch is told.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tachylite_ir::{BoundCheck, DType, Dim, Origin, Result, Sizes, TensorType, error};
use tachylite_target::{Lifetime, MemoryPlan};

use super::bind_ahead::BindAheadTask;
use super::liveness::live_bytes;
use super::{Bucket, Shared};
use crate::driver;
use crate::link::Argument;

pub(super) const ALIGNMENT: usize = driver::Buffer::ALIGNMENT as usize;

pub(super) struct Binding {
    /// Tells recordings of this binding from those of any other.
    pub id: u64,
    pub shared: Arc<Shared>,
    pub bucket: Arc<Bucket>,
    pub sizes: Sizes,
    /// The inputs and then the outputs.
    pub ports: Vec<Port>,
    pub launches: Vec<Launch>,
    pub arena_bytes: Vec<usize>,
    /// The arena and offset of each temporary, and then of each kernel's scratch memory.
    pub places: Vec<(usize, usize)>,
    /// The arrival counters of all launches together.
    pub arrivals: usize,
    /// The checks of all launches, in the order of their numbers.
    pub checks: Vec<(BoundCheck, Option<Origin>)>,
    /// What its first run does while it waits for the device.
    pub task: Mutex<Option<BindAheadTask>>,
}

/// An input or an output.
pub(super) struct Port {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: usize,
}

pub(super) struct Launch {
    /// The position among the bucket's programs.
    pub pass: usize,
    pub workgroups: u32,
    pub arguments: Vec<Value>,
}

/// An argument, as far as it is known without a workspace.
pub(super) enum Value {
    Size(i32),
    /// An address, or a wide size.
    Wide(u64),
    /// A position among the places.
    Place(usize),
    /// A position among the ports.
    Port(usize),
    /// The first of the launch's arrival counters.
    Arrivals(usize),
    /// The run's status.
    Status,
}

impl Binding {
    pub fn new(shared: Arc<Shared>, bucket: Arc<Bucket>, sizes: &Sizes) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let schedule = &shared.schedule;
        let ports = schedule.inputs.iter().chain(&schedule.outputs);
        let ports = ports
            .map(|ty| Port::new(ty, sizes))
            .collect::<Result<Vec<_>>>()?;

        let mut lifetimes = schedule.lifetimes(sizes)?;
        let peak = live_bytes(&lifetimes).into_iter().max().unwrap_or(0);
        let activations = (ports.iter().map(|port| port.bytes)).fold(peak, usize::saturating_add);
        (shared.gpu.device.activation_bytes).fetch_max(activations as u64, Ordering::Relaxed);
        let mut launches = Vec::with_capacity(bucket.passes.len());
        let (mut arrivals, mut checks) = (0, Vec::new());
        let mut scratch = HashMap::new();
        for (position, pass) in bucket.passes.iter().enumerate() {
            if pass.elements.evaluate(sizes)? <= 0 {
                continue;
            }
            let (config, step) = (&pass.config, pass.level.0);
            let mut weights = pass.weights.iter();
            let mut resolve = |argument: &Argument| {
                Ok(match argument {
                    Argument::Size(dim) => Value::Size(index(dim, sizes)?),
                    Argument::WideSize(dim) => Value::Wide(dim.evaluate(sizes)? as u64),
                    Argument::Weight(_) => {
                        Value::Wide(weights.next().expect("each weight is placed").address())
                    }
                    Argument::Temporary(position) => Value::Place(*position),
                    Argument::Input(position) => Value::Port(*position),
                    Argument::Output(position) => Value::Port(schedule.inputs.len() + position),
                    Argument::Scratch => {
                        let bytes = config.scratch_bytes.length(sizes)?;
                        Value::Place(*scratch.entry(pass.kernel).or_insert_with(|| {
                            lifetimes.push(Lifetime {
                                bytes,
                                first_step: step,
                                last_step: step,
                            });
                            lifetimes.len() - 1
                        }))
                    }
                    Argument::Arrivals => Value::Arrivals(arrivals),
                    Argument::Status => Value::Status,
                    Argument::Check(check, origin) => {
                        checks.push((check.bind(sizes)?, origin.clone()));
                        Value::Size(checks.len() as i32)
                    }
                })
            };
            launches.push(Launch {
                pass: position,
                workgroups: index(&config.workgroups, sizes)? as u32,
                arguments: config
                    .arguments
                    .iter()
                    .map(&mut resolve)
                    .collect::<Result<_>>()?,
            });
            arrivals += config.arrivals.length(sizes)?;
        }

        let limit = usize::try_from(shared.gpu.hardware.allocation_bytes).unwrap_or(usize::MAX);
        let (mut arena_bytes, mut places) = (Vec::new(), Vec::new());
        for plan in plan_arenas(&lifetimes, limit)? {
            places.extend(
                plan.offsets
                    .iter()
                    .map(|&offset| (arena_bytes.len(), offset)),
            );
            arena_bytes.push(plan.bytes);
        }
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            shared,
            bucket,
            sizes: sizes.clone(),
            ports,
            launches,
            arena_bytes,
            places,
            arrivals,
            checks,
            task: Mutex::default(),
        })
    }
}

impl Port {
    fn new(ty: &TensorType, sizes: &Sizes) -> Result<Self> {
        Ok(Self {
            dtype: ty.dtype,
            shape: ty.shape.evaluate(sizes)?,
            bytes: ty.bytes(sizes)?,
        })
    }
}

/// Shaders count with 32 bits.
fn index(dim: &Dim, sizes: &Sizes) -> Result<i32> {
    let value = dim.evaluate(sizes)?;
    i32::try_from(value)
        .map_err(|_| error!(Unsupported, "the size {value} exceeds 32-bit indexing"))
}

/// Plans one arena or, if that would exceed what one allocation can have, one for each half of the
/// buffers, and so on. The plans' offsets follow each other in the order of the buffers.
fn plan_arenas(buffers: &[Lifetime], limit: usize) -> Result<Vec<MemoryPlan>> {
    let plan = MemoryPlan::new(buffers, ALIGNMENT)?;
    if plan.bytes <= limit || buffers.len() == 1 {
        return Ok(vec![plan]);
    }
    let (first, second) = buffers.split_at(buffers.len() / 2);
    Ok([plan_arenas(first, limit)?, plan_arenas(second, limit)?].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arenas_are_split_only_to_meet_the_allocation_limit() {
        let buffer = Lifetime {
            bytes: 1024,
            first_step: 0,
            last_step: 0,
        };
        let arenas = |limit| {
            let plans = plan_arenas(&[buffer; 4], limit).unwrap();
            plans.iter().map(|plan| plan.bytes).collect::<Vec<_>>()
        };
        assert_eq!(arenas(4096), [4096]);
        assert_eq!(arenas(3000), [2048, 2048]);
    }
}
