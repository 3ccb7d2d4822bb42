//! Autotuning: choosing tilings by timing them.
//!
//! A kernel timed alone would find its weights and its code in cache, as it never does in a model.
//! So each trial runs the whole module, with every kernel at the tiling of one rank.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rayon::prelude::*;
use tachylite_ir::{Fused, Op, Result, Sizes};
use tachylite_target::Data;

use super::liveness::scratch_budget;
use super::{Binding, Bucket, BucketKey, Shared};
use crate::disk_cache::DiskCache;

const TRIALS: usize = 24;
const ROUNDS: usize = 5;
/// A GPU that has been idle takes this long to reach its full clock.
const WARM_UP: Duration = Duration::from_millis(400);
/// What a tiling must save to replace one that was expected to be faster. Less is noise.
const MARGIN: f64 = 0.02;

/// The bucket with each kernel's fastest tiling, as an earlier process found it or as it is timed
/// now at `sizes`.
pub(super) fn fastest(shared: &Arc<Shared>, sizes: &Sizes, key: &BucketKey) -> Result<Bucket> {
    let (gpu, kernels) = (&shared.gpu, &shared.schedule.kernels);
    let driver = gpu.device.adapter.pipeline_cache_uuid;
    let directory = gpu.options.cache_directory.as_deref();
    let files = directory.map(|directory| DiskCache::new(directory, "tilings", driver));
    let setting = format!("{} {:?} {key:?}", env!("CARGO_PKG_VERSION"), gpu.hardware);
    // A rank counts in a list of tilings, whose order depends on the room for scratch memory.
    let budget = scratch_budget(&shared.schedule, &key.sizes);
    let saved = budget.iter().map(|(&fused, budget)| {
        let rank = *files.as_ref()?.read(&(&setting, fused, budget))?.first()?;
        Some((fused, rank))
    });

    // The trials hold the pipelines and weights that the winners are about to use.
    let mut trials = Vec::new();
    let mut winners = saved
        .collect::<Option<HashMap<&Fused, u8>>>()
        .unwrap_or_default();
    if winners.is_empty() {
        trials = build_trials(shared, sizes, key)?;
        winners = time_trials(shared, &trials)?;
        if let Some(files) = &files {
            for (fused, &rank) in &winners {
                files.write(&(&setting, fused, budget[fused]), &[rank]);
            }
            files.trim();
        }
    }
    let rank = |kernel: usize| usize::from(winners[&*kernels[kernel].fused]);
    let bucket = Bucket::new(shared, key, &rank);
    drop(trials);
    bucket
}

fn build_trials(shared: &Arc<Shared>, sizes: &Sizes, key: &BucketKey) -> Result<Vec<Binding>> {
    let built = AtomicUsize::new(0);
    let trial = |rank: usize| {
        let bucket = Bucket::new(shared, key, &|_| rank)?;
        if let Some(progress) = &shared.gpu.options.progress {
            progress.0(built.fetch_add(1, Ordering::Relaxed) + 1, TRIALS);
        }
        Binding::new(shared.clone(), Arc::new(bucket), sizes)
    };
    // The first loads the weights for all of them.
    let mut trials = vec![trial(0)?];
    let rest = (1..TRIALS).into_par_iter().with_max_len(1).map(trial);
    trials.extend(rest.collect::<Result<Vec<_>>>()?);
    Ok(trials)
}

/// The trial in which each distinct kernel, summed over its occurrences, took the least time.
fn time_trials<'a>(shared: &'a Shared, trials: &[Binding]) -> Result<HashMap<&'a Fused, u8>> {
    let (gpu, kernels) = (&shared.gpu, &shared.schedule.kernels);
    let ports = &trials[0].ports[..shared.schedule.inputs.len()];
    let zeros = ports.iter().map(|port| gpu.zeros(port.dtype, &port.shape));
    let inputs = zeros.map(|buffer| buffer.map(Data::Device));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let warm_up = if gpu.hardware.is_software {
        Duration::ZERO
    } else {
        WARM_UP
    };
    let times = Binding::time_launches(trials, &inputs, warm_up, ROUNDS)?;

    let distinct = kernels.iter().map(|kernel| (&*kernel.fused, [0.0; TRIALS]));
    let mut seconds: HashMap<_, _> = distinct.collect();
    for (rank, (trial, times)) in trials.iter().zip(times).enumerate() {
        for (launch, time) in trial.launches.iter().zip(times) {
            let kernel = &kernels[trial.bucket.passes[launch.pass].kernel];
            (seconds.entry(&kernel.fused)).and_modify(|sums| sums[rank] += time.as_secs_f64());
        }
    }
    let winner = |seconds: [f64; TRIALS]| {
        let least = seconds.into_iter().fold(f64::INFINITY, f64::min);
        let is_near = |&seconds: &f64| seconds <= least * (1.0 + MARGIN);
        seconds.iter().position(is_near).unwrap_or(0) as u8
    };
    let winners = seconds.into_iter();
    Ok(winners
        .map(|(fused, seconds)| match fused.anchor {
            // The inputs are zeros, so its sequences were empty and its times say nothing.
            Some(Op::PagedAttention(_)) => (fused, 0),
            _ => (fused, winner(seconds)),
        })
        .collect())
}
