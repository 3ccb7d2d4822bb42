//! A module's pipelines and weights, for one range of sizes.

use std::collections::HashMap;
use std::sync::Arc;

use rayon::prelude::*;
use tachylite_ir::{Dim, Result, Sizes};
use tachylite_target::{Kernel, Work};

use super::Shared;
use crate::driver::{Buffer, Pipeline};
use crate::kernel::{self, Job, Weight};
use crate::link::{Argument, Grid};

pub(super) struct Bucket {
    /// One for each pass of each kernel that is not always empty, sorted by level.
    pub programs: Vec<Program>,
    pub weights: HashMap<Weight, Arc<Buffer>>,
}

pub(super) struct Program {
    /// The kernel's position in the schedule.
    pub kernel: usize,
    /// The kernel's step and the number of this pass. Programs of one level are independent.
    pub level: (usize, usize),
    /// The elements of the kernel's result.
    pub elements: Dim,
    pub pipeline: Arc<Pipeline>,
    pub grid: Grid,
    /// A rough guess at the time that it takes.
    pub seconds: f64,
}

impl Bucket {
    /// `rank` says for each kernel of the schedule which of its tilings to take.
    pub fn new(
        shared: &Shared,
        sizes: &Sizes,
        rank: &(dyn Fn(usize) -> usize + Sync),
    ) -> Result<Self> {
        let (gpu, kernels) = (&shared.gpu, &shared.schedule.kernels);
        let lanes = match kernels
            .iter()
            .any(|kernel| kernel::uses_lanes(&kernel.fused))
        {
            true => gpu.lanes()?,
            false => None,
        };
        let link = |(position, kernel): (usize, &Kernel)| {
            let job = Job {
                kernel,
                fused: &kernel.fused,
                hardware: &gpu.hardware,
                lanes,
                sizes,
                rank: rank(position),
            };
            let passes = kernel::link(job).map_err(|error| match kernel.origin.is_empty() {
                true => error,
                false => error.context(&kernel.origin),
            })?;
            let passes = passes.into_iter().enumerate();
            let placed = passes.map(|(pass, linked)| (position, (kernel.step, pass), linked));
            Ok(Vec::from_iter(placed))
        };
        let linked = (kernels.par_iter().enumerate())
            .filter(|(_, kernel)| kernel.fused.shape.count() != 0)
            .map(link)
            .collect::<Result<Vec<_>>>()?;
        let mut linked = Vec::from_iter(linked.into_iter().flatten());
        linked.sort_by_key(|&(_, level, _)| level);

        let shaders = Vec::from_iter(linked.iter().map(|(_, _, linked)| &linked.shader));
        let arguments = linked
            .iter()
            .flat_map(|(_, _, linked)| &linked.grid.arguments);
        let weights = arguments.filter_map(|argument| match argument {
            Argument::Weight(weight) => Some(weight),
            _ => None,
        });
        let weights = weights.collect();
        let (pipelines, weights) =
            rayon::join(|| gpu.pipelines.get(&shaders), || gpu.load_weights(weights));

        let programs = linked.into_iter().zip(pipelines?);
        let programs = programs.map(|((kernel, level, linked), pipeline)| {
            let fused = &kernels[kernel].fused;
            // Rounded sizes can make a derived size negative; such a kernel is taken to be quick.
            let work = Work::of_kernel(fused, sizes).unwrap_or_default();
            Program {
                kernel,
                level,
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
