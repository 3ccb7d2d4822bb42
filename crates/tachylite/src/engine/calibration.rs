//! Calibration for post-training quantisation, and the sensitivity of each layer to its precision.
//!
//! These compile plans of their own, which share the session's packed weights and are then dropped.

use std::sync::Arc;

use tachylite_ir::{Module, Origin, Result, Sizes, Source, Stage, Tensor, ensure};
use tachylite_passes::{Ranges, Scope, contractions, observe_ranges};

use super::compiler::with_module;
use super::{CompiledPlan, Engine, compile_pool, specialize};
use crate::compare::deviation;
use crate::{Calibration, LayerError, arguments};

/// A plan that gives the ranges of its layers' inputs after its own outputs.
struct Observer {
    source: Arc<dyn Source>,
    plan: CompiledPlan,
    layers: Vec<u64>,
}

/// Gathers a [`Calibration`], one sample at a time.
pub(crate) struct Calibrator<'a> {
    engine: &'a Engine,
    observers: Vec<Observer>,
    ranges: Ranges,
}

impl<'a> Calibrator<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self {
            engine,
            observers: Vec::new(),
            ranges: Ranges::new(),
        }
    }

    pub fn add(&mut self, mut inputs: Vec<Tensor>) -> Result<()> {
        arguments::check(&self.engine.inputs, &inputs)?;
        let mut next = Some(self.engine.source.clone());
        while let Some(source) = next {
            let (position, sizes) = self.observer_for(source, &inputs)?;
            let Observer { plan, layers, .. } = &self.observers[position];
            inputs = plan.evaluate(&inputs, &sizes)?;
            let observed = inputs.split_off(inputs.len() - 2 * layers.len());
            for (&key, [lowest, highest]) in layers.iter().zip(observed.as_chunks().0) {
                let ranges = self.ranges.entry(key).or_default();
                widen(ranges, lowest.as_slice()?, highest.as_slice()?)?;
            }
            next = plan.rest.clone();
        }
        Ok(())
    }

    pub fn finish(self) -> Calibration {
        let ranges = Arc::new(self.ranges);
        Calibration { ranges }
    }

    /// The position of an observer that serves the inputs, and its sizes for them.
    fn observer_for(
        &mut self,
        source: Arc<dyn Source>,
        inputs: &[Tensor],
    ) -> Result<(usize, Sizes)> {
        for (position, observer) in self.observers.iter().enumerate() {
            if Arc::ptr_eq(&observer.source, &source)
                && let Some(sizes) = observer.plan.signature.bind(inputs)?
            {
                return Ok((position, sizes));
            }
        }
        let (stage, sizes) = specialize(&*source, inputs)?;
        let optimized = self.engine.compiler.run_passes(&stage.module, true)?;
        let (module, layers) = observe_ranges(&optimized)?;
        let plan = self.engine.build(&stage, module)?;
        self.observers.push(Observer {
            source,
            plan,
            layers,
        });
        Ok((self.observers.len() - 1, sizes))
    }
}

/// Makes each channel's range, which always holds 0, take in what one sample gave.
fn widen(ranges: &mut Vec<[f32; 2]>, lowest: &[f32], highest: &[f32]) -> Result<()> {
    ranges.resize(ranges.len().max(lowest.len()), [0.0; 2]);
    for (range, (&low, &high)) in ranges.iter_mut().zip(lowest.iter().zip(highest)) {
        // An empty input has these the other way round, and passes.
        ensure!(
            low > f32::NEG_INFINITY && high < f32::INFINITY,
            InvalidInput,
            "an infinity or NaN reaches one of the model's layers"
        );
        *range = [range[0].min(low), range[1].max(high)];
    }
    Ok(())
}

impl Engine {
    /// Converts one layer at a time, and compares its stage's results with those of no conversion.
    pub fn layer_errors(&self, mut inputs: Vec<Tensor>) -> Result<Vec<LayerError>> {
        arguments::check(&self.inputs, &inputs)?;
        let (compiler, numerics) = (&self.compiler, &self.compiler.numerics);
        let mut errors = Vec::new();
        let mut next = Some(self.source.clone());
        while let Some(source) = next {
            let (stage, sizes) = specialize(&*source, &inputs)?;
            let module = compiler.run_passes(&stage.module, numerics.quantizes())?;
            // While this plan lives, each trial has only its own layer's weights to pack.
            let baseline = self.build(&stage, module.clone())?;
            let expected = baseline.evaluate(&inputs, &sizes)?;
            let usage = compiler.usage(&stage, false);
            let unconverted = numerics.convert(&module, Scope::Nothing, usage)?;
            for layer in contractions(&module) {
                let text = |part: fn(&Origin) -> &str| layer.origin.as_ref().map_or("", part);
                let (operator, name) = (text(|it| &it.operator), text(|it| &it.name));
                let trial = numerics.convert(&module, Scope::Only(layer), usage)?;
                if trial == unconverted || numerics.kept_nodes.contains(name) {
                    continue;
                }
                let actual = self.build(&stage, trial)?.evaluate(&inputs, &sizes)?;
                errors.push(LayerError {
                    operator: operator.to_owned(),
                    name: name.to_owned(),
                    error: largest_change(&actual, &expected),
                });
            }
            (next, inputs) = (stage.rest, expected);
        }
        errors.sort_by(|left, right| right.error.total_cmp(&left.error));
        Ok(errors)
    }

    /// A plan for a stage, from a module that needs no more optimising.
    fn build(&self, stage: &Stage, module: Module) -> Result<CompiledPlan> {
        let stage = with_module(stage, module);
        compile_pool::install(|| self.compiler.lower(&stage, |_, _| Ok(None), &[]))
    }
}

fn largest_change(actual: &[Tensor], expected: &[Tensor]) -> f64 {
    let floats = (actual.iter().zip(expected)).filter(|(actual, _)| actual.dtype().is_float());
    let change = |(actual, expected)| deviation(actual, expected).map(|found| found.norm);
    let changes = floats.map(|pair| change(pair).unwrap_or(f64::INFINITY));
    changes.fold(0.0, f64::max)
}
