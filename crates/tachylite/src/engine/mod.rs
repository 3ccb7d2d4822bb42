//! Just-in-time compilation: finds or compiles the plan whose guards hold for some inputs.
//!
//! Where a shape depends on computed data there is a graph break. The engine runs the stage up to it, and
//! then does the same for the rest of the model, with that stage's results as the inputs.

mod bisect;
mod calibration;
mod compile_pool;
mod compiler;
mod plan_cache;
mod stage_cache;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{Argument, Module, Result, Sizes, Source, Stage, TensorType, ensure, error};
use tachylite_target::Destination;

pub(crate) use self::calibration::Calibrator;
pub(crate) use self::compiler::{CompiledPlan, Compiler};
use self::plan_cache::{PlanCache, PlanKey};
use crate::arguments::{self, Placeholder};
use crate::decoder::PagedStep;
use crate::execute::{Context, Counters, RuntimeTensor};
use crate::log::timed;
use crate::state::{Pairing, Restored, StateRewrite};
use crate::{Port, background};

/// What is done to an optimised stage, for the way in which it is called.
#[derive(Clone, PartialEq)]
enum Rewrite {
    None,
    /// It takes and gives the tensors of a `State` in their stored form.
    State(Arc<Pairing>),
    /// It is a step of a decoder with a paged KV cache.
    Paged(PagedStep),
}

/// A source, and the plans that have been compiled from it for one list of targets. Clones share them.
#[derive(Clone)]
pub(crate) struct Engine {
    compiler: Arc<Compiler>,
    source: Arc<dyn Source>,
    inputs: Arc<[Port]>,
    cache: Arc<PlanCache>,
    optimized: Arc<Mutex<Vec<stage_cache::Optimized>>>,
    /// Held while compiling, so that threads that miss together make one plan.
    compiling: Arc<Mutex<()>>,
}

impl Engine {
    pub fn new(compiler: Compiler, source: Arc<dyn Source>, inputs: Arc<[Port]>) -> Self {
        Self {
            compiler: compiler.into(),
            source,
            inputs,
            cache: Arc::default(),
            optimized: Arc::default(),
            compiling: Arc::default(),
        }
    }

    /// An engine for another source of the same model, whose plans are listed with this one's.
    pub fn with_source(&self, source: Arc<dyn Source>, inputs: Arc<[Port]>) -> Self {
        Self {
            source,
            inputs,
            optimized: Arc::default(),
            ..self.clone()
        }
    }

    pub fn source(&self) -> &dyn Source {
        &*self.source
    }

    pub fn plans(&self) -> Vec<Arc<CompiledPlan>> {
        self.cache.plans()
    }

    pub fn has_device(&self) -> bool {
        self.compiler
            .targets
            .iter()
            .any(|target| target.is_device())
    }

    /// Compiles the first stage now, if the declared inputs are all that it depends on.
    pub fn compile_ahead(&self, counters: &Counters) -> Result<()> {
        let placeholders = self.inputs.iter().map(|port| Placeholder::new(port, None));
        let Some(placeholders) = placeholders.collect::<Option<Vec<_>>>() else {
            return Ok(());
        };
        match self.plan(
            &self.first_stage(None),
            &placeholders,
            &Context::new(counters),
        ) {
            Err(_) if placeholders.iter().any(|input| input.was_read.get()) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Runs the source. Paired inputs and outputs are in their stored form.
    pub fn run(
        &self,
        inputs: Vec<RuntimeTensor>,
        pairing: Option<&Arc<Pairing>>,
        destinations: &[Destination],
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        let (plan, sizes, inputs) = self.run_to_last_stage(inputs, pairing, context, |_| {})?;
        plan.block.run(inputs, &sizes, destinations, context)
    }

    pub fn prepare(
        &self,
        inputs: Vec<RuntimeTensor>,
        context: &Context<'_>,
    ) -> Result<Vec<Arc<CompiledPlan>>> {
        let mut plans: Vec<Arc<CompiledPlan>> = Vec::new();
        let (last, sizes, _) = self.run_to_last_stage(inputs, None, context, |plan| {
            if !plans.iter().any(|known| Arc::ptr_eq(known, plan)) {
                plans.push(plan.clone());
            }
        })?;
        last.block.bind(&sizes)?;
        Ok(plans)
    }

    /// The optimised first stage that serves the arguments, and its sizes for them.
    pub fn stage(&self, arguments: &[impl Argument]) -> Result<(Arc<Stage>, Sizes)> {
        if let Some(found) = self.find_optimized(arguments)? {
            return Ok(found);
        }
        arguments::check(&self.inputs, arguments)?;
        let _compiling = self.compiling.lock();
        self.optimize(&self.source, arguments)
    }

    /// The paged plan of a decoder, for the arguments that its model would take.
    pub fn paged_plan(
        &self,
        step: PagedStep,
        arguments: &[impl Argument],
        context: &Context<'_>,
    ) -> Result<(Arc<CompiledPlan>, Sizes)> {
        let (source, rewrite) = (self.source.clone(), Rewrite::Paged(step));
        self.plan(&PlanKey { source, rewrite }, arguments, context)
    }

    fn first_stage(&self, pairing: Option<&Arc<Pairing>>) -> PlanKey {
        PlanKey {
            source: self.source.clone(),
            rewrite: pairing.cloned().map_or(Rewrite::None, Rewrite::State),
        }
    }

    /// Runs every stage but the last, and gives that one with its sizes and inputs.
    fn run_to_last_stage(
        &self,
        mut inputs: Vec<RuntimeTensor>,
        pairing: Option<&Arc<Pairing>>,
        context: &Context<'_>,
        mut visit: impl FnMut(&Arc<CompiledPlan>),
    ) -> Result<(Arc<CompiledPlan>, Sizes, Vec<RuntimeTensor>)> {
        let mut key = self.first_stage(pairing);
        loop {
            let counters = context.counters;
            let arguments = inputs.iter().map(|input| input.as_argument(counters));
            let (plan, sizes) = self.plan(&key, &arguments.collect::<Vec<_>>(), context)?;
            visit(&plan);
            let Some(rest) = &plan.rest else {
                return Ok((plan, sizes, inputs));
            };
            let destinations = vec![Destination::Resident; plan.block.output_count()];
            inputs = plan.block.run(inputs, &sizes, &destinations, context)?;
            key.source = rest.clone();
        }
    }

    fn plan(
        &self,
        key: &PlanKey,
        arguments: &[impl Argument],
        context: &Context<'_>,
    ) -> Result<(Arc<CompiledPlan>, Sizes)> {
        let is_first = Arc::ptr_eq(&key.source, &self.source);
        let arguments = &match &key.rewrite {
            Rewrite::State(pairing) if is_first => Restored::all(arguments, Some(pairing)),
            _ => Restored::all(arguments, None),
        };
        if let Some(found) = self.cache.find(key, arguments)? {
            tracing::debug!("plan cache hit for ({})", types(arguments));
            return Ok(found);
        }
        tracing::debug!("plan cache miss for ({})", types(arguments));
        // A plan serves only arguments of the declared types, so a hit needs no other check.
        if is_first {
            arguments::check(&self.inputs, arguments)?;
        }
        let count = context.counters.plan_counter();
        let Some(cancellation) = context.background_wait() else {
            return self.compile(key, arguments, count);
        };
        let (engine, key) = (self.clone(), key.clone());
        background::run_on(cancellation, arguments, move |arguments| {
            engine.compile(&key, arguments, count)
        })
    }

    /// Compiles and counts a plan, unless another thread has made one meanwhile.
    fn compile(
        &self,
        key: &PlanKey,
        arguments: &[impl Argument],
        count: impl FnOnce(),
    ) -> Result<(Arc<CompiledPlan>, Sizes)> {
        let _compiling = self.compiling.lock();
        if let Some(found) = self.cache.find(key, arguments)? {
            return Ok(found);
        }
        let (stage, sizes) = self.optimize(&key.source, arguments)?;
        let (pipeline, is_last) = (self.compiler.pipeline, stage.rest.is_none());
        let rewrite = |module: &Module, hints: &mut Sizes| match &key.rewrite {
            Rewrite::None => Ok(None),
            Rewrite::State(pairing) => {
                let is_first = Arc::ptr_eq(&key.source, &self.source);
                let rewrite = StateRewrite {
                    pairing,
                    is_first,
                    is_last,
                };
                rewrite.apply(module, pipeline).map(Some)
            }
            Rewrite::Paged(step) => {
                ensure!(is_last, Unsupported, "a shape depends on computed data");
                step.apply(module, hints, pipeline).map(Some)
            }
        };
        let plan = Arc::new(compile_pool::install(|| {
            let has_cache = !matches!(key.rewrite, Rewrite::None);
            let stage = self.compiler.set_precision(&stage, has_cache)?;
            self.compiler.lower(&stage, rewrite, &self.cache.plans())
        })?);
        count();
        self.cache.insert(key, plan.clone());
        Ok((plan, sizes))
    }
}

fn types(arguments: &[impl Argument]) -> String {
    let types = arguments
        .iter()
        .map(|argument| TensorType::of(argument).to_string());
    Vec::from_iter(types).join(", ")
}

/// The stage of a source that serves the arguments, and its sizes for them.
fn specialize(source: &dyn Source, arguments: &[impl Argument]) -> Result<(Stage, Sizes)> {
    let erased = arguments.iter().map(|argument| argument as &dyn Argument);
    let stage = timed(
        || source.specialize(&erased.collect::<Vec<_>>()),
        |stage| {
            let (count, signature) = (stage.module.len(), &stage.signature);
            format!("specialised: {count} instructions for {signature}")
        },
    )?;
    let signature = &stage.signature;
    let sizes = (signature.bind(arguments)?)
        .ok_or_else(|| error!(Internal, "the plan for {signature} refuses its own inputs"))?;
    Ok((stage, sizes))
}
