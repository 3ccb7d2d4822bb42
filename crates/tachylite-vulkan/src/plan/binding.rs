//! A module at actual sizes: where its temporaries lie, and each launch's arguments.
//!
//! Kernels work on raw addresses, so a binding is refused unless every view fits its buffer and every
//! buffer its arena.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tachylite_ir::{BoundCheck, DType, Dim, Origin, Result, Sizes, TensorType, error};
use tachylite_target::Lifetime;

use super::arenas::ArenaPlan;
use super::liveness::live_bytes;
use super::{Bucket, Shared};
use crate::link::Argument;

pub(super) struct Binding {
    /// Tells recordings of this binding from those of any other.
    pub id: u64,
    pub shared: Arc<Shared>,
    pub bucket: Arc<Bucket>,
    pub sizes: Sizes,
    /// The inputs and then the outputs.
    pub ports: Vec<Port>,
    pub launches: Vec<Launch>,
    /// Where each temporary is, and then each kernel's scratch memory.
    pub arenas: ArenaPlan,
    /// The arrival counters of all launches together.
    pub arrivals: usize,
    /// The checks of all launches, in the order of their numbers.
    pub checks: Vec<(BoundCheck, Option<Origin>)>,
}

/// An input or an output.
pub(super) struct Port {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: usize,
}

pub(super) struct Launch {
    /// The position among the bucket's passes.
    pub pass: usize,
    pub workgroups: u32,
    pub arguments: Vec<BoundArgument>,
}

/// An argument, as far as it is known without a workspace.
pub(super) enum BoundArgument {
    Size(i32),
    /// An address, or a wide size.
    Wide(u64),
    /// A position among the placements of the arenas.
    Placement(usize),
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
        shared.bounds.check(schedule, sizes)?;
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
                    Argument::Size(dim) => BoundArgument::Size(index(dim, sizes)?),
                    Argument::WideSize(dim) => BoundArgument::Wide(dim.evaluate(sizes)? as u64),
                    Argument::Weight(_) => BoundArgument::Wide(
                        weights.next().expect("each weight is placed").address(),
                    ),
                    Argument::Temporary(position) => BoundArgument::Placement(*position),
                    Argument::Input(position) => BoundArgument::Port(*position),
                    Argument::Output(position) => {
                        BoundArgument::Port(schedule.inputs.len() + position)
                    }
                    Argument::Scratch => {
                        let bytes = config.scratch_bytes.length(sizes)?;
                        BoundArgument::Placement(*scratch.entry(pass.kernel).or_insert_with(|| {
                            lifetimes.push(Lifetime {
                                bytes,
                                first_step: step,
                                last_step: step,
                            });
                            lifetimes.len() - 1
                        }))
                    }
                    Argument::Arrivals => BoundArgument::Arrivals(arrivals),
                    Argument::Status => BoundArgument::Status,
                    Argument::Check(check, origin) => {
                        checks.push((check.bind(sizes)?, origin.clone()));
                        BoundArgument::Size(checks.len() as i32)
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
        let binding = Self {
            arenas: ArenaPlan::new(&lifetimes, limit)?,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            shared,
            bucket,
            sizes: sizes.clone(),
            ports,
            launches,
            arrivals,
            checks,
        };
        binding.check_arenas()?;
        Ok(binding)
    }

    /// Fails unless each temporary and scratch buffer that a launch is given fits its arena.
    fn check_arenas(&self) -> Result<()> {
        for launch in &self.launches {
            let kernel = &self.shared.schedule.kernels[self.bucket.passes[launch.pass].kernel];
            for argument in &launch.arguments {
                if let BoundArgument::Placement(buffer) = *argument {
                    (self.arenas.check(buffer)).map_err(|error| error.context(kernel.label()))?;
                }
            }
        }
        Ok(())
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

#[cfg(test)]
mod tests {
    use tachylite_ir::{ErrorKind, Module};

    use super::*;
    use crate::plan::Compiled;
    use crate::{VulkanOptions, VulkanTarget};

    /// Two kernels with a temporary between them. The first reads `s1` elements, from the second on.
    const SLICE_AND_SCAN: &str = r#"module main {
        %x = parameter "x" : f32[s0]
        %tail = slice axis=0 start=1 length=s1 %x
        %sums = scan sum %tail
        %y = softmax %sums
        return %y
    }"#;

    fn bind(sizes: [i64; 2]) -> Result<Binding> {
        let options = VulkanOptions {
            cache_directory: None,
            ..VulkanOptions::default()
        };
        let gpu = VulkanTarget::new(0, &options)?.gpu().clone();
        let module: Module = SLICE_AND_SCAN.parse()?;
        let lowered = options.pipeline.lower(&module, &*gpu)?;
        let sizes = Sizes(sizes.to_vec());
        let compiled = Compiled::new(gpu, lowered, &sizes)?;
        Binding::new(compiled.shared.clone(), compiled.bucket(&sizes)?, &sizes)
    }

    #[test]
    fn a_view_that_overruns_its_buffer_by_one_element_is_refused() {
        if !crate::testing::has_device() {
            return;
        }
        bind([9, 8]).unwrap();
        let error = bind([9, 9]).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Internal);
        let expected = "the scan kernel: a view reaches elements 1 to 9 of a buffer of 9";
        assert!(error.to_string().contains(expected), "{error}");
    }

    #[test]
    fn a_buffer_that_overruns_its_arena_by_one_element_is_refused() {
        if !crate::testing::has_device() {
            return;
        }
        let mut binding = bind([65, 64]).unwrap();
        assert_eq!(binding.arenas.bytes, [64 * size_of::<f32>()]);
        binding.arenas.bytes[0] -= size_of::<f32>();
        let error = binding.check_arenas().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal);
        assert!(error.to_string().contains("the scan kernel: "), "{error}");
    }
}
