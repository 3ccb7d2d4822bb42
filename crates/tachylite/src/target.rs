//! The targets that a user can ask for.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use tachylite_ir::{Error, Result, bail};
use tachylite_target::{Backend, Settings};

use crate::registry::{self, BACKENDS};
use crate::{InstructionSet, devices};

/// A processor or a device to run a model on, with its settings. Nothing is opened until a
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
    pub(crate) name: TargetName,
    pub(crate) chosen_by_auto: IgnoredByEq,
    /// What the backend applies.
    pub(crate) settings: Settings,
    pub(crate) offload_copy: bool,
    pub(crate) weight_budget: Option<u64>,
}

/// A backend and one of its devices, as in `gpu:1`.
#[derive(Clone, Copy)]
pub(crate) struct TargetName {
    pub backend: &'static dyn Backend,
    pub device_index: usize,
}

impl PartialEq for TargetName {
    fn eq(&self, other: &Self) -> bool {
        (self.backend.name(), self.device_index) == (other.backend.name(), other.device_index)
    }
}

impl Eq for TargetName {}

impl fmt::Debug for TargetName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.backend.name())?;
        match self.backend.has_devices() {
            true => write!(formatter, ":{}", self.device_index),
            false => Ok(()),
        }
    }
}

/// A flag that comparisons of targets disregard.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct IgnoredByEq(bool);

impl PartialEq for IgnoredByEq {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Target {
    pub(crate) fn new(backend: &'static dyn Backend, device_index: usize) -> Self {
        Self {
            name: TargetName {
                backend,
                device_index,
            },
            chosen_by_auto: IgnoredByEq(false),
            settings: Settings::default(),
            offload_copy: true,
            weight_budget: None,
        }
    }

    /// The CPU. An operator that it has no kernel for runs on the reference evaluator, and is
    /// [reported](crate::Plan::fallbacks).
    pub fn cpu() -> Self {
        Self::new(registry::CPU, 0)
    }

    /// The best Vulkan device, which is a software one if there is no other.
    pub fn gpu() -> Self {
        Self::gpu_at(0)
    }

    /// The Vulkan device at this position in [`gpus`](crate::gpus).
    ///
    /// Each time a list of targets names one GPU, it gets a logical device of its own. The first
    /// mention in every session uses the same logical device, as does the second, and so on. So
    /// sessions can exchange [`Buffer`](crate::Buffer)s.
    pub fn gpu_at(index: usize) -> Self {
        Self::new(registry::GPU, index)
    }

    /// The reference evaluator, which is slow and runs every operator just as it is written.
    pub fn reference() -> Self {
        Self::new(registry::REFERENCE, 0)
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
        let lists = devices().into_iter();
        let mut devices = lists.flat_map(|list| list.devices.unwrap_or_default());
        let best = devices.find(|device| !device.is_software && device.unusable.is_none());
        let mark = |target| Self {
            chosen_by_auto: IgnoredByEq(true),
            ..target
        };
        let best = best.map(|device| device.target);
        best.into_iter().chain([Self::cpu()]).map(mark).collect()
    }

    /// Whether a list is what [`Target::auto`] gave, with any settings.
    pub(crate) fn is_auto(list: &[Self]) -> bool {
        let names = |list: &[Self]| Vec::from_iter(list.iter().map(|target| target.name));
        let is_marked = !list.is_empty() && list.iter().all(|target| target.chosen_by_auto.0);
        is_marked && names(list) == names(&Self::auto())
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
        self.name.backend.name() == registry::GPU.name()
    }

    /// Whether it has memory of its own, as a GPU does, and so can hold [`Buffer`](crate::Buffer)s.
    pub fn is_device(&self) -> bool {
        self.name.backend.has_devices()
    }

    /// For the CPU: the most threads that a run uses. The default, 0, means all that the process
    /// may use.
    #[must_use]
    pub fn threads(mut self, threads: usize) -> Self {
        self.settings.threads = NonZeroUsize::new(threads);
        self
    }

    /// For the CPU: the instruction set to use, instead of the best that the processor has.
    #[must_use]
    pub fn instruction_set(mut self, instruction_set: InstructionSet) -> Self {
        self.settings.instruction_set = Some(instruction_set.name());
        self
    }

    /// The most elements that kernels move at a time: 1, 2, 4, 8 or 16. By default the target
    /// chooses. It is capped for wide types, and affects only speed.
    #[must_use]
    pub fn vector_width(mut self, width: usize) -> Self {
        self.settings.vector_width = Some(width);
        self
    }

    /// For a GPU: whether outputs are copied to the host, as they are by default. If not, they are
    /// [`Buffer`](crate::Buffer)s. Inputs may be of either kind.
    #[must_use]
    pub fn offload_copy(mut self, enabled: bool) -> Self {
        self.offload_copy = enabled;
        self
    }

    /// For a GPU: whether `f16` matmuls use its matrix units, as they do by default.
    #[must_use]
    pub fn cooperative_matrices(mut self, enabled: bool) -> Self {
        self.settings.cooperative_matrices = enabled;
        self
    }

    /// For a GPU: whether to autotune, which times several tilings of each kernel and uses the
    /// fastest. The results are cached on disk for each device and driver.
    #[must_use]
    pub fn tune(mut self, enabled: bool) -> Self {
        self.settings.autotune = enabled;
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

/// Reads a name such as `cpu`, `gpu`, `gpu:N` or `ref`.
impl FromStr for Target {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let parse = |&backend: &&'static dyn Backend| {
            let device_index = match name.strip_prefix(backend.name())? {
                "" => 0,
                suffix if backend.has_devices() => suffix.strip_prefix(':')?.parse().ok()?,
                _ => return None,
            };
            Some(Self::new(backend, device_index))
        };
        if let Some(target) = BACKENDS.iter().find_map(parse) {
            return Ok(target);
        }
        let mut forms = Vec::new();
        for backend in BACKENDS {
            forms.push(backend.name().to_owned());
            forms.extend((backend.has_devices()).then(|| format!("{}:N", backend.name())));
        }
        let last = forms.pop().unwrap_or_default();
        bail!(
            InvalidInput,
            "unknown target {name:?}; give auto, or a list of {} and {last}",
            forms.join(", ")
        )
    }
}

/// Writes the name that [`FromStr`] reads.
impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{:?}", self.name))
    }
}
