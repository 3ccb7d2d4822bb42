//! Running the cases of one test on one target.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::ops::Deref;
use std::panic::Location;

use itertools::{Itertools, iproduct};
use tachylite_graphs::Sample;
use tachylite_ir::{Argument, DType, Module, Op, Sizes, Tensor, ValueId};
use tachylite_target::{Bound, Data, Destination, Executable, Target};

use crate::{Case, Configuration, TestTarget, Tolerance};

/// A software GPU takes up to half a second to compile each kernel, and all sweeps have over a thousand.
const SOFTWARE_GPU_STRIDE: usize = 11;

/// Enough to see whether failures have one cause.
const MOST_REPORTED: usize = 12;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// The inputs of one run, and the outputs that it should give.
struct Run {
    inputs: Vec<Data>,
    expected: Vec<Tensor>,
    /// For each output, the input whose memory it shares.
    states: Vec<Option<usize>>,
}

/// Picks a test's share of a sample of cases.
struct Sampler {
    sample: Sample,
    next: Cell<usize>,
}

impl Sampler {
    fn takes_next(&self) -> bool {
        self.sample.contains(self.next.replace(self.next.get() + 1))
    }
}

/// Runs the cases of one test on one target, and collects their failures.
pub struct Runner {
    target: &'static dyn TestTarget,
    cases: Sampler,
    sweeps: Sampler,
    failures: RefCell<Vec<String>>,
}

impl Deref for Runner {
    type Target = dyn TestTarget;

    fn deref(&self) -> &Self::Target {
        self.target
    }
}

impl Runner {
    /// Runs the test of this name, and panics if any of its cases failed.
    pub fn test(name: &str, target: &'static dyn TestTarget, test: fn(&Self)) {
        if !target.is_present() {
            return;
        }
        // Each test counts from another number, or one sample would have the first case of them all.
        let start = name.bytes().map(usize::from).sum();
        let sampler = |sample| Sampler {
            sample,
            next: Cell::new(start),
        };
        let runner = Self {
            target,
            cases: sampler(Sample::from_variable("TACHYLITE_CASE_STRIDE", 1)),
            sweeps: sampler(match target.is_software_gpu() {
                true => Sample::from_variable("TACHYLITE_GPU_STRIDE", SOFTWARE_GPU_STRIDE),
                false => Sample::ALL,
            }),
            failures: RefCell::default(),
        };
        test(&runner);
        let failures = runner.failures.into_inner();
        let shown = failures[..failures.len().min(MOST_REPORTED)].join("\n\n");
        assert!(
            failures.is_empty(),
            "{} cases failed\n\n{shown}",
            failures.len()
        );
    }

    #[track_caller]
    pub(crate) fn run(&self, case: Case, is_sweep: bool) {
        if (is_sweep && !self.sweeps.takes_next()) || !self.cases.takes_next() {
            return;
        }
        if let Err(failure) = self.try_run(&case) {
            let (source, module) = (Location::caller(), &case.module);
            (self.failures.borrow_mut()).push(format!("{source}: {failure}\n{module}"));
        }
    }

    fn try_run(&self, case: &Case) -> Outcome {
        let ranks: &[_] = match (case.has_other_tilings, self.is_hardware_gpu()) {
            (false, _) => &[0],
            (true, false) => &[0, 5],
            (true, true) => &[0, 1, 2, 3, 4, 5, 7, 11, 17, 29, 47, 83, 131, 211, 499],
        };
        let ranked = iproduct!(&case.tunings, ranks)
            .map(|(tuning, rank)| tuning.ranked(tuning.tiling_rank + rank));
        let configurations = match case.runs_once {
            false => self.configurations(&Vec::from_iter(ranked)),
            true => vec![Configuration {
                target: self.instance(),
                label: self.name().to_owned(),
                is_typical: !case.expectations.is_empty(),
            }],
        };

        let support = supports(&*configurations[0].target, &case.module);
        if case.refused_by == Some(self.name()) {
            return support.map_or(Ok(()), |()| Err("it is no longer refused".into()));
        }
        support?;

        let runs = case.sizes.iter().map(|sizes| runs_at(case, sizes));
        let runs = runs.collect::<Outcome<Vec<_>>>()?;
        for configuration in &configurations {
            let executable = configuration.target.compile(&case.module, &case.sizes[0]);
            let executable =
                executable.map_err(|error| format!("{}: {error}", configuration.label))?;
            self.check_compiled(case, configuration, &*executable, &runs)
                .map_err(|failure| format!("{}: {failure}", configuration.label))?;
        }
        Ok(())
    }

    fn check_compiled(
        &self,
        case: &Case,
        configuration: &Configuration,
        executable: &dyn Executable,
        runs: &[Vec<Run>],
    ) -> Outcome {
        let (target, tolerance) = (&*configuration.target, case.tolerance(self.name()));
        let lowered = executable.module();
        let kernels = lowered
            .iter()
            .filter(|(_, step)| matches!(step.op, Op::Fused(_)));
        if case
            .fused_kernels
            .is_some_and(|count| count != kernels.count())
        {
            return Err(format!("it is fused otherwise:\n{lowered}").into());
        }
        let mut profiles = Vec::new();
        for (sizes, runs) in case.sizes.iter().zip(runs) {
            let bound = executable.bind(sizes)?;
            for (number, run) in runs.iter().enumerate() {
                check_run(target, &*bound, run, tolerance, configuration.is_typical).map_err(
                    |failure| {
                        let kernels = run.kernel_names(target, &*bound).unwrap_or_default();
                        format!("{sizes:?}, inputs {number}: {failure}\nkernels: {kernels:#?}")
                    },
                )?;
            }
            if configuration.is_typical {
                profiles.push(runs[0].kernel_names(target, &*bound)?);
            }
        }
        let mut expectations = case
            .expectations
            .iter()
            .filter(|expectation| configuration.is_typical && expectation.target == self.name());
        match expectations.find(|expectation| !(expectation.holds)(&profiles)) {
            Some(unmet) => Err(format!("{} does not expect {profiles:#?}", unmet.source).into()),
            None => Ok(()),
        }
    }
}

fn supports(target: &dyn Target, module: &Module) -> tachylite_ir::Result<()> {
    module.iter().try_for_each(|(_, instruction)| {
        let inputs = instruction.inputs.iter().map(|&input| module.ty(input));
        target.supports(&instruction.op, &Vec::from_iter(inputs))
    })
}

fn runs_at(case: &Case, sizes: &Sizes) -> Outcome<Vec<Run>> {
    let run = |inputs: Vec<Tensor>| {
        let expected = match &case.outputs {
            Some(outputs) => outputs.clone(),
            None => tachylite_ref::run(&case.module, &inputs, sizes)?,
        };
        let inputs = inputs.into_iter().map(Data::Host).collect();
        Ok(Run {
            inputs,
            expected,
            states: states(&case.module),
        })
    };
    case.input_sets(sizes).into_iter().map(run).collect()
}

fn states(module: &Module) -> Vec<Option<usize>> {
    let state = |&output: &ValueId| {
        let scatter = Some(&module[output]).filter(|step| step.op == Op::ScatterInPlace)?;
        module.parameters().binary_search(&scatter.inputs[0]).ok()
    };
    module.outputs().iter().map(state).collect()
}

impl Run {
    /// The inputs, with a fresh copy of each state in the target's memory, which replaces its output's
    /// destination.
    fn placed(&self, target: &dyn Target, destinations: &mut [Destination]) -> Outcome<Vec<Data>> {
        let mut inputs = self.inputs.clone();
        for (destination, &state) in destinations.iter_mut().zip(&self.states) {
            if let (Some(state), Some(allocator)) = (state, target.allocator()) {
                let buffer = allocator.upload(&inputs[state].contents()?)?;
                inputs[state] = Data::Device(buffer.clone());
                *destination = Destination::Into(buffer);
            }
        }
        Ok(inputs)
    }

    fn outputs(
        &self,
        target: &dyn Target,
        bound: &dyn Bound,
        mut destinations: Vec<Destination>,
    ) -> Outcome<Vec<Tensor>> {
        let inputs = self.placed(target, &mut destinations)?;
        let outputs = bound.run(&inputs, &destinations, None)?;
        Ok(outputs.iter().map(Data::contents).try_collect()?)
    }

    fn kernel_names(&self, target: &dyn Target, bound: &dyn Bound) -> Outcome<Vec<String>> {
        let inputs = self.placed(target, &mut vec![Destination::Host; self.states.len()])?;
        let profile = bound.profile(&inputs)?;
        Ok(profile.into_iter().map(|kernel| kernel.name).collect())
    }
}

/// The outputs go into buffers that are full of something else, so an element that is never written
/// shows. A second run, to the host, must give the same bits.
fn check_run(
    target: &dyn Target,
    bound: &dyn Bound,
    run: &Run,
    tolerance: Tolerance,
    runs_again: bool,
) -> Outcome {
    let buffers = run.expected.iter().map(|output| poisoned(target, output));
    let buffers = buffers.collect::<Outcome<Vec<_>>>()?;
    let outputs = run.outputs(target, bound, buffers)?;
    if outputs.len() != run.expected.len() {
        return Err(format!("there are {} outputs", outputs.len()).into());
    }
    for (position, (output, expected)) in outputs.iter().zip(&run.expected).enumerate() {
        let compared = tolerance.compare(output, expected);
        compared.map_err(|difference| format!("output {position}: {difference}"))?;
    }
    let on_host = vec![Destination::Host; outputs.len()];
    if runs_again && run.outputs(target, bound, on_host)? != outputs {
        return Err("a second run gives other bits".into());
    }
    Ok(())
}

fn poisoned(target: &dyn Target, like: &Tensor) -> Outcome<Destination> {
    let Some(allocator) = target.allocator() else {
        return Ok(Destination::Host);
    };
    let byte = if like.dtype() == DType::Bool { 1 } else { 0x7b };
    let bytes = vec![byte; like.as_bytes().len()];
    let tensor = Tensor::from_bytes(like.dtype(), like.shape(), &bytes)?;
    Ok(Destination::Into(allocator.upload(&tensor)?))
}

/// Runs a module of one output on tensors of the host.
pub fn run_on_host(bound: &dyn Bound, inputs: &[Tensor]) -> tachylite_ir::Result<Tensor> {
    let inputs = Vec::from_iter(inputs.iter().cloned().map(Data::Host));
    bound.run(&inputs, &[Destination::Host], None)?[0].contents()
}
