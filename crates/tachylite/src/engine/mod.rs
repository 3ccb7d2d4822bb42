//! From inputs to a plan that serves them, stage after stage.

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
use tachylite_ir::{Argument, Result, Sizes, Source, Stage, TensorType, error};
use tachylite_target::Destination;

pub(crate) use self::calibration::Calibrator;
pub(crate) use self::compiler::{Compiled, Compiler};
use self::plan_cache::{PlanCache, Subject};
use crate::arguments::{self, Placeholder};
use crate::execute::{Context, Counters, RuntimeTensor};
use crate::log::timed;
use crate::state::{Carrying, Pairing, Restored};
use crate::{Port, background};

/// A source, and the plans that have been compiled from it for one list of targets. Clones share them.
#[derive(Clone)]
pub(crate) struct Engine {
    compiler: Arc<Compiler>,
    source: Arc<dyn Source>,
    inputs: Arc<[Port]>,
    cache: Arc<PlanCache>,
    optimized: Arc<Mutex<Vec<Arc<Stage>>>>,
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

    pub fn plans(&self) -> Vec<Arc<Compiled>> {
        self.cache.plans()
    }

    /// Compiles the first stage now, if the declared inputs are all that it depends on.
    pub fn compile_ahead(&self, counters: &Counters) -> Result<()> {
        let placeholders: Option<Vec<_>> = self.inputs.iter().map(Placeholder::new).collect();
        let Some(placeholders) = placeholders else {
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

    /// Runs the source. Paired inputs and outputs are in the form that they are kept in.
    pub fn run(
        &self,
        inputs: Vec<RuntimeTensor>,
        pairing: Option<&Arc<Pairing>>,
        destinations: &[Destination],
        context: &Context<'_>,
    ) -> Result<Vec<RuntimeTensor>> {
        let (plan, sizes, inputs) = self.reach_last_stage(inputs, pairing, context, |_| {})?;
        plan.block.run(inputs, &sizes, destinations, context)
    }

    pub fn prepare(
        &self,
        inputs: Vec<RuntimeTensor>,
        context: &Context<'_>,
    ) -> Result<Vec<Arc<Compiled>>> {
        let mut plans: Vec<Arc<Compiled>> = Vec::new();
        let (last, sizes, _) = self.reach_last_stage(inputs, None, context, |plan| {
            if !plans.iter().any(|known| Arc::ptr_eq(known, plan)) {
                plans.push(plan.clone());
            }
        })?;
        last.block.bind(&sizes)?;
        Ok(plans)
    }

    fn first_stage(&self, pairing: Option<&Arc<Pairing>>) -> Subject {
        Subject {
            source: self.source.clone(),
            pairing: pairing.cloned(),
        }
    }

    /// Runs every stage but the last, and gives that one with its sizes and inputs.
    fn reach_last_stage(
        &self,
        mut inputs: Vec<RuntimeTensor>,
        pairing: Option<&Arc<Pairing>>,
        context: &Context<'_>,
        mut visit: impl FnMut(&Arc<Compiled>),
    ) -> Result<(Arc<Compiled>, Sizes, Vec<RuntimeTensor>)> {
        let mut subject = self.first_stage(pairing);
        loop {
            let counters = context.counters;
            let arguments = inputs.iter().map(|input| input.as_argument(counters));
            let (plan, sizes) = self.plan(&subject, &arguments.collect::<Vec<_>>(), context)?;
            visit(&plan);
            let Some(rest) = &plan.rest else {
                return Ok((plan, sizes, inputs));
            };
            let destinations = vec![Destination::Resident; plan.block.output_count()];
            inputs = plan.block.run(inputs, &sizes, &destinations, context)?;
            subject.source = rest.clone();
        }
    }

    fn plan(
        &self,
        subject: &Subject,
        arguments: &[impl Argument],
        context: &Context<'_>,
    ) -> Result<(Arc<Compiled>, Sizes)> {
        let (source, pairing) = (&subject.source, subject.pairing.as_deref());
        let is_first = Arc::ptr_eq(source, &self.source);
        let arguments = &Restored::all(arguments, pairing.filter(|_| is_first));
        if let Some(found) = self.cache.find(subject, arguments)? {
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
            return self.compile(subject, arguments, count);
        };
        let (engine, subject) = (self.clone(), subject.clone());
        background::run_on(cancellation, arguments, move |arguments| {
            engine.compile(&subject, arguments, count)
        })
    }

    /// Compiles and counts a plan, unless another thread has made one meanwhile.
    fn compile(
        &self,
        subject: &Subject,
        arguments: &[impl Argument],
        count: impl FnOnce(),
    ) -> Result<(Arc<Compiled>, Sizes)> {
        let _compiling = self.compiling.lock();
        if let Some(found) = self.cache.find(subject, arguments)? {
            return Ok(found);
        }
        let (stage, sizes) = self.optimize(&subject.source, arguments)?;
        let carrying = subject.pairing.as_deref().map(|pairing| Carrying {
            pairing,
            is_first: Arc::ptr_eq(&subject.source, &self.source),
            is_last: stage.rest.is_none(),
        });
        let plan = Arc::new(compile_pool::install(|| {
            self.compiler.lower(&stage, carrying, &self.cache.plans())
        })?);
        count();
        self.cache.insert(subject, plan.clone());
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
