//! A module bound to sizes, and its runs.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tachylite_ir::{DType, Result, Sizes, bail, element_count, ensure};
use tachylite_target::{
    self as target, Bound, Cancellation, Data, Destination, KernelTime, MemoryPlan,
};

use crate::base::buffer::Claims;
use crate::base::memory::Memory;
use crate::base::thread_pool::{Progress, Work};
use crate::kernels::Launch;
use crate::kernels::worker::{Address, Frame, Worker};
use crate::microkernels::Element;
use crate::plan::compile::Kernels;
use crate::weights::{Format, Packing};

/// An element type and actual sizes.
pub type Shaped = (DType, Vec<usize>);

/// Workers' scratch memory is this far apart, in multiples, so that prefetchers stay out of each
/// other's.
const PAGE: usize = 4096;

fn whole_pages(bytes: usize) -> usize {
    bytes.div_ceil(PAGE).saturating_mul(PAGE)
}

pub struct Plan {
    pub kernels: Arc<Kernels>,
    pub sizes: Sizes,
    pub inputs: Vec<Shaped>,
    pub outputs: Vec<Shaped>,
    pub memory: MemoryPlan,
    /// The bytes of scratch memory per worker.
    pub scratch: usize,
    /// The most threads that a run uses.
    pub workers: usize,
    pub phases: Vec<Arc<dyn Launch>>,
    /// The number of chunks in each phase.
    pub chunks: Vec<usize>,
    /// For each kernel, the number of phases up to its end.
    pub phase_ends: Vec<usize>,
}

/// The working memory of one run. It grows to fit each plan that borrows it.
pub struct Context {
    /// The arena, and then each worker's scratch memory.
    memory: Memory,
    /// The inputs, and then the outputs.
    addresses: Vec<Address>,
    progress: Progress,
}

/// When a run started, and then when the last chunk of each phase ended.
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

struct Run<'a> {
    plan: &'a Plan,
    frame: Frame<'a>,
    scratch: Address,
    clock: Option<&'a Clock>,
}

impl Work for Run<'_> {
    fn phases(&self) -> &[usize] {
        &self.plan.chunks
    }

    fn run(&self, phase: usize, chunk: usize, worker: usize) {
        // Whoever begins a later phase has seen this one end, and so sees why it stopped too.
        if self.frame.is_cancelled() || self.frame.fault.get().is_some() {
            return;
        }
        let worker = Worker {
            frame: &self.frame,
            stand_ins: [None; 2],
            microkernels: &*self.plan.kernels.engine.microkernels,
            scratch: self
                .scratch
                .0
                .wrapping_add(worker * self.plan.scratch.next_multiple_of(PAGE)),
        };
        // SAFETY: the frame's buffers were checked or allocated at the plan's sizes, and the team
        // gives each chunk and each worker's number to one thread, a phase at a time.
        unsafe { self.plan.phases[phase].run(&worker, chunk) };
        if let Some(clock) = self.clock {
            clock.note(phase + 1);
        }
    }
}

impl Plan {
    fn execute(
        &self,
        inputs: &[Data],
        destinations: &[Destination],
        clock: Option<&Clock>,
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let engine = &self.kernels.engine;
        let pooled = engine.contexts.lock().pop();
        let mut context = pooled.unwrap_or_else(|| Context {
            memory: Memory::empty(),
            addresses: Vec::new(),
            progress: Progress::new(engine.pool.size()),
        });
        let outputs = self.execute_in(&mut context, inputs, destinations, clock, cancellation);
        let held = context.memory.len();
        engine.contexts.lock().push(context);
        self.release_surplus(held);
        outputs
    }

    /// Gives back the memory that only much larger runs than the recent ones have needed.
    fn release_surplus(&self, held: usize) {
        let engine = &self.kernels.engine;
        let bytes = |(dtype, shape): &Shaped| dtype.bytes_for(element_count(shape));
        let needed =
            (self.outputs.iter().map(bytes)).fold(self.working_bytes(), usize::saturating_add);
        if let Some(limit) = engine.shrink_policy.lock().record_run(needed, held) {
            (engine.contexts.lock()).retain(|context| context.memory.len() <= limit);
            engine.outputs.shrink_to(limit);
        }
    }

    /// The bytes of the arena and of each worker's scratch memory.
    fn working_bytes(&self) -> usize {
        let scratch = whole_pages(self.scratch).saturating_mul(self.workers);
        whole_pages(self.memory.bytes).saturating_add(scratch)
    }

    fn execute_in(
        &self,
        context: &mut Context,
        inputs: &[Data],
        destinations: &[Destination],
        clock: Option<&Clock>,
        cancellation: Option<&Cancellation>,
    ) -> Result<Vec<Data>> {
        let Context {
            memory,
            addresses,
            progress,
        } = context;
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
                Data::Host(tensor) if tensor.dtype() == *dtype && tensor.shape() == shape => {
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
        let on_host = Vec::from_iter(on_host.map(|(_, ty)| ty.clone()));
        let mut tensors = self.kernels.engine.outputs.outputs(&on_host)?;
        let mut starts = tensors.iter_mut().map(|tensor| Address(tensor.start()));
        for (position, ty) in types() {
            addresses.extend(match buffer_for(position) {
                Some(buffer) => Some(claims.claim(buffer, ty)?),
                None => starts.next(),
            });
        }

        memory.reserve(self.working_bytes())?;
        let (inputs, written) = addresses.split_at(inputs.len());
        let frame = Frame {
            inputs,
            outputs: written,
            weights: &self.kernels.weights,
            arena: Address(memory.start()),
            offsets: &self.memory.offsets,
            fault: OnceLock::new(),
            cancellation,
        };
        let run = Run {
            plan: self,
            frame,
            scratch: Address(memory.start().wrapping_add(whole_pages(self.memory.bytes))),
            clock,
        };
        if let Some(clock) = clock {
            clock.note(0);
        }
        self.kernels.engine.pool.run(&run, self.workers, progress);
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
        let fused = &self.kernels.schedule.kernels[index].fused;
        let algorithm = match self.kernels.uses[index].packed {
            Some((_, Format::Winograd(tiling))) => format!(" (winograd {0}x{0})", tiling.outputs()),
            Some((_, Format::PlainWinograd(tiling))) => {
                format!(" (winograd {0}x{0}, plain filters)", tiling.outputs())
            }
            Some((_, Format::Channelwise)) => " (channelwise)".to_owned(),
            Some((index, _))
                if let Packing::Compressed(form) = self.kernels.weights[index].packing() =>
            {
                format!(" ({}-bit weights)", 32 / form.code.per_word())
            }
            Some((_, format)) if format.element() != Element::Float => {
                format!(" ({}-bit integers)", 32 / format.element().per_word())
            }
            _ => String::new(),
        };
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
            .map_or(0, |before| self.phase_ends[before]);
        let phases = &self.phases[start..self.phase_ends[index]];
        for remark in phases.iter().filter_map(|phase| phase.remark()) {
            name += &format!(", {remark}");
        }
        Ok(name)
    }
}

impl Bound for Plan {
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
            nanoseconds: (0..=self.phases.len()).map(|_| AtomicU64::new(0)).collect(),
        };
        self.execute(inputs, &[], Some(&clock), None)?;
        let entry = |index: usize| clock.nanoseconds[index].load(Ordering::Relaxed);
        let mut start = entry(0);
        let time = |(index, &phases): (usize, &usize)| {
            let kernel = &self.kernels.schedule.kernels[index];
            let end = entry(phases).max(start);
            let duration = Duration::from_nanos(end - std::mem::replace(&mut start, end));
            let work = target::Work::of_kernel(&kernel.fused, &self.sizes)?;
            Ok(KernelTime::new(
                self.describe(index)?,
                kernel.origin.clone(),
                duration,
                work,
            ))
        };
        self.phase_ends.iter().enumerate().map(time).collect()
    }
}
