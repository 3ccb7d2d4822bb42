//! A module's pipelines and weights, for one range of sizes.

use std::collections::HashMap;
use std::sync::Arc;

use rayon::prelude::*;
use tachylite_ir::{Constant, Dim, Result, Sizes};
use tachylite_target::{Buffer, Work};

use super::Shared;
use crate::driver::{self, Pipeline};
use crate::kernel;
use crate::link::{Argument, Grid};

pub(super) struct Bucket {
    /// One for each kernel of the schedule that is not always empty.
    pub programs: Vec<Program>,
    pub weights: HashMap<Constant, Arc<driver::Buffer>>,
}

pub(super) struct Program {
    /// The kernel's position in the schedule.
    pub kernel: usize,
    /// The elements of its result.
    pub elements: Dim,
    pub pipeline: Arc<Pipeline>,
    pub grid: Grid,
    /// A rough guess at the time that it takes.
    pub seconds: f64,
}

impl Bucket {
    pub fn new(shared: &Shared, sizes: &Sizes) -> Result<Self> {
        let (gpu, kernels) = (&shared.gpu, &shared.schedule.kernels);
        let linked = (kernels.par_iter().enumerate())
            .filter(|(_, kernel)| kernel.fused.shape.count() != 0)
            .map(
                |(position, kernel)| match kernel::link(kernel, &gpu.hardware, sizes) {
                    Ok(linked) => Ok((position, linked)),
                    Err(error) if kernel.origin.is_empty() => Err(error),
                    Err(error) => Err(error.context(&kernel.origin)),
                },
            )
            .collect::<Result<Vec<_>>>()?;

        let shaders: Vec<_> = linked.iter().map(|(_, linked)| &linked.shader).collect();
        let arguments = linked.iter().flat_map(|(_, linked)| &linked.grid.arguments);
        let constants = arguments.filter_map(|argument| match argument {
            Argument::Address(Buffer::Constant(constant)) => Some(constant),
            _ => None,
        });
        let constants = constants.collect();
        let (pipelines, weights) = rayon::join(
            || gpu.pipelines.get(&shaders),
            || gpu.load_weights(constants),
        );

        let programs = linked
            .into_iter()
            .zip(pipelines?)
            .map(|((kernel, linked), pipeline)| {
                let fused = &kernels[kernel].fused;
                // Rounded sizes can make a derived size negative; such a kernel is taken to be quick.
                let work = Work::of_kernel(fused, sizes).unwrap_or_default();
                Program {
                    kernel,
                    elements: fused.shape.count(),
                    pipeline,
                    grid: linked.grid,
                    seconds: gpu.speed().seconds(work),
                }
            });
        Ok(Self {
            programs: programs.collect(),
            weights: weights?,
        })
    }
}
