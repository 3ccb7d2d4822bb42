//! A module, the inputs to run it on, and what must hold of the run.

use std::panic::Location;

use fastrand::Rng;
use itertools::Itertools;
use tachylite_graphs::small_numbers;
use tachylite_ir::{Module, Scalar, Sizes, Tensor, TensorType};

use crate::tolerance::largest_finite;
use crate::{Runner, Tolerance, Tuning, random, with_elements};

/// The names of the kernels that ran at each of a case's sizes.
pub(crate) type Profiles = [Vec<String>];

/// Something that must be true of the kernels that one target runs.
pub(crate) struct Expectation {
    pub target: &'static str,
    pub source: &'static Location<'static>,
    pub holds: Box<dyn Fn(&Profiles) -> bool>,
}

/// A module that is compiled once and run at several sizes, by default on random inputs.
#[must_use = "a case does nothing until `check` or `sweep` is called"]
pub struct Case {
    /// The module, before it is lowered.
    pub module: Module,
    pub(crate) sizes: Vec<Sizes>,
    given: Vec<(usize, Tensor)>,
    first_inputs: Vec<Tensor>,
    has_small_numbers: bool,
    pub(crate) outputs: Option<Vec<Tensor>>,
    tolerances: Vec<(Option<&'static str>, Tolerance)>,
    pub(crate) tunings: Vec<Tuning>,
    pub(crate) has_other_tilings: bool,
    pub(crate) runs_once: bool,
    pub(crate) refused_by: Option<&'static str>,
    pub(crate) fused_kernels: Option<usize>,
    pub(crate) expectations: Vec<Expectation>,
}

/// The case of the module with this body, in the IR's text form.
#[track_caller]
pub fn module(body: &str) -> Case {
    let text = format!("module main {{ {body} }}");
    Case {
        module: match text.parse() {
            Ok(module) => module,
            Err(error) => panic!("{error}\n{text}"),
        },
        sizes: vec![Sizes::default()],
        given: Vec::new(),
        first_inputs: Vec::new(),
        has_small_numbers: false,
        outputs: None,
        tolerances: Vec::new(),
        tunings: vec![Tuning::default()],
        has_other_tilings: false,
        runs_once: false,
        refused_by: None,
        fused_kernels: None,
        expectations: Vec::new(),
    }
}

/// The case of one operator. An operand is the type of a parameter, or a `literal`.
#[track_caller]
pub fn operator(operator: &str, operands: &[impl AsRef<str>]) -> Case {
    let mut body = String::new();
    for (position, operand) in operands.iter().map(AsRef::as_ref).enumerate() {
        body += &match operand.starts_with("literal") {
            true => format!("%{position} = {operand}\n"),
            false => format!("%{position} = parameter \"{position}\" : {operand}\n"),
        };
    }
    let mut names = (0..operands.len()).map(|position| format!("%{position}"));
    module(&format!(
        "{body} %y = {operator} {} return %y",
        names.join(", ")
    ))
}

/// Inputs.
impl Case {
    /// Runs with each of these values of the symbols. The first are the hints that it is compiled for.
    pub fn at<const SYMBOLS: usize>(mut self, sizes: &[[i64; SYMBOLS]]) -> Self {
        self.sizes = sizes.iter().map(|sizes| Sizes(sizes.to_vec())).collect();
        self
    }

    /// Gives a parameter this tensor, in place of a random one or an earlier one.
    pub fn given(mut self, position: usize, input: Tensor) -> Self {
        self.given.push((position, input));
        self
    }

    /// Runs once with each of these as the first input.
    pub fn given_each(mut self, first_inputs: impl IntoIterator<Item = Tensor>) -> Self {
        self.first_inputs = first_inputs.into_iter().collect();
        self
    }

    /// Draws small multiples of an eighth, so that a sum is exact in any order and ties are everywhere.
    pub fn of_small_numbers(mut self) -> Self {
        self.has_small_numbers = true;
        self
    }

    /// The inputs at these sizes. A parameter named `index` stays within 12 of zero.
    pub fn inputs(&self, sizes: &Sizes) -> Vec<Tensor> {
        let input = |(position, (name, ty)): (usize, (&str, &TensorType))| {
            let (dtype, shape) = (ty.dtype, ty.shape.evaluate(sizes).unwrap());
            let seed = position as u64 + 1;
            let mut numbers = Rng::with_seed(seed);
            match self.given.iter().rfind(|(given, _)| *given == position) {
                Some((_, input)) => input.clone(),
                None if name == "index" => with_elements(dtype, &shape, |_| {
                    Scalar::from_i64(dtype, numbers.i64(-12..12))
                }),
                None if self.has_small_numbers => small_numbers(&mut numbers, dtype, &shape),
                None => random(dtype, &shape, seed),
            }
        };
        self.module
            .parameter_types()
            .enumerate()
            .map(input)
            .collect()
    }

    /// The inputs of each run at these sizes.
    pub(crate) fn input_sets(&self, sizes: &Sizes) -> Vec<Vec<Tensor>> {
        let inputs = self.inputs(sizes);
        if self.first_inputs.is_empty() {
            return vec![inputs];
        }
        let with_first = |first: &Tensor| [std::slice::from_ref(first), &inputs[1..]].concat();
        self.first_inputs.iter().map(with_first).collect()
    }
}

/// How it is run.
impl Case {
    /// Runs under each of these tunings, in place of the defaults.
    pub fn with(mut self, tunings: impl IntoIterator<Item = Tuning>) -> Self {
        self.tunings = tunings.into_iter().collect();
        self
    }

    /// Runs also with tilings that these sizes would not get: one more, or on a real GPU many.
    pub fn with_other_tilings(mut self) -> Self {
        self.has_other_tilings = true;
        self
    }

    /// Runs a single time, on one instance of the target. This is for huge tensors.
    pub fn once(mut self) -> Self {
        self.runs_once = true;
        self
    }

    /// Runs the case. A failure is reported when the test ends, together with any others.
    #[track_caller]
    pub fn check(self, on: &Runner) {
        on.run(self, false);
    }

    /// Runs the case as one of many in a sweep, of which a software GPU runs only a sample.
    #[track_caller]
    pub fn sweep(self, on: &Runner) {
        on.run(self, true);
    }
}

/// What must hold.
impl Case {
    /// Compares with these outputs, where the reference evaluator would take too long.
    pub fn giving(mut self, outputs: impl IntoIterator<Item = Tensor>) -> Self {
        self.outputs = Some(outputs.into_iter().collect());
        self
    }

    /// Replaces [`Tolerance::OfLargest`].
    pub fn within(mut self, tolerance: Tolerance) -> Self {
        self.tolerances.push((None, tolerance));
        self
    }

    /// Replaces the tolerance so far on one target.
    pub fn within_on(mut self, target: &'static str, tolerance: Tolerance) -> Self {
        self.tolerances.push((Some(target), tolerance));
        self
    }

    pub(crate) fn tolerance(&self, target: &str) -> Tolerance {
        let applies = |(name, _): &&(Option<&str>, _)| name.is_none_or(|name| name == target);
        let last = self.tolerances.iter().rfind(applies);
        last.map_or(Tolerance::OfLargest, |&(_, tolerance)| tolerance)
    }

    /// The largest finite magnitude in the first output, for a module without symbols.
    pub fn largest_result(&self) -> f64 {
        let sizes = Sizes::default();
        let outputs = tachylite_ref::run(&self.module, &self.inputs(&sizes), &sizes).unwrap();
        largest_finite(&outputs[0].to_f64_vec())
    }

    /// If the condition holds, the target must decline the module. Otherwise it must support all of it.
    pub fn refused_if(mut self, target: &'static str, condition: bool) -> Self {
        self.refused_by = condition.then_some(target);
        self
    }

    /// Every target must lower the module to so many fused kernels.
    pub fn fuses_into(mut self, count: usize) -> Self {
        self.fused_kernels = Some(count);
        self
    }

    /// On this target, a condition holds of the names of the kernels that run at each of the sizes.
    #[track_caller]
    pub fn expect(
        mut self,
        target: &'static str,
        holds: impl Fn(&[Vec<String>]) -> bool + 'static,
    ) -> Self {
        self.expectations.push(Expectation {
            target,
            source: Location::caller(),
            holds: Box::new(holds),
        });
        self
    }

    /// Expects that on `target`, at the first sizes, some kernel has `part` in its name.
    #[track_caller]
    pub fn runs(self, target: &'static str, part: &str) -> Self {
        self.runs_if(target, part, true)
    }

    /// As [`Self::runs`] if the condition holds. Otherwise no kernel may have `part` in its name.
    #[track_caller]
    pub fn runs_if(self, target: &'static str, part: &str, condition: bool) -> Self {
        let part = part.to_owned();
        self.expect(target, move |profiles| {
            profiles[0].iter().any(|name| name.contains(&part)) == condition
        })
    }

    /// Expects that on `target`, at all sizes, every kernel has `part` in its name.
    #[track_caller]
    pub fn runs_only(self, target: &'static str, part: &str) -> Self {
        self.runs_only_if(target, part, true)
    }

    /// As [`Self::runs_only`] if the condition holds. Otherwise no kernel may have `part` in its
    /// name.
    #[track_caller]
    pub fn runs_only_if(self, target: &'static str, part: &str, condition: bool) -> Self {
        let part = part.to_owned();
        self.expect(target, move |profiles| {
            let mut names = profiles.iter().flatten();
            !profiles[0].is_empty() && names.all(|name| name.contains(&part) == condition)
        })
    }
}
