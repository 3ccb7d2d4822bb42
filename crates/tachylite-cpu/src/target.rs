//! The CPU as a [`Target`].

use std::num::NonZeroUsize;
use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{DType, Module, Op, Result, Sizes, TensorType, Threads, error};
use tachylite_passes::Pipeline;
use tachylite_target::{Allocator, Backend, DeviceBuffer, Executable, OpenRequest, Speed, Target};

use crate::base::buffer;
use crate::base::memory::Side;
use crate::base::thread_pool::ThreadPool;
use crate::kernels::FusionLimits;
use crate::plan::bind::CpuExecutable;
use crate::plan::runtime::Runtime;
use crate::simd::isa::Isa;
use crate::{kernels, microkernels, weights};

/// The backend named `cpu`.
pub struct CpuBackend;

impl Backend for CpuBackend {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn open(&self, request: &OpenRequest<'_>) -> Result<Arc<dyn Target>> {
        let settings = request.settings;
        Ok(Arc::new(Cpu::new(Options {
            threads: settings.threads,
            isa: settings.instruction_set.map(str::parse).transpose()?,
            vector_width: settings.vector_width,
            pipeline: Pipeline::without_all(request.disabled_passes)?,
            guard_pages: crate::testing::GUARD_PAGES.get(),
        })?))
    }
}

/// How to set up a [`Cpu`].
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The most threads that a run uses, its caller among them. By default, as many as the process
    /// may use, given its affinity and its container's limits.
    pub threads: Option<NonZeroUsize>,
    /// The instruction set. By default, the best that the processor has.
    pub isa: Option<Isa>,
    /// The most `f32` in a vector: 1, 2, 4, 8 or 16. Kernels use the widest instructions within it.
    pub vector_width: Option<usize>,
    /// The passes that lower a module.
    pub pipeline: Pipeline,
    /// For tests, with the feature `guard-pages`: puts every buffer that a kernel touches against a
    /// guard page, so that an overrun at that side crashes the process. Runs are much slower.
    pub guard_pages: Option<Side>,
}

/// The processor that the program runs on. Its plans share threads, weights and working memory.
pub struct Cpu {
    isa: Isa,
    pipeline: Pipeline,
    runtime: Arc<Runtime>,
}

impl Cpu {
    /// Starts the threads. Fails if the processor lacks the instruction set that was asked for.
    pub fn new(options: Options) -> Result<Self> {
        let (isa, microkernels) = microkernels::choose(options.isa, options.vector_width)?;
        let threads = options
            .threads
            .or_else(|| std::thread::available_parallelism().ok());
        let threads = threads.map_or(1, NonZeroUsize::get);
        let pool = ThreadPool::new(threads)
            .map_err(|cause| error!(Device, "cannot start {threads} threads: {cause}"))?;
        let runtime = Runtime {
            microkernels,
            pool,
            weights: weights::Cache::default(),
            workspaces: Mutex::default(),
            guard_pages: options.guard_pages,
            outputs: Arc::default(),
            shrink_policy: Mutex::default(),
        };
        Ok(Self {
            isa,
            pipeline: options.pipeline,
            runtime: Arc::new(runtime),
        })
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The number of `f32` in the vectors that kernels use.
    pub fn vector_width(&self) -> usize {
        self.runtime.microkernels.lanes()
    }

    /// The most threads that a run uses.
    pub fn threads(&self) -> usize {
        self.runtime.pool.size()
    }
}

impl Target for Cpu {
    fn name(&self) -> String {
        CpuBackend.name().to_owned()
    }

    fn description(&self) -> String {
        let plural = if self.threads() == 1 { "" } else { "s" };
        let guards = self
            .runtime
            .guard_pages
            .map(|side| format!(", guard pages at {side:?}"));
        format!(
            "{}, {} thread{plural}{}",
            self.isa,
            self.threads(),
            guards.unwrap_or_default()
        )
    }

    fn supports(&self, op: &Op, inputs: &[&TensorType]) -> Result<()> {
        kernels::supports(op, inputs.iter().map(|input| input.dtype))
    }

    fn speed(&self) -> Speed {
        let (threads, lanes) = (
            self.threads() as f64,
            self.runtime.microkernels.lanes() as f64,
        );
        Speed {
            // Two multiply-adds per lane and cycle, at 2.5 GHz.
            flops_per_second: threads * lanes * 1e10,
            // A few cores are enough to saturate memory.
            bytes_per_second: threads.min(8.0) * 1e10,
            transfer_bytes_per_second: f64::INFINITY,
            seconds_per_run: 1e-6,
        }
    }

    fn gains_from_half_activations(&self) -> bool {
        false
    }

    fn gains_from(&self, dtype: DType, op: &Op, shapes: [&[usize]; 3]) -> bool {
        weights::gains_from(dtype, op, shapes, &*self.runtime.microkernels)
    }

    fn compile(&self, module: &Module, hints: &Sizes) -> Result<Box<dyn Executable>> {
        let limits = FusionLimits(&*self.runtime.microkernels);
        let lowered = self.pipeline.lower(module, &limits)?;
        Ok(Box::new(CpuExecutable::new(
            self.runtime.clone(),
            lowered,
            hints,
        )?))
    }

    fn allocator(&self) -> Option<&dyn Allocator> {
        Some(self)
    }

    fn host_threads(&self) -> Option<&dyn Threads> {
        Some(&self.runtime.pool)
    }
}

impl Allocator for Cpu {
    fn owns(&self, buffer: &DeviceBuffer) -> bool {
        buffer::is_own(buffer)
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<DeviceBuffer> {
        buffer::zeros(dtype, shape)
    }
}
