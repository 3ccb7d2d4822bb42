//! The compile pipeline for one stage: optimise, set the precision, place, lower.

use std::borrow::Cow;
use std::sync::Arc;

use tachylite_frontend::{decompose_recurrent, has_recurrent};
use tachylite_ir::{
    Instruction, Module, Op, Result, Signature, Sizes, Source, Stage, Tensor, TensorType,
};
use tachylite_passes::{Pipeline, quantize_tables, simplify};
use tachylite_target::Data;

use crate::execute::{Block, Context, Counters, RuntimeTensor};
use crate::log::timed;
use crate::open_target::OpenTarget;
use crate::placement::{Pins, Placement, Placer, WeightUsage, isolate_pins};
use crate::precision::{PrecisionOptions, Usage};
use crate::{Fallback, Region};

/// What is the same for every plan of an engine.
pub(crate) struct Compiler {
    pub targets: Vec<OpenTarget>,
    pub pipeline: Pipeline,
    pub numerics: PrecisionOptions,
    pub pins: Pins,
}

/// A plan, with the report of its placement.
pub(crate) struct CompiledPlan {
    pub signature: Signature,
    /// The model after the graph break, if the stage ends at one.
    pub rest: Option<Arc<dyn Source>>,
    pub block: Block,
    /// The placed module, with its regions as their targets lowered them.
    pub module: Module,
    pub targets: Vec<OpenTarget>,
    pub regions: Vec<Region>,
    pub fallbacks: Vec<Fallback>,
    weights: WeightUsage,
}

impl CompiledPlan {
    /// The position among the targets of the one that computes an output.
    pub fn target_id_of(&self, output: usize) -> Option<usize> {
        let member = &self.module[self.module.outputs()[output]];
        match self.module[*member.inputs.first()?].op {
            Op::RunOnTarget { target_id, .. } => Some(target_id),
            _ => None,
        }
    }

    /// A run that a session does not count, with inputs and outputs on the host.
    pub fn evaluate(&self, inputs: &[Tensor], sizes: &Sizes) -> Result<Vec<Tensor>> {
        let counters = Counters::default();
        let inputs = inputs
            .iter()
            .cloned()
            .map(Data::Host)
            .map(RuntimeTensor::new);
        let results = (self.block).run(inputs.collect(), sizes, &[], &Context::new(&counters))?;
        let to_tensor = |result: RuntimeTensor| result.into_tensor(&counters);
        results.into_iter().map(to_tensor).collect()
    }
}

impl Compiler {
    /// Compiles a stage by itself.
    pub fn compile(&self, stage: Stage) -> Result<CompiledPlan> {
        let stage = self.set_precision(&self.optimize(stage)?, false)?;
        self.lower(&stage, |_, _| Ok(None), &[])
    }

    /// The part of compiling that is the same for all targets, unless it [decomposes](Self::decomposes).
    pub fn optimize(&self, stage: Stage) -> Result<Stage> {
        let optimize = || self.run_passes(&stage.module, self.numerics.quantizes());
        let module = timed(optimize, |module| {
            format!("optimised: {} instructions", module.len())
        })?;
        Ok(Stage { module, ..stage })
    }

    /// Converts an optimised stage to the precision of the options, as suits the targets.
    pub fn set_precision(&self, stage: &Stage, has_cache: bool) -> Result<Stage> {
        let usage = self.usage(stage, has_cache);
        let module = (self.numerics).convert(&stage.module, self.numerics.scope(), usage)?;
        Ok(with_module(stage, module))
    }

    pub fn usage<'a>(&'a self, stage: &'a Stage, has_cache: bool) -> Usage<'a> {
        Usage {
            targets: &self.targets,
            hints: &stage.hints,
            has_cache,
        }
    }

    /// Optimises a module in its own types. Quantising needs each layer's weights as one constant, so
    /// a module is simplified for it even if that pass is off.
    pub fn run_passes(&self, module: &Module, to_quantize: bool) -> Result<Module> {
        let unwanted = |layer: &Instruction, inputs: &[&TensorType]| self.lacks(layer, inputs);
        let module = &*match self.decomposes(module) {
            true => Cow::Owned(decompose_recurrent(module, &unwanted)?),
            false => Cow::Borrowed(module),
        };
        let module = match self.pins.is_empty() {
            true => self.pipeline.optimize(module)?,
            false => self.pipeline.optimize(&isolate_pins(module, &self.pins)?)?,
        };
        match to_quantize && !self.pipeline.runs("simplify") {
            true => simplify(&module),
            false => Ok(module),
        }
    }

    /// Whether optimising turns a recurrent layer of the module into a loop, and so depends on the targets.
    pub fn decomposes(&self, module: &Module) -> bool {
        has_recurrent(module, &|layer, inputs| self.lacks(layer, inputs))
    }

    /// Whether the target that is offered an instruction first has no kernel for it.
    fn lacks(&self, instruction: &Instruction, inputs: &[&TensorType]) -> bool {
        let pin = (instruction.origin.as_ref()).and_then(|origin| self.pins.target_of(origin));
        (self.targets[pin.unwrap_or(0)].supports(&instruction.op, inputs)).is_err()
    }

    /// The last part: places a stage, and has each target lower its regions. The
    /// `rewrite` may replace the module first, and add hints for the symbols that it brings. The weights of
    /// `others` count towards each device's budget.
    pub fn lower(
        &self,
        stage: &Stage,
        rewrite: impl FnOnce(&Module, &mut Sizes) -> Result<Option<Module>>,
        others: &[Arc<CompiledPlan>],
    ) -> Result<CompiledPlan> {
        let mut module = Cow::Borrowed(&stage.module);
        // A device would copy a whole table, where the CPU reads the rows in use from the file.
        if self.numerics.quantizes() && self.targets.first().is_some_and(OpenTarget::is_device) {
            module = Cow::Owned(quantize_tables(&module, self.numerics.scope())?);
        }
        let mut hints = stage.hints.clone();
        if let Some(rewritten) = rewrite(&module, &mut hints)? {
            module = Cow::Owned(rewritten);
        }
        let resident = others.iter().map(|other| &other.weights);
        let placer = Placer::new(&self.targets, &self.pins, &hints, resident);
        let Placement {
            module,
            regions,
            fallbacks,
            weights,
        } = timed(|| placer.place(&module), |_| "placed")?;
        for region in &regions {
            tracing::debug!("region {region}");
        }
        for fallback in &fallbacks {
            tracing::info!("{fallback}");
        }
        let (block, module) = Block::compile(&module, &self.targets, &hints)?;
        Ok(CompiledPlan {
            signature: stage.signature.clone(),
            rest: stage.rest.clone(),
            block,
            module,
            targets: self.targets.clone(),
            regions,
            fallbacks,
            weights,
        })
    }
}

/// A stage like another, but for its module.
pub(super) fn with_module(stage: &Stage, module: Module) -> Stage {
    Stage {
        module,
        signature: stage.signature.clone(),
        hints: stage.hints.clone(),
        rest: stage.rest.clone(),
    }
}
