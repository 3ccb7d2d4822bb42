//! The targets that a user can ask for.

use std::fmt;
use std::str::FromStr;

use tachylite_ir::{Error, Result, error};

use crate::{InstructionSet, gpus};

/// Somewhere to run a model, with its settings. Nothing is opened until a
/// [`Session`](crate::Session) is made.
///
/// A setting that does not apply to the kind of target has no effect.
///
/// ```
/// use tachylite::{Options, Target};
///
/// let options = Options::new().targets([
///     Target::gpu().weight_budget(2 << 30),
///     Target::cpu().threads(4),
/// ]);
/// assert_eq!(Target::parse_list("gpu:1,cpu")?, [Target::gpu_at(1), Target::cpu()]);
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub(crate) kind: Kind,
    pub(crate) chosen_by_auto: Mark,
    pub(crate) threads: usize,
    pub(crate) instruction_set: Option<InstructionSet>,
    pub(crate) vector_width: Option<usize>,
    pub(crate) offload_copy: bool,
    pub(crate) cooperative_matrices: bool,
    pub(crate) tune: bool,
    pub(crate) weight_budget: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Cpu,
    Gpu(usize),
    Reference,
}

/// A note on a target that makes it no different from one without.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Mark(bool);

impl PartialEq for Mark {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Target {
    fn new(kind: Kind) -> Self {
        Self {
            kind,
            chosen_by_auto: Mark(false),
            threads: 0,
            instruction_set: None,
            vector_width: None,
            offload_copy: true,
            cooperative_matrices: true,
            tune: false,
            weight_budget: None,
        }
    }

    /// The processor. What it has no kernel for runs on the reference evaluator, and is
    /// [reported](crate::Plan::fallbacks).
    pub fn cpu() -> Self {
        Self::new(Kind::Cpu)
    }

    /// The best Vulkan device, which is a software one if there is no other.
    pub fn gpu() -> Self {
        Self::gpu_at(0)
    }

    /// The Vulkan device at this position in [`gpus`].
    ///
    /// Each time a list of targets names one GPU, it gets a logical device of its own. Sessions
    /// share them, first with first, and so can exchange [`Buffer`](crate::Buffer)s.
    pub fn gpu_at(index: usize) -> Self {
        Self::new(Kind::Gpu(index))
    }

    /// The reference evaluator, which is slow and runs every operator just as it is written.
    pub fn reference() -> Self {
        Self::new(Kind::Reference)
    }

    /// The best hardware GPU and then the CPU, or the CPU alone if there is no such GPU.
    /// A [saved](crate::Session::save) session chooses again where it is opened.
    ///
    /// ```
    /// use tachylite::Target;
    ///
    /// assert_eq!(Target::auto().last(), Some(&Target::cpu()));
    /// ```
    pub fn auto() -> Vec<Self> {
        let mut devices = gpus().unwrap_or_default().into_iter();
        let best = devices.find(|gpu| !gpu.is_software && gpu.unusable.is_none());
        let gpu = best.map(|gpu| Self::gpu_at(gpu.index));
        let mark = |target| Self {
            chosen_by_auto: Mark(true),
            ..target
        };
        gpu.into_iter().chain([Self::cpu()]).map(mark).collect()
    }

    /// Whether a list is what [`Target::auto`] gave, with any settings.
    pub(crate) fn is_auto(list: &[Self]) -> bool {
        let kinds = |list: &[Self]| Vec::from_iter(list.iter().map(|target| target.kind));
        let is_marked = !list.is_empty() && list.iter().all(|target| target.chosen_by_auto.0);
        is_marked && kinds(list) == kinds(&Self::auto())
    }

    /// Reads `auto`, or names such as `gpu:1,cpu` with commas between them.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        match text.trim() {
            "auto" => Ok(Self::auto()),
            list => list.split(',').map(|name| name.trim().parse()).collect(),
        }
    }

    /// Whether this is a Vulkan device.
    pub fn is_gpu(&self) -> bool {
        matches!(self.kind, Kind::Gpu(_))
    }

    /// For the CPU: the most threads that a run uses. The default, 0, means all that the process
    /// may use.
    #[must_use]
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// For the CPU: the kernels to use, in place of the best that the processor can run.
    #[must_use]
    pub fn instruction_set(mut self, instruction_set: InstructionSet) -> Self {
        self.instruction_set = Some(instruction_set);
        self
    }

    /// The most elements that kernels move at a time: 1, 2, 4, 8 or 16. By default the target
    /// chooses. It is capped for wide types, and changes speed alone.
    #[must_use]
    pub fn vector_width(mut self, width: usize) -> Self {
        self.vector_width = Some(width);
        self
    }

    /// For a GPU: whether outputs are copied to the host, as they are by default. If not, they are
    /// [`Buffer`](crate::Buffer)s. Inputs may be of either kind.
    #[must_use]
    pub fn offload_copy(mut self, enabled: bool) -> Self {
        self.offload_copy = enabled;
        self
    }

    /// For a GPU: whether `f16` products use its matrix units, as they do by default.
    #[must_use]
    pub fn cooperative_matrices(mut self, enabled: bool) -> Self {
        self.cooperative_matrices = enabled;
        self
    }

    /// For a GPU: whether to time several tilings of each kernel and use the fastest. The winners
    /// are kept on disk for each device and driver, so a search is made once.
    #[must_use]
    pub fn tune(mut self, enabled: bool) -> Self {
        self.tune = enabled;
        self
    }

    /// For a GPU: the most bytes of weights that it takes. The rest of the model goes to the
    /// targets after it. The default is three quarters of its memory, or no limit if it is the only
    /// target.
    #[must_use]
    pub fn weight_budget(mut self, bytes: u64) -> Self {
        self.weight_budget = Some(bytes);
        self
    }
}

/// Reads `cpu`, `gpu`, `gpu:N` or `ref`.
impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let numbered = || Some(Self::gpu_at(name.strip_prefix("gpu:")?.parse().ok()?));
        match name {
            "cpu" => Ok(Self::cpu()),
            "gpu" => Ok(Self::gpu()),
            "ref" => Ok(Self::reference()),
            _ => numbered().ok_or_else(|| {
                error!(
                    InvalidInput,
                    "unknown target {name:?}; give auto, or a list of cpu, gpu, gpu:N and ref"
                )
            }),
        }
    }
}

/// Writes the name that [`FromStr`] reads.
impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::Cpu => formatter.pad("cpu"),
            Kind::Gpu(index) => formatter.pad(&format!("gpu:{index}")),
            Kind::Reference => formatter.pad("ref"),
        }
    }
}
