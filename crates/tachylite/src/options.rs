//! How a session compiles its model.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tachylite_ir::Result;
use tachylite_passes::Pipeline;
use tachylite_target::AutotuneProgress;

use crate::placement::Pins;
use crate::precision::PrecisionOptions;
use crate::{Calibration, Precision, Target};

/// The settings of a [`Session`](crate::Session), which checks them when it is made.
///
/// ```
/// use tachylite::{Model, Options, Session, Target};
///
/// let options = Options::new()
///     .targets([Target::cpu(), Target::reference()])
///     .dim("batch", 8)
///     .pin_node("relu", 1);
/// let session = Session::new(Model::load("examples/dense.onnx")?, &options)?;
/// assert_eq!(session.plans()[0].regions().len(), 2);
/// # Ok::<(), tachylite::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) targets: Option<Vec<Target>>,
    pub(crate) numerics: PrecisionOptions,
    pub(crate) dims: BTreeMap<String, usize>,
    pub(crate) pins: Pins,
    pub(crate) batch_dim: Option<String>,
    pub(crate) autotune_progress: Option<AutotuneProgress>,
    pub(crate) unoptimized: bool,
    pub(crate) disabled_passes: Vec<String>,
    /// onnxruntime takes an input with no axes for one whose axes are not declared, and files rely on it.
    pub(crate) scalars_take_any_shape: bool,
}

impl Options {
    /// The defaults: [`Target::auto`], the model's own precision, and every optimisation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where to run, in order of preference. A target's id is its position here.
    #[must_use]
    pub fn targets(mut self, targets: impl IntoIterator<Item = Target>) -> Self {
        self.targets = Some(targets.into_iter().collect());
        self
    }

    /// The number format to compute in.
    #[must_use]
    pub fn precision(mut self, precision: Precision) -> Self {
        self.numerics.precision = precision;
        self
    }

    /// Lets [`Precision::Int8`] quantise activations as well as weights. Other precisions ignore it.
    #[must_use]
    pub fn calibration(mut self, calibration: Calibration) -> Self {
        self.numerics.calibration = Some(calibration);
        self
    }

    /// Leaves the node of this name in the model's own types, whatever the precision.
    /// [`Session::layer_errors`](crate::Session::layer_errors) finds the nodes that need this.
    #[must_use]
    pub fn keep_precision(mut self, name: impl Into<String>) -> Self {
        self.numerics.kept_nodes.insert(name.into());
        self
    }

    /// Compiles for one size of a named axis, and refuses inputs of any other.
    #[must_use]
    pub fn dim(mut self, name: impl Into<String>, size: usize) -> Self {
        self.dims.insert(name.into(), size);
        self
    }

    /// Runs the node of this name on one target, overriding placement. Optimisation does not
    /// merge it with nodes that are pinned differently, or not at all.
    #[must_use]
    pub fn pin_node(mut self, name: impl Into<String>, target_id: usize) -> Self {
        self.pins.nodes.insert(name.into(), target_id);
        self
    }

    /// Pins every node with this operator, such as `Conv`, that is not pinned by name.
    #[must_use]
    pub fn pin_operator(mut self, operator: impl Into<String>, target_id: usize) -> Self {
        self.pins.operators.insert(operator.into(), target_id);
        self
    }

    /// Gives each listed GPU a copy of the model and an equal share of every batch. With one GPU
    /// or none, a batch stays whole.
    ///
    /// `dim` names the batch. It must be the first axis of the inputs that have it, and of all
    /// outputs, and the model must treat its rows independently.
    #[must_use]
    pub fn split_batch(mut self, dim: impl Into<String>) -> Self {
        self.batch_dim = Some(dim.into());
        self
    }

    /// Sets a callback for the progress of [autotuning](Target::tune). It takes the number of trials
    /// done, and their total.
    #[must_use]
    pub fn on_tuning_progress(
        mut self,
        report: impl Fn(usize, usize) + Send + Sync + 'static,
    ) -> Self {
        self.autotune_progress = Some(AutotuneProgress(Arc::new(report)));
        self
    }

    /// Whether to run the optional passes, as is the default. Turning them off helps to
    /// find a wrong one.
    #[must_use]
    pub fn optimize(mut self, enabled: bool) -> Self {
        self.unoptimized = !enabled;
        self
    }

    /// Skips one of the optional [`passes`](Self::passes).
    #[must_use]
    pub fn disable_pass(mut self, name: impl Into<String>) -> Self {
        self.disabled_passes.push(name.into());
        self
    }

    /// The [targets](Self::targets), which by default are those of [`Target::auto`].
    pub fn get_targets(&self) -> Vec<Target> {
        self.targets.clone().unwrap_or_else(Target::auto)
    }

    /// The [precision](Self::precision).
    pub fn get_precision(&self) -> Precision {
        self.numerics.precision
    }

    /// The name and size of each [dim](Self::dim) that is fixed.
    pub fn get_dims(&self) -> impl Iterator<Item = (&str, usize)> {
        self.dims.iter().map(|(name, size)| (name.as_str(), *size))
    }

    /// The names of the optional passes, which may change between releases.
    pub fn passes() -> Vec<&'static str> {
        Pipeline::names().to_vec()
    }

    pub(crate) fn pinned_names(&self) -> BTreeSet<String> {
        self.dims.keys().cloned().collect()
    }

    /// The names of the optional passes that do not run.
    pub(crate) fn skipped_passes(&self) -> Vec<&str> {
        let all = Pipeline::names().iter().copied();
        let disabled = self.disabled_passes.iter().map(String::as_str);
        all.filter(|_| self.unoptimized).chain(disabled).collect()
    }

    pub(crate) fn pipeline(&self) -> Result<Pipeline> {
        Pipeline::without_all(&self.skipped_passes())
    }
}
