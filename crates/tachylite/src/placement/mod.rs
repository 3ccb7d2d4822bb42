//! Placement: graph partitioning among targets.
//!
//! Placement turns any module into one that holds only parameters, literals, control flow, host
//! kernels and `run_on_target` regions, which is the form that a user can write by hand.
//!
//! | step | what it does |
//! |---|---|
//! | [`isolate`] | before the module is optimised, wraps pinned instructions in regions |
//! | [`graph`] | inlines the user's regions, and records each instruction's constraint |
//! | [`assign`] | gives each instruction a target: by pin, by hand, or the first that can take it |
//! | [`partition`] | groups instructions into as few regions as their dependencies allow |
//! | [`small_regions`] | moves to the host the regions that are not worth the copies to a device |
//! | [`emit`] | builds the regions' modules, and places the bodies of control flow in turn |

mod assign;
mod emit;
mod graph;
mod isolate;
mod partition;
mod pins;
mod small_regions;
mod weights;

use tachylite_ir::{Module, Result, Sizes};

use self::graph::Graph;
pub(crate) use self::isolate::isolate_pins;
use self::partition::Partition;
pub(crate) use self::pins::Pins;
pub(crate) use self::weights::WeightUsage;
use crate::open_target::OpenTarget;
use crate::{Fallback, Region};

/// A placed module, with the report of its regions and fallbacks.
pub(crate) struct Placement {
    pub module: Module,
    pub regions: Vec<Region>,
    pub fallbacks: Vec<Fallback>,
    /// The weights that this module puts on each target.
    pub weights: WeightUsage,
}

/// Places one module and those nested in it.
pub(crate) struct Placer<'a> {
    targets: &'a [OpenTarget],
    pins: &'a Pins,
    hints: &'a Sizes,
    /// The weights on each target, those of other plans included.
    committed: WeightUsage,
    /// For each target, whether its budget has run out. What follows then goes elsewhere, weights or
    /// no weights, so that a model is cut once.
    is_full: Vec<bool>,
    regions: Vec<Region>,
    fallbacks: Vec<Fallback>,
    weights: WeightUsage,
}

impl<'a> Placer<'a> {
    pub fn new(
        targets: &'a [OpenTarget],
        pins: &'a Pins,
        hints: &'a Sizes,
        resident: impl Iterator<Item = &'a WeightUsage>,
    ) -> Self {
        let mut committed = WeightUsage::new(targets.len());
        resident.for_each(|weights| committed.merge(weights));
        Self {
            targets,
            pins,
            hints,
            committed,
            is_full: vec![false; targets.len()],
            regions: Vec::new(),
            fallbacks: Vec::new(),
            weights: WeightUsage::new(targets.len()),
        }
    }

    pub fn place(mut self, module: &Module) -> Result<Placement> {
        Ok(Placement {
            module: self.place_module(module, None)?,
            regions: self.regions,
            fallbacks: self.fallbacks,
            weights: self.weights,
        })
    }

    /// `enclosing` is the target of the user's region that the module is nested in, if there is one.
    fn place_module(&mut self, module: &Module, enclosing: Option<usize>) -> Result<Module> {
        let graph = Graph::new(module, enclosing, self.pins)?;
        let mut assignments = self.assign(&graph)?;
        self.keep_small_regions_on_host(&graph, &mut assignments);
        self.emit(&graph, &assignments, &Partition::new(&graph, &assignments))
    }
}
