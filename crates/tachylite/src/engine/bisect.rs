//! Bisection for the first instruction whose result differs from the reference evaluator's.
//!
//! Making every value an output would prevent the fusions that are most likely to be at fault. So
//! the model is cut after one instruction, with the values that cross the cut as its outputs, and
//! the cut is moved by bisection.

use tachylite_ir::{Module, Op, Result, Sizes, Stage, Tensor, Type, ValueId};
use tachylite_passes::Pipeline;

use super::{Compiler, Engine, compile_pool, specialize};
use crate::placement::Pins;
use crate::precision::PrecisionOptions;
use crate::{Fault, Options, Target, open_target};

/// Whether an actual tensor is close enough to the expected one.
type Comparison<'a> = &'a dyn Fn(&Tensor, &Tensor) -> bool;

impl Engine {
    pub fn find_fault(
        &self,
        mut inputs: Vec<Tensor>,
        agrees: Comparison<'_>,
    ) -> Result<Option<Fault>> {
        let reference = Compiler {
            targets: open_target::open_all(&Options::new().targets([Target::reference()]))?,
            pipeline: Pipeline::MINIMAL,
            numerics: PrecisionOptions::default(),
            pins: Pins::default(),
        };
        crate::arguments::check(&self.inputs, &inputs)?;
        let mut source = self.source.clone();
        loop {
            let (stage, sizes) = specialize(&*source, &inputs)?;
            let bisection = Bisection {
                compilers: [&self.compiler, &reference],
                sizes,
                stage: &stage,
                inputs: &inputs,
                agrees,
            };
            let [actual, expected] = bisection.run(stage.module.outputs())?;
            if !actual
                .iter()
                .zip(&expected)
                .all(|(actual, expected)| agrees(actual, expected))
            {
                return bisection.bisect();
            }
            match stage.rest {
                Some(rest) => (source, inputs) = (rest, expected),
                None => return Ok(None),
            }
        }
    }
}

/// One stage and its inputs.
struct Bisection<'a> {
    /// The session's compiler, and the reference.
    compilers: [&'a Compiler; 2],
    stage: &'a Stage,
    inputs: &'a [Tensor],
    sizes: Sizes,
    agrees: Comparison<'a>,
}

impl Bisection<'_> {
    /// The actual and the expected tensors of some values.
    fn run(&self, outputs: &[ValueId]) -> Result<[Vec<Tensor>; 2]> {
        let run_with = |compiler: &Compiler| {
            let mut module = self.stage.module.clone();
            module.set_outputs(outputs)?;
            let stage = Stage {
                module,
                signature: self.stage.signature.clone(),
                hints: self.stage.hints.clone(),
                rest: None,
            };
            compile_pool::install(|| compiler.compile(stage))?.evaluate(self.inputs, &self.sizes)
        };
        Ok([run_with(self.compilers[0])?, run_with(self.compilers[1])?])
    }

    /// The earliest value that crosses a cut and is wrong, if one is.
    fn fault_at(&self, cut: ValueId) -> Result<Option<Fault>> {
        let module = &self.stage.module;
        let crossing = crossing(module, cut);
        let [actual, expected] = self.run(&crossing)?;
        let mut results = crossing.into_iter().zip(actual.into_iter().zip(expected));
        let wrong = results.find(|(_, (actual, expected))| !(self.agrees)(actual, expected));
        Ok(wrong.map(|(value, (actual, expected))| {
            let instruction = &module[value];
            Fault {
                instruction: format!("{value} = {} : {}", instruction.op.name(), instruction.ty),
                node: (instruction.origin.as_ref())
                    .map(ToString::to_string)
                    .unwrap_or_default(),
                actual,
                expected,
            }
        }))
    }

    /// The fault at a cut that has one, where the cut before it has none.
    fn bisect(&self) -> Result<Option<Fault>> {
        let values = self.stage.module.iter().map(|(value, _)| value);
        let cuts = Vec::from_iter(values.filter(|&value| is_computed(&self.stage.module, value)));
        let (mut low, mut high, mut found) = (0, cuts.len(), None);
        while low < high {
            let middle = low.midpoint(high);
            match self.fault_at(cuts[middle])? {
                None => low = middle + 1,
                fault => (high, found) = (middle, fault),
            }
        }
        Ok(found)
    }
}

fn is_computed(module: &Module, value: ValueId) -> bool {
    let instruction = &module[value];
    matches!(instruction.ty, Type::Tensor(_))
        && !matches!(instruction.op, Op::Parameter { .. } | Op::Literal(_))
}

/// The computed values up to `cut` that are needed after it, in order.
fn crossing(module: &Module, cut: ValueId) -> Vec<ValueId> {
    let later = module.iter().filter(|(value, _)| *value > cut);
    let read = later
        .flat_map(|(_, instruction)| &instruction.inputs)
        .chain(module.outputs());
    let mut crossing = Vec::from_iter(
        read.copied()
            .filter(|&value| value <= cut && is_computed(module, value)),
    );
    crossing.sort_unstable();
    crossing.dedup();
    crossing
}
