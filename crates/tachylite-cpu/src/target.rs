//! The CPU as a [`Target`].

use std::num::NonZeroUsize;
use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{DType, Layout, Module, Op, Operand, Result, Sizes, TensorType, error};
use tachylite_passes::{Limits, Pipeline};
use tachylite_target::{
    Allocator, Backend, DeviceBuffer, Executable, OpenRequest, ShrinkPolicy, Speed, Target,
};

use crate::base::buffer;
use crate::base::output_pool::OutputPool;
use crate::base::thread_pool::ThreadPool;
use crate::microkernels::Microkernels;
use crate::plan::compile::Compiled;
use crate::plan::run::Context;
use crate::{Isa, kernels, weights};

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
}

/// The processor that the program runs on. Its plans share threads, weights and working memory.
pub struct Cpu {
    isa: Isa,
    pipeline: Pipeline,
    engine: Arc<Engine>,
}

/// What the plans of one target share.
pub(crate) struct Engine {
    pub microkernels: Box<dyn Microkernels>,
    pub pool: ThreadPool,
    pub weights: weights::Cache,
    /// The working memory of runs that have ended.
    pub contexts: Mutex<Vec<Context>>,
    pub outputs: Arc<OutputPool>,
    pub shrink_policy: Mutex<ShrinkPolicy>,
}

impl Cpu {
    /// Starts the threads. Fails if the processor lacks the instruction set that was asked for.
    pub fn new(options: Options) -> Result<Self> {
        let (isa, microkernels) = Isa::choose(options.isa, options.vector_width)?;
        let threads = options
            .threads
            .or_else(|| std::thread::available_parallelism().ok());
        let threads = threads.map_or(1, NonZeroUsize::get);
        let pool = ThreadPool::new(threads)
            .map_err(|cause| error!(Device, "cannot start {threads} threads: {cause}"))?;
        let engine = Engine {
            microkernels,
            pool,
            weights: weights::Cache::default(),
            contexts: Mutex::default(),
            outputs: Arc::default(),
            shrink_policy: Mutex::default(),
        };
        Ok(Self {
            isa,
            pipeline: options.pipeline,
            engine: Arc::new(engine),
        })
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The number of `f32` in the vectors that kernels use.
    pub fn vector_width(&self) -> usize {
        self.engine.microkernels.lanes()
    }

    /// The most threads that a run uses.
    pub fn threads(&self) -> usize {
        self.engine.pool.size()
    }
}

impl Target for Cpu {
    fn name(&self) -> String {
        CpuBackend.name().to_owned()
    }

    fn description(&self) -> String {
        let plural = if self.threads() == 1 { "" } else { "s" };
        format!("{}, {} thread{plural}", self.isa, self.threads())
    }

    fn supports(&self, op: &Op, inputs: &[&TensorType]) -> Result<()> {
        kernels::supports(op, inputs.iter().map(|input| input.dtype))
    }

    fn speed(&self) -> Speed {
        let (threads, lanes) = (
            self.threads() as f64,
            self.engine.microkernels.lanes() as f64,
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

    fn compile(&self, module: &Module, hints: &Sizes) -> Result<Box<dyn Executable>> {
        let limits = Fusion {
            has_quick_integers: matches!(self.isa, Isa::Avx2 | Isa::Avx512),
        };
        let lowered = self.pipeline.lower(module, &limits)?;
        Ok(Box::new(Compiled::new(
            self.engine.clone(),
            lowered,
            hints,
        )?))
    }

    fn allocator(&self) -> Option<&dyn Allocator> {
        Some(self)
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

/// What the kernels take on.
struct Fusion {
    /// Whether an instruction multiplies more integers than floats.
    has_quick_integers: bool,
}

impl Limits for Fusion {
    fn has_composite(&self, _op: &Op, inputs: &[&TensorType]) -> bool {
        inputs.iter().all(|input| input.dtype != DType::F64)
    }

    fn multiplies_integers(&self, _op: &Op, _inputs: &[&TensorType]) -> bool {
        self.has_quick_integers
    }

    fn fuses_prologue(&self, anchor: &Op, _position: usize, operand: &Operand) -> bool {
        match anchor {
            Op::Conv(_) if operand.combines_tensors() => true,
            // These read an element more than once, or by address. They take any view, and copy the
            // few that they cannot read in place, but arithmetic is better done by its producer.
            Op::BitCast(_)
            | Op::MatMul { .. }
            | Op::Conv(_)
            | Op::WindowReduce { .. }
            | Op::Gather { .. }
            | Op::Attention(_) => operand.expr.as_load().is_some(),
            _ => true,
        }
    }

    fn fuses_epilogue(&self, anchor: &Op) -> bool {
        !matches!(
            anchor,
            Op::Concat { .. }
                | Op::Pad { .. }
                | Op::BitCast(_)
                | Op::Scatter { .. }
                | Op::NonMaxSuppression
        )
    }

    fn fuses_store(&self, anchor: &Op, _layout: &Layout) -> bool {
        self.fuses_epilogue(anchor)
    }

    fn max_buffers(&self) -> usize {
        // About as many streams as a core's prefetchers follow.
        32
    }
}
