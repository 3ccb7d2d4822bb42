//! A module bound to sizes, and its runs.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tachylite_ir::{Result, Sizes, bail, element_count, ensure};
use tachylite_target::{
    self as target, Bound, Cancellation, Data, Destination, KernelTime, Lifetime, MemoryPlan,
};

use super::compile::CompiledModule;
use super::runtime::Workspace;
use crate::base::buffer::Claims;
use crate::base::guard_pages::GuardedRun;
use crate::base::matrix::{Extent, MatrixPtr};
use crate::base::memory::{Address, Memory};
use crate::base::thread_pool::{Progress, Work};
use crate::base::view::Shaped;
use crate::kernels::algorithm::Algorithm;
use crate::kernels::launch::Launch;
use crate::kernels::worker::{Frame, Worker};

/// Workers' scratch memory is this far apart, in multiples, so that prefetchers stay out of each
/// other's.
const PAGE: usize = 4096;

fn whole_pages(bytes: usize) -> usize {
    bytes.div_ceil(PAGE).saturating_mul(PAGE)
}

fn size_in_bytes((dtype, shape): &Shaped) -> usize {
    dtype.bytes_for(element_count(shape))
}

/// A module at actual sizes.
pub struct Binding {
    pub compiled: Arc<CompiledModule>,
    pub sizes: Sizes,
    pub inputs: Vec<Shaped>,
    pub outputs: Vec<Shaped>,
    /// The buffers of the arena, and where they lie in it.
    pub lifetimes: Vec<Lifetime>,
    pub memory: MemoryPlan,
    /// The bytes of scratch memory per worker.
    pub scratch: usize,
    /// The most threads that a run uses.
    pub workers: usize,
    pub launches: Vec<Arc<dyn Launch>>,
    /// The number of chunks in each launch.
    pub chunks: Vec<usize>,
    /// For each launch, the first from there on that [streams](Launch::streams) its weights, as far
    /// as there is one.
    pub next_streaming: Vec<usize>,
    /// For each kernel, the number of launches up to its end.
    pub launch_ends: Vec<usize>,
    pub algorithms: Vec<Option<Algorithm>>,
}

/// When a run started, and then when the last chunk of each launch ended.
struct Clock {
    origin: Instant,
    nanoseconds: Vec<AtomicU64>,
}

impl Clock {
    fn note(&self, entry: usize) {
        let now = self.origin.elapsed().as_nanos() as u64;
        self.nanoseconds[entry].fetch_max(now, Ordering::Relaxed);
    }
}

struct Execution<'a> {
    binding: &'a Binding,
    frame: Frame<'a>,
    scratch: Address,
    clock: Option<&'a Clock>,
}

impl Execution<'_> {
    fn worker(&self, number: usize) -> Worker<'_> {
        let offset = number * self.binding.scratch.next_multiple_of(PAGE);
        Worker {
            frame: &self.frame,
            redirects: [None; 2],
            microkernels: &*self.binding.compiled.runtime.microkernels,
            scratch: self.scratch.0.wrapping_add(offset),
        }
    }
}

impl Work for Execution<'_> {
    fn launches(&self) -> &[usize] {
        &self.binding.chunks
    }

    fn run(&self, launch: usize, chunk: usize, worker: usize) {
        // Whoever begins a later launch has seen this one end, and so sees why it stopped too.
        if self.frame.is_cancelled() || self.frame.fault.get().is_some() {
            return;
        }
        let worker = self.worker(worker);
        // SAFETY: the frame's buffers were checked or allocated at the plan's sizes, and the pool
        // gives each chunk and each worker's number to one thread, a launch at a time.
        unsafe { self.binding.launches[launch].run(&worker, chunk) };
        if let Some(clock) = self.clock {
            clock.note(launch + 1);
        }
    }

    fn prefetched(&self, launch: usize) -> Option<usize> {
        self.binding.next_streaming.get(launch).copied()
    }

    fn prefetch(&self, launch: usize, chunks: Range<usize>, part: usize) -> bool {
        // In words. A part takes a fraction of a microsecond, and all of them half of a small L2.
        const PART: usize = 512;
        const MOST: usize = 64 << 10;

        let Some((place, words)) = self.binding.launches[launch].streams(chunks) else {
            return false;
        };
        let (worker, skipped) = (self.worker(0), part * PART);
        let start = worker.element::<f32>(place, (words.start + skipped) as isize);
        let len = words.len().min(MOST).saturating_sub(skipped).min(PART);
        let bytes = Extent::new(1, len * size_of::<f32>());
        (worker.microkernels).prefetch(MatrixPtr::dense(start.cast(), 0), bytes);
        len > 0
    }
}

impl Binding {
    fn execute(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        clock: Option<&Clock>,
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let runtime = &self.compiled.runtime;
        let pooled = runtime.workspaces.lock().pop();
        let mut workspace = pooled.unwrap_or_else(|| Workspace {
            memory: Memory::empty(),
            addresses: Vec::new(),
            progress: Progress::new(runtime.pool.size()),
        });
        let outputs = self.execute_in(&mut workspace, inputs, destinations, clock, cancellation);
        let held = workspace.memory.len();
        runtime.workspaces.lock().push(workspace);
        self.release_surplus(held);
        outputs
    }

    /// Gives back the memory that only much larger runs than the recent ones have needed.
    fn release_surplus(&self, held: usize) {
        let runtime = &self.compiled.runtime;
        let needed = (self.outputs.iter().map(size_in_bytes))
            .fold(self.working_bytes(), usize::saturating_add);
        if let Some(limit) = runtime.shrink_policy.lock().record_run(needed, held) {
            (runtime.workspaces.lock()).retain(|workspace| workspace.memory.len() <= limit);
            runtime.outputs.shrink_to(limit);
        }
    }

    /// The bytes of the arena and of each worker's scratch memory.
    fn working_bytes(&self) -> usize {
        let scratch = whole_pages(self.scratch).saturating_mul(self.workers);
        whole_pages(self.memory.bytes).saturating_add(scratch)
    }

    fn execute_in(
        &self,
        workspace: &mut Workspace,
        inputs: &[Data],
        destinations: &[Destination],
        clock: Option<&Clock>,
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let Workspace {
            memory,
            addresses,
            progress,
        } = workspace;
        ensure!(
            inputs.len() == self.inputs.len(),
            InvalidInput,
            "the plan takes {} inputs",
            self.inputs.len()
        );
        addresses.clear();
        let mut claims = Claims::default();
        for (input, ty @ (dtype, shape)) in inputs.iter().zip(&self.inputs) {
            match input {
                Data::Device(buffer) => addresses.push(claims.claim(buffer, ty)?),
                // `==` would call `memcmp`, which is slow on the dangling address of a scalar's shape.
                Data::Host(tensor)
                    if tensor.dtype() == *dtype && tensor.shape().iter().eq(shape) =>
                {
                    addresses.push(Address(tensor.as_bytes().as_ptr().cast_mut()));
                }
                _ => bail!(
                    InvalidInput,
                    "the plan takes {dtype}{shape:?} in host memory, not {input:?}"
                ),
            }
        }
        let buffer_for = |position: usize| match destinations.get(position) {
            Some(Destination::Into(buffer)) => Some(buffer),
            _ => None,
        };
        let types = || self.outputs.iter().enumerate();
        let on_host = types().filter(|&(position, _)| buffer_for(position).is_none());
        let mut tensors = (self.compiled.runtime.outputs).outputs(on_host.map(|(_, ty)| ty))?;
        let mut starts = tensors.iter_mut().map(|tensor| Address(tensor.start()));
        for (position, ty) in types() {
            addresses.extend(match buffer_for(position) {
                Some(buffer) => Some(claims.claim(buffer, ty)?),
                None => starts.next(),
            });
        }

        memory.reserve(self.working_bytes())?;
        let mut originals = Vec::new();
        let guarded = match self.compiled.runtime.guard_pages {
            Some(side) => {
                let sizes = self.inputs.iter().chain(&self.outputs).map(size_in_bytes);
                originals.extend(addresses.iter().copied().zip(sizes));
                let temporaries = self.lifetimes.iter().map(|lifetime| lifetime.bytes);
                // SAFETY: the inputs and outputs were checked or allocated at these sizes.
                let guarded = unsafe { GuardedRun::new(side, &originals, temporaries) }?;
                (addresses.iter_mut()).for_each(|address| *address = guarded.argument(*address));
                Some(guarded)
            }
            None => None,
        };
        let (inputs, written) = addresses.split_at(inputs.len());
        let frame = Frame {
            inputs,
            outputs: written,
            weights: &self.compiled.weights,
            arena: Address(memory.start()),
            offsets: &self.memory.offsets,
            fault: OnceLock::new(),
            cancellation,
            guarded,
        };
        let run = Execution {
            binding: self,
            frame,
            scratch: Address(memory.start().wrapping_add(whole_pages(self.memory.bytes))),
            clock,
        };
        if let Some(clock) = clock {
            clock.note(0);
        }
        self.compiled.runtime.pool.run(&run, self.workers, progress);
        if let Some(guarded) = &run.frame.guarded {
            // SAFETY: the outputs are this run's.
            unsafe { guarded.write_back(&originals[inputs.len()..]) };
        }
        cancellation.map_or(Ok(()), Cancellation::check)?;
        run.frame.fault.into_inner().map_or(Ok(()), Err)?;
        let mut tensors = tensors.into_iter();
        let output = |(position, ty)| match buffer_for(position) {
            Some(buffer) => Some(Ok(Data::Device(buffer.clone()))),
            None => Some(tensors.next()?.freeze(ty).map(Data::Host)),
        };
        types().filter_map(output).collect()
    }

    /// The algorithm of a kernel, and its shapes.
    fn describe(&self, index: usize) -> Result<String> {
        let fused = &self.compiled.schedule.kernels[index].fused;
        let algorithm = self.algorithms[index].map_or(String::new(), |name| format!(" ({name})"));
        let mut name = format!(
            "{}{algorithm} {:?}",
            fused.name(),
            fused.shape.evaluate(&self.sizes)?
        );
        if let Some(weights) = fused.operands.get(1) {
            name += &format!(" with {:?}", weights.shape.evaluate(&self.sizes)?);
        }
        let start = index
            .checked_sub(1)
            .map_or(0, |before| self.launch_ends[before]);
        let launches = &self.launches[start..self.launch_ends[index]];
        for remark in launches.iter().filter_map(|launch| launch.remark()) {
            name += &format!(", {remark}");
        }
        Ok(name)
    }
}

impl Bound for Binding {
    fn run(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        self.execute(inputs, destinations, None, cancellation)
    }

    fn profile(&self, inputs: &[Data]) -> Result<Vec<KernelTime>> {
        let clock = Clock {
            origin: Instant::now(),
            nanoseconds: (0..=self.launches.len())
                .map(|_| AtomicU64::new(0))
                .collect(),
        };
        let mut destinations = vec![Destination::Host; self.outputs.len()];
        for (input, output) in self.compiled.schedule.scattered_states() {
            if let Some(Data::Device(state)) = inputs.get(input) {
                destinations[output] = Destination::Into(state.clone());
            }
        }
        self.execute(inputs, &destinations, Some(&clock), None)?;
        let entry = |index: usize| clock.nanoseconds[index].load(Ordering::Relaxed);
        let mut start = entry(0);
        let time = |(index, &launches): (usize, &usize)| {
            let kernel = &self.compiled.schedule.kernels[index];
            let end = entry(launches).max(start);
            let duration = Duration::from_nanos(end - std::mem::replace(&mut start, end));
            let work = target::Work::of_kernel(kernel, &self.sizes)?;
            Ok(KernelTime::new(
                self.describe(index)?,
                kernel.origin.clone(),
                duration,
                work,
            ))
        };
        self.launch_ends.iter().enumerate().map(time).collect()
    }
}
