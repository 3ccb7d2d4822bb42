//! Timing each launch of a binding, for profiles and autotuning.

use std::slice;
use std::time::{Duration, Instant};

use tachylite_ir::Result;
use tachylite_target::{Data, Destination, KernelTime, Work};

use super::run::on_host;
use super::staging::StagingLayout;
use super::{Binding, Shared};
use crate::driver::Timestamps;

impl Binding {
    pub fn kernel_times(&self, inputs: &[Data]) -> Result<Vec<KernelTime>> {
        let schedule = &self.shared.schedule;
        let times = self
            .launches
            .iter()
            .zip(Self::time_launches(slice::from_ref(self), inputs, Duration::ZERO, 1)?.remove(0))
            .map(|(launch, duration)| {
                let pass = &self.bucket.passes[launch.pass];
                let kernel = &schedule.kernels[pass.kernel];
                let shape = kernel.fused.shape.evaluate(&self.sizes)?;
                let name = format!(
                    "{} {shape:?} ({})",
                    kernel.fused.name(),
                    pass.config.algorithm
                );
                let work = Work::of_kernel(kernel, &self.sizes)?;
                Ok(KernelTime::new(name, kernel.origin.clone(), duration, work))
            });
        times.collect()
    }

    /// For each of some bindings of one module at the same sizes, the median time of each launch
    /// over some rounds. The bindings take turns with no pause, first for `warm_up` without counting.
    pub fn time_launches(
        bindings: &[Self],
        inputs: &[Data],
        warm_up: Duration,
        rounds: usize,
    ) -> Result<Vec<Vec<Duration>>> {
        let first = &bindings[0];
        let Shared { gpu, schedule, .. } = &*first.shared;
        let mut destinations = vec![Destination::Resident; schedule.outputs.len()];
        for (input, output) in schedule.scattered_states() {
            destinations[output] = match inputs.get(input) {
                Some(Data::Device(state)) => Destination::Into(state.clone()),
                Some(Data::Host(state)) => Destination::Into(gpu.upload(state)?),
                None => continue,
            };
        }
        let outputs = first.place_outputs(inputs, &destinations)?;
        let on_host = on_host(inputs, &outputs);
        let mut rounds: Vec<Vec<Vec<Duration>>> = first.with_workspace(|workspace| {
            for binding in bindings {
                workspace.grow(binding, &StagingLayout::new(binding, &on_host))?;
            }
            let mut timers = Vec::new();
            for binding in bindings {
                let count = binding.launches.len() as u32 + 1;
                let timestamps = Timestamps::new(&binding.shared.gpu.device, count)?;
                let recording = workspace.record(binding, &on_host, Some(&timestamps))?;
                timers.push((binding, recording, timestamps));
            }
            let mut round = || {
                let runs = timers.iter_mut().map(|(binding, recording, timestamps)| {
                    // Another binding has run since, and taken this one's place in the caches.
                    for _ in 0..bindings.len().min(2) {
                        binding.stage(&mut workspace.memory, recording, inputs, &outputs)?;
                        recording.commands.run()?;
                    }
                    timestamps.intervals()
                });
                runs.collect::<Result<Vec<_>>>()
            };
            let start = Instant::now();
            while start.elapsed() < warm_up {
                round()?;
            }
            (0..rounds).map(|_| round()).collect()
        })?;

        let mut medians = rounds[0].clone();
        for (binding, medians) in medians.iter_mut().enumerate() {
            for (launch, median) in medians.iter_mut().enumerate() {
                rounds.sort_by_key(|round| round[binding][launch]);
                *median = rounds[rounds.len() / 2][binding][launch];
            }
        }
        Ok(medians)
    }
}
