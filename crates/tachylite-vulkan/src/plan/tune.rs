//! Choosing tilings by timing them.
//!
//! A kernel timed alone would find its weights and its code in cache, as it never does in a model.
//! So each trial runs the whole module, with every kernel at the tiling of one rank.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rayon::prelude::*;
use tachylite_ir::{Fused, Result, Sizes};
use tachylite_target::Data;

use super::{Binding, Bucket, Shared};
use crate::cache_files::CacheFiles;
use crate::driver::DeviceKind;

const TRIALS: usize = 16;
const RUNS: usize = 7;
/// A GPU that has been idle takes this long to reach its full clock.
const WARM_UP: Duration = Duration::from_millis(400);
/// What a tiling must save to replace one that was expected to be faster. Less is noise.
const MARGIN: f64 = 0.02;

/// The bucket with each kernel's fastest tiling, as an earlier process found it or as it is timed
/// now at `sizes`.
pub(super) fn fastest(shared: &Arc<Shared>, sizes: &Sizes, rounded: &Sizes) -> Result<Bucket> {
    let (gpu, kernels) = (&shared.gpu, &shared.schedule.kernels);
    let driver = gpu.device.adapter.pipeline_cache_uuid;
    let directory = gpu.options.cache_directory.as_deref();
    let files = directory.map(|directory| CacheFiles::new(directory, "tilings", driver));
    let setting = format!(
        "{} {:?} {rounded:?}",
        env!("CARGO_PKG_VERSION"),
        gpu.hardware
    );
    let saved = kernels.iter().map(|kernel| {
        let rank = *files.as_ref()?.read(&(&setting, &kernel.fused))?.first()?;
        Some((&*kernel.fused, rank))
    });

    // The trials hold the pipelines and weights that the winners are about to use.
    let mut trials = Vec::new();
    let mut winners = saved
        .collect::<Option<HashMap<&Fused, u8>>>()
        .unwrap_or_default();
    if winners.is_empty() {
        let progress = Progress::new(shared);
        trials = build_trials(shared, sizes, rounded, &progress)?;
        winners = race(shared, &trials, &progress)?;
        if let Some(files) = &files {
            for (fused, &rank) in &winners {
                files.write(&(&setting, fused), &[rank]);
            }
            files.trim();
        }
    }
    let rank = |kernel: usize| usize::from(winners[&*kernels[kernel].fused]);
    let bucket = Bucket::new(shared, rounded, &rank);
    drop(trials);
    bucket
}

fn build_trials(
    shared: &Arc<Shared>,
    sizes: &Sizes,
    rounded: &Sizes,
    progress: &Progress,
) -> Result<Vec<Binding>> {
    let trial = |rank: usize| {
        let bucket = Bucket::new(shared, rounded, &|_| rank)?;
        progress.advance();
        Binding::new(shared.clone(), Arc::new(bucket), sizes)
    };
    // The first loads the weights for all of them.
    let mut trials = vec![trial(0)?];
    let rest = (1..TRIALS).into_par_iter().with_max_len(1).map(trial);
    trials.extend(rest.collect::<Result<Vec<_>>>()?);
    Ok(trials)
}

/// The trial in which each distinct kernel, summed over its occurrences, took the least time.
fn race<'a>(
    shared: &'a Shared,
    trials: &[Binding],
    progress: &Progress,
) -> Result<HashMap<&'a Fused, u8>> {
    let (gpu, kernels) = (&shared.gpu, &shared.schedule.kernels);
    let ports = &trials[0].ports[..shared.schedule.inputs.len()];
    let zeros = ports.iter().map(|port| gpu.zeros(port.dtype, &port.shape));
    let inputs = zeros.map(|buffer| buffer.map(Data::Device));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let start = Instant::now();
    while gpu.device.adapter.info.kind != DeviceKind::Software && start.elapsed() < WARM_UP {
        trials[0].time_launches(&inputs, RUNS)?;
    }

    let distinct = kernels.iter().map(|kernel| (&*kernel.fused, [0.0; TRIALS]));
    let mut seconds: HashMap<_, _> = distinct.collect();
    for (rank, trial) in trials.iter().enumerate() {
        for (launch, time) in trial
            .launches
            .iter()
            .zip(trial.time_launches(&inputs, RUNS)?)
        {
            let kernel = &kernels[trial.bucket.programs[launch.program].kernel];
            (seconds.entry(&kernel.fused)).and_modify(|sums| sums[rank] += time.as_secs_f64());
        }
        progress.advance();
    }
    let winner = |seconds: [f64; TRIALS]| {
        let least = seconds.into_iter().fold(f64::INFINITY, f64::min);
        let is_near = |&seconds: &f64| seconds <= least * (1.0 + MARGIN);
        seconds.iter().position(is_near).unwrap_or(0) as u8
    };
    let winners = seconds.into_iter();
    Ok(winners
        .map(|(fused, seconds)| (fused, winner(seconds)))
        .collect())
}

/// Counts each trial twice: once built, and once timed.
struct Progress<'a> {
    shared: &'a Shared,
    done: AtomicUsize,
}

impl<'a> Progress<'a> {
    fn new(shared: &'a Shared) -> Self {
        let done = AtomicUsize::new(0);
        Self { shared, done }
    }

    fn advance(&self) {
        let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
        if let Some(listener) = &self.shared.gpu.options.progress {
            listener.0(done, 2 * TRIALS);
        }
    }
}
