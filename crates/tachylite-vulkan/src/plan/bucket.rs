//! Shape buckets: a module's pipelines and weights, for one range of sizes.

use std::collections::BTreeSet;
use std::sync::Arc;

use rayon::prelude::*;
use tachylite_ir::{Dim, Module, Op, Result, Shape, Sizes, Symbol};
use tachylite_target::{Kernel, Schedule, Work};

use super::Shared;
use super::liveness::scratch_budget;
use super::workspace::SUBMISSION_SECONDS;
use crate::driver::Pipeline;
use crate::kernel::{self, KernelContext, Weight};
use crate::link::{Argument, LaunchConfig};
use crate::weights::Placed;

/// What decides the pipelines for some sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct BucketKey {
    /// The sizes, rounded up to powers of two. All but the [`tiling_symbols`] are 1.
    pub sizes: Sizes,
    /// The kernels that need 64-bit offsets.
    wide_kernels: Vec<usize>,
}

pub(super) struct Bucket {
    pub key: BucketKey,
    /// One for each pass of each kernel that is not always empty, sorted by level.
    pub passes: Vec<KernelPass>,
}

/// One pipeline of a kernel, and how to launch it at any sizes.
pub(super) struct KernelPass {
    /// The kernel's position in the schedule.
    pub kernel: usize,
    /// The kernel's step and the number of this pass. Passes of one level are independent.
    pub level: (usize, usize),
    /// The elements of the kernel's result.
    pub elements: Dim,
    pub pipeline: Arc<Pipeline>,
    pub config: LaunchConfig,
    /// In the order of the arguments. Finding them by their keys would be most of a binding's time.
    pub weights: Vec<Arc<Placed>>,
    /// A rough guess at the time that it takes, unless the bucket's sizes do not tell.
    pub seconds: Option<f64>,
}

/// The symbols that a tiling may depend on: the module's own, except those that size only pools and block
/// tables. So a KV cache can grow without leaving its bucket.
pub(super) fn tiling_symbols(module: &Module, schedule: &Schedule) -> BTreeSet<Symbol> {
    let symbols = |shape: &Shape| Vec::from_iter(shape.iter().flat_map(Dim::symbols));
    let (mut of_pools, mut others) = (BTreeSet::new(), BTreeSet::new());
    for Kernel { fused, .. } in &schedule.kernels {
        for (position, operand) in fused.operands.iter().enumerate() {
            match (&fused.anchor, position) {
                (Some(Op::PagedAttention(_)), 1..) | (Some(Op::ScatterInPlace), 0) => {
                    of_pools.extend(symbols(&operand.shape));
                }
                (Some(Op::Gather { .. }), 0) => {}
                _ => others.extend(symbols(&operand.shape)),
            }
        }
        if fused.anchor != Some(Op::ScatterInPlace) {
            others.extend(symbols(&fused.shape));
        }
    }
    &module.symbols() - &(&of_pools - &others)
}

impl Shared {
    /// A rough guess at a kernel's time. Rounded sizes can make a derived size negative; such a kernel
    /// is taken to be quick.
    pub fn seconds(&self, kernel: usize, sizes: &Sizes) -> f64 {
        let work = Work::of_kernel(&self.schedule.kernels[kernel], sizes);
        self.gpu.speed().seconds(work.unwrap_or_default())
    }
}

impl BucketKey {
    pub fn new(shared: &Shared, sizes: &Sizes) -> Result<Self> {
        let schedule = &shared.schedule;
        let limit = shared.gpu.hardware.allocation_bytes.min(i32::MAX as u64);
        let mut wide_kernels = Vec::new();
        for (position, kernel) in schedule.kernels.iter().enumerate() {
            let buffers = kernel.inputs.iter().chain(&kernel.outputs);
            let mut largest = 0;
            for buffer in buffers {
                largest = schedule.ty(buffer).bytes(sizes)?.max(largest);
            }
            if largest as u64 > limit {
                wide_kernels.push(position);
            }
        }
        let round =
            |(&size, symbol): (&i64, u32)| match shared.tiling_symbols.contains(&Symbol(symbol)) {
                true => (size.clamp(1, i32::MAX.into()) as u64).next_power_of_two() as i64,
                false => 1,
            };
        let sizes = Sizes(sizes.0.iter().zip(0..).map(round).collect());
        Ok(Self {
            sizes,
            wide_kernels,
        })
    }
}

impl Bucket {
    /// `tiling_rank` says for each kernel of the schedule which of its tilings to take.
    pub fn new(
        shared: &Shared,
        key: &BucketKey,
        tiling_rank: &(dyn Fn(usize) -> usize + Sync),
    ) -> Result<Self> {
        let BucketKey {
            sizes,
            wide_kernels,
        } = key;
        let (gpu, kernels) = (&shared.gpu, &shared.schedule.kernels);
        let fragment_layout = kernels.iter().map(|kernel| {
            kernel::fragment_type(&kernel.fused)
                .map_or(Ok(None), |dtype| gpu.fragment_layout(dtype))
        });
        let fragment_layout = fragment_layout.collect::<Result<Vec<_>>>()?;
        let budget = scratch_budget(&shared.schedule, sizes);
        let link = |(position, kernel): (usize, &Kernel)| {
            let start = |step| kernels.partition_point(|other| other.step < step);
            let context = KernelContext {
                kernel,
                fused: &kernel.fused,
                concurrent: &kernels[start(kernel.step)..start(kernel.step + 1)],
                hardware: &gpu.hardware,
                fragment_layout: fragment_layout[position],
                sizes,
                tiling_rank: tiling_rank(position),
                scratch_budget: budget[&*kernel.fused],
                needs_64_bit_offsets: wide_kernels.contains(&position),
            };
            let passes = kernel::link(context).map_err(|error| error.context(kernel.label()))?;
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

        let seconds = |kernel: usize| match kernels[kernel].fused.anchor {
            Some(Op::PagedAttention(_)) => None,
            _ => Some(shared.seconds(kernel, sizes)),
        };
        for (kernel, _, linked) in &mut linked {
            linked.shader.allows_dispatch_base =
                seconds(*kernel).is_none_or(|seconds| seconds > SUBMISSION_SECONDS);
        }
        let shaders = Vec::from_iter(linked.iter().map(|(_, _, linked)| &linked.shader));
        let weights = (linked.iter())
            .flat_map(|(_, _, linked)| weights_of(&linked.config))
            .collect();
        let (pipelines, weights) = rayon::join(
            || gpu.pipelines.get(&shaders),
            || gpu.weights.load(gpu, weights),
        );
        let (pipelines, placed) = (pipelines?, weights?);

        let passes = linked.into_iter().zip(pipelines);
        let passes = passes.map(|((kernel, level, linked), pipeline)| {
            let weights = weights_of(&linked.config).map(|weight| placed[weight].clone());
            KernelPass {
                kernel,
                level,
                elements: kernels[kernel].fused.shape.count(),
                pipeline,
                weights: weights.collect(),
                config: linked.config,
                seconds: seconds(kernel),
            }
        });
        Ok(Self {
            key: key.clone(),
            passes: passes.collect(),
        })
    }
}

fn weights_of(config: &LaunchConfig) -> impl Iterator<Item = &Weight> {
    config
        .arguments
        .iter()
        .filter_map(|argument| match argument {
            Argument::Weight(weight) => Some(weight),
            _ => None,
        })
}
