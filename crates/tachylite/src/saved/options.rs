//! The options of a saved model. Those at their defaults are left out, so a file needs a newer
//! release only if it uses something new.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tachylite_ir::Result;
use tachylite_target::Settings;

use crate::placement::Pins;
use crate::precision::PrecisionOptions;
use crate::{Calibration, Model, Options, Target};

const AUTO: &str = "auto";

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

type Ranges<Bound> = BTreeMap<u64, Vec<[Bound; 2]>>;

fn convert<Old: Copy, New>(ranges: &Ranges<Old>, bound: fn(Old) -> New) -> Ranges<New> {
    let layer = |channels: &[[Old; 2]]| channels.iter().map(|range| range.map(bound)).collect();
    ranges
        .iter()
        .map(|(&key, channels)| (key, layer(channels)))
        .collect()
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SavedOptions {
    #[serde(skip_serializing_if = "is_default")]
    targets: Vec<SavedTarget>,
    #[serde(skip_serializing_if = "is_default")]
    split_batch: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    precision: Option<String>,
    /// The bounds are the bits of `f32`s, since JSON has no infinity.
    #[serde(skip_serializing_if = "is_default")]
    calibration: Option<Ranges<u32>>,
    #[serde(skip_serializing_if = "is_default")]
    kept_nodes: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    dims: BTreeMap<String, usize>,
    #[serde(skip_serializing_if = "is_default")]
    pinned_nodes: BTreeMap<String, usize>,
    #[serde(skip_serializing_if = "is_default")]
    pinned_operators: BTreeMap<String, usize>,
    #[serde(skip_serializing_if = "is_default")]
    no_optimize: bool,
    #[serde(skip_serializing_if = "is_default")]
    disabled_passes: Vec<String>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SavedTarget {
    name: String,
    #[serde(skip_serializing_if = "is_default")]
    no_offload_copy: bool,
    #[serde(skip_serializing_if = "is_default")]
    no_cooperative_matrices: bool,
    #[serde(skip_serializing_if = "is_default")]
    tune: bool,
    #[serde(skip_serializing_if = "is_default")]
    weight_budget: Option<u64>,
}

impl SavedOptions {
    pub fn new(options: &Options, model: &Model) -> Self {
        let listed = options.get_targets();
        let mut targets = Vec::from_iter(listed.iter().map(SavedTarget::new));
        // Ids keep their meaning only in the list that they were given for.
        let uses_ids = !options.pins.is_empty() || model.highest_target_id().is_some();
        if !uses_ids && Target::is_auto(&listed) {
            targets.truncate(1);
            targets[0].name = AUTO.to_owned();
        }
        Self {
            targets,
            split_batch: options.batch_dim.clone(),
            ..Self::before_placement(options)
        }
    }

    /// All that optimised IR depends on.
    pub fn before_placement(options: &Options) -> Self {
        let Options {
            targets: _,
            batch_dim: _,
            autotune_progress: _,
            scalars_take_any_shape: _,
            numerics:
                PrecisionOptions {
                    precision,
                    calibration,
                    kept_nodes,
                },
            dims,
            pins,
            unoptimized,
            disabled_passes,
        } = options.clone();
        Self {
            precision: (!is_default(&precision)).then(|| precision.to_string()),
            calibration: calibration.map(|seen| convert(&seen.ranges, f32::to_bits)),
            kept_nodes,
            dims,
            pinned_nodes: pins.nodes,
            pinned_operators: pins.operators,
            no_optimize: unoptimized,
            disabled_passes,
            ..Self::default()
        }
    }

    pub fn restore(mut self) -> Result<Options> {
        // A pass that no longer exists needs no disabling.
        (self.disabled_passes).retain(|name| Options::passes().contains(&name.as_str()));
        let lists = self.targets.iter().map(SavedTarget::restore);
        let targets = lists.collect::<Result<Vec<_>>>()?.concat();
        let precision = self.precision.map(|name| name.parse()).transpose()?;
        Ok(Options {
            targets: (!targets.is_empty()).then_some(targets),
            batch_dim: self.split_batch,
            autotune_progress: None,
            scalars_take_any_shape: false,
            numerics: PrecisionOptions {
                precision: precision.unwrap_or_default(),
                calibration: self.calibration.map(|ranges| Calibration {
                    ranges: Arc::new(convert(&ranges, f32::from_bits)),
                }),
                kept_nodes: self.kept_nodes,
            },
            dims: self.dims,
            pins: Pins {
                nodes: self.pinned_nodes,
                operators: self.pinned_operators,
            },
            unoptimized: self.no_optimize,
            disabled_passes: self.disabled_passes,
        })
    }
}

impl SavedTarget {
    fn new(target: &Target) -> Self {
        let Target {
            name: _,
            chosen_by_auto: _,
            settings:
                Settings {
                    // These suit the machine, and the file may be opened on another.
                    threads: _,
                    instruction_set: _,
                    vector_width: _,
                    cooperative_matrices,
                    autotune,
                },
            offload_copy,
            weight_budget,
        } = *target;
        Self {
            name: target.to_string(),
            no_offload_copy: !offload_copy,
            no_cooperative_matrices: !cooperative_matrices,
            tune: autotune,
            weight_budget,
        }
    }

    /// More than one target, if it is `auto`.
    fn restore(&self) -> Result<Vec<Target>> {
        let configure = |target| Target {
            offload_copy: !self.no_offload_copy,
            settings: Settings {
                cooperative_matrices: !self.no_cooperative_matrices,
                autotune: self.tune,
                ..Settings::default()
            },
            weight_budget: self.weight_budget,
            ..target
        };
        let targets = Target::parse_list(&self.name)?;
        Ok(targets.into_iter().map(configure).collect())
    }
}
