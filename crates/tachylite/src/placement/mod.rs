//! Deciding where each instruction runs.
//!
//! Placement turns any module into one that holds only parameters, literals, control flow and
//! `run_on_target` regions, which is the form that a user can write by hand.
//!
//! | step | what it does |
//! |---|---|
//! | [`isolate`] | before the module is optimised, puts regions around what is pinned |
//! | [`graph`] | inlines the user's regions, remembering whose each instruction was |
//! | [`assign`] | gives each instruction a target: by pin, by hand, or the first that can take it |
//! | [`partition`] | gathers instructions into as few regions as their dependencies allow |
//! | [`small_regions`] | takes back from a GPU the regions that are not worth the trip |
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
pub(crate) use self::weights::Weights;
use crate::open_target::OpenTarget;
use crate::{Fallback, Region};

/// A placed module, and the account of it.
pub(crate) struct Placement {
    pub module: Module,
    pub regions: Vec<Region>,
    pub fallbacks: Vec<Fallback>,
    /// The weights that this module puts on each target.
    pub weights: Weights,
}

/// Places one module and those nested in it.
pub(crate) struct Placer<'a> {
    targets: &'a [OpenTarget],
    pins: &'a Pins,
    hints: &'a Sizes,
    /// The weights on each target, those of other plans included.
    committed: Weights,
    /// For each target, whether its budget has run out. What follows then goes elsewhere, weights or
    /// no weights, so that a model is cut once.
    is_full: Vec<bool>,
    regions: Vec<Region>,
    fallbacks: Vec<Fallback>,
    weights: Weights,
}

impl<'a> Placer<'a> {
    pub fn new(
        targets: &'a [OpenTarget],
        pins: &'a Pins,
        hints: &'a Sizes,
        resident: impl Iterator<Item = &'a Weights>,
    ) -> Self {
        let mut committed = Weights::new(targets.len());
        resident.for_each(|weights| committed.merge(weights));
        Self {
            targets,
            pins,
            hints,
            committed,
            is_full: vec![false; targets.len()],
            regions: Vec::new(),
            fallbacks: Vec::new(),
            weights: Weights::new(targets.len()),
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

    /// `home` is the target of the user's region that the module is nested in, if there is one.
    fn place_module(&mut self, module: &Module, home: Option<usize>) -> Result<Module> {
        let graph = Graph::new(module, home, self.pins)?;
        let mut choices = self.assign(&graph)?;
        self.keep_small_regions_on_host(&graph, &mut choices);
        self.emit(&graph, &choices, &Partition::new(&graph, &choices))
    }
}
