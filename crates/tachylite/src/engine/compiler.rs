//! One stage, from its IR to something that runs: optimise, set the precision, place, lower.

use std::sync::Arc;

use tachylite_ir::{Module, Result, Signature, Source, Stage};
use tachylite_passes::{Pipeline, convert_to_f16};

use crate::execute::Block;
use crate::placement::{Pins, Placement, Placer, Weights, fence_pins};
use crate::site::Site;
use crate::state::Carrying;
use crate::{Fallback, Precision, Region};

/// What is the same for every plan of an engine.
pub(crate) struct Compiler {
    pub sites: Vec<Site>,
    pub pipeline: Pipeline,
    pub precision: Precision,
    pub pins: Pins,
}

/// A plan, and what there is to report of it.
pub(crate) struct Compiled {
    pub signature: Signature,
    pub rest: Option<Arc<dyn Source>>,
    pub block: Block,
    /// The program as regions, each as its target lowered it.
    pub module: Module,
    pub sites: Vec<Site>,
    pub regions: Vec<Region>,
    pub fallbacks: Vec<Fallback>,
    weights: Weights,
}

impl Compiler {
    /// Compiles a stage. The weights of `others` count towards each device's budget.
    pub fn compile(
        &self,
        stage: Stage,
        carrying: Option<Carrying<'_>>,
        others: &[Arc<Compiled>],
    ) -> Result<Compiled> {
        self.lower(&self.optimize(stage)?, carrying, others)
    }

    /// The half of compiling that knows no target.
    pub fn optimize(&self, stage: Stage) -> Result<Stage> {
        let _span = tracing::debug_span!("optimize", signature = %stage.signature).entered();
        let mut module = match self.pins.is_empty() {
            true => self.pipeline.optimize(&stage.module)?,
            false => self
                .pipeline
                .optimize(&fence_pins(&stage.module, &self.pins)?)?,
        };
        if self.precision == Precision::F16 {
            module = convert_to_f16(&module)?;
        }
        Ok(Stage { module, ..stage })
    }

    /// The other half: places an optimised stage, and has each target lower its regions.
    pub fn lower(
        &self,
        stage: &Stage,
        carrying: Option<Carrying<'_>>,
        others: &[Arc<Compiled>],
    ) -> Result<Compiled> {
        let _span = tracing::debug_span!("lower", signature = %stage.signature).entered();
        let rewritten = carrying
            .map(|carrying| carrying.rewrite(&stage.module))
            .transpose()?;
        let resident = others.iter().map(|other| &other.weights);
        let placer = Placer::new(&self.sites, &self.pins, &stage.hints, resident);
        let Placement {
            module,
            regions,
            fallbacks,
            weights,
        } = placer.place(rewritten.as_ref().unwrap_or(&stage.module))?;
        for fallback in &fallbacks {
            tracing::info!("{fallback}");
        }
        let (block, module) = Block::compile(&module, &self.sites, &stage.hints)?;
        Ok(Compiled {
            signature: stage.signature.clone(),
            rest: stage.rest.clone(),
            block,
            module,
            sites: self.sites.clone(),
            regions,
            fallbacks,
            weights,
        })
    }
}
