//! Seeded random programs, for comparing two ways of running one.
//!
//! A program mixes single `operators` with `idioms`: what exporters write and passes look for, and
//! near misses of it. Any intermediate value may be used again or be an output, which is where
//! rewrites go wrong. Each value carries an estimate of its rounding error (`accuracy`), so a
//! program is never ill-conditioned and each output has a tolerance of its own, often 0.

#![forbid(unsafe_code)]

mod accuracy;
mod builder;
mod idioms;
pub mod mutation;
mod operators;
mod sample;

use std::fmt;
use std::ops::Range;

use fastrand::Rng;
use tachylite_ir::{DType, Module, Scalar, Sizes, Tensor, ValueId};
use tachylite_passes::eliminate_dead_code;

use builder::{Builder, LARGEST_SYMBOL, SYMBOLS};
pub use sample::Sample;

/// The seeds to test: `0..quick`, unless `TACHYLITE_SEEDS` gives a count or a range `FIRST..END`.
pub fn seeds(quick: u64) -> Range<u64> {
    let Ok(setting) = std::env::var("TACHYLITE_SEEDS") else {
        return 0..quick;
    };
    let (first, end) = setting.split_once("..").unwrap_or(("0", &setting));
    match (first.parse(), end.parse()) {
        (Ok(first), Ok(end)) => first..end,
        _ => panic!("TACHYLITE_SEEDS is {setting:?}, not a count or FIRST..END"),
    }
}

/// A tensor of small numbers that every float type holds exactly, with many ties among them.
pub fn small_numbers(random: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let mut element = || match dtype {
        DType::Bool => f64::from(random.bool()),
        _ if dtype.is_float() => f64::from(random.i32(-16..=16)) * accuracy::INPUT_GRAIN,
        _ if dtype.is_signed_integer() => random.i32(-4..=4).into(),
        _ => random.i32(0..=4).into(),
    };
    let mut bytes = Vec::new();
    for _ in 0..shape.iter().product() {
        let bits = Scalar::from_f64(dtype, element()).bits();
        bytes.extend(&bits.to_le_bytes()[..dtype.bytes_for(1)]);
    }
    Tensor::from_bytes(dtype, shape, &bytes).expect("there are as many elements as the shape holds")
}

/// A random program. It prints as its complete text form.
#[derive(Clone)]
pub struct RandomGraph {
    seed: u64,
    module: Module,
    /// For each value, how far a right result may be from the reference, if that is known.
    tolerances: Vec<Option<f64>>,
}

/// Inputs for a [`RandomGraph`].
pub struct Case {
    /// The size of each symbol.
    pub sizes: Sizes,
    /// A tensor for each parameter.
    pub inputs: Vec<Tensor>,
}

impl RandomGraph {
    /// The program with this seed. Every instruction comes from a node with a name of its own.
    pub fn new(seed: u64) -> Self {
        let mut builder = Builder::new(seed);
        for _ in 0..builder.random.usize(2..14) {
            let steps = match builder.chance(0.3) {
                true => idioms::ALL,
                false => operators::ALL,
            };
            // A step that does not suit the values so far gives up.
            builder.choose(steps)(&mut builder);
        }
        let (module, tolerances) = builder.finish();
        Self {
            seed,
            module,
            tolerances,
        }
    }

    /// The program.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The names of the nodes that the instructions come from, for pinning them to targets.
    pub fn node_names(&self) -> Vec<String> {
        let origins =
            (self.module.iter()).filter_map(|(_, instruction)| instruction.origin.clone());
        origins.map(|origin| origin.name.to_string()).collect()
    }

    /// Inputs at three sets of sizes: two that one plan should serve, and one that may include 1.
    pub fn cases(&self) -> Vec<Case> {
        let mut random = Rng::with_seed(!self.seed);
        let case = |range: Range<i64>| {
            let sizes = Sizes((0..SYMBOLS).map(|_| random.i64(range.clone())).collect());
            let inputs = self.module.parameter_types().map(|(_, ty)| {
                let shape = ty.shape.evaluate(&sizes).expect("every symbol has a size");
                small_numbers(&mut random, ty.dtype, &shape)
            });
            let inputs = inputs.collect();
            Case { sizes, inputs }
        };
        [2..5, 5..LARGEST_SYMBOL + 1, 1..3].map(case).into()
    }

    /// Says how the outputs differ from the reference's, if rounding does not explain it.
    pub fn compare(&self, actual: &[Tensor], expected: &[Tensor]) -> Result<(), String> {
        if actual.len() != expected.len() {
            return Err(format!("{} outputs, not {}", actual.len(), expected.len()));
        }
        for (position, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            if (actual.dtype(), actual.shape()) != (expected.dtype(), expected.shape()) {
                return Err(format!("output {position} is {actual:?}, not {expected:?}"));
            }
            let output = self.module.outputs()[position];
            let tolerance = self.tolerances[output.index()].unwrap_or(0.0);
            let pairs = actual.to_f64_vec().into_iter().zip(expected.to_f64_vec());
            for (index, (actual, expected)) in pairs.enumerate() {
                let is_close = (actual - expected).abs() <= tolerance;
                if !is_close {
                    return Err(format!(
                        "output {position}, element {index}: {actual}, not {expected} ± {tolerance:.1e}"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Runs a check. If it fails, gives the failure with the smallest part of the program that
    /// still shows one.
    pub fn check(&self, check: impl Fn(&Self) -> Result<(), String>) -> Result<(), String> {
        let Err(failure) = check(self) else {
            return Ok(());
        };
        let values = self.module.iter().map(|(value, _)| value);
        let singles = values.filter(|value| self.tolerances[value.index()].is_some());
        let mut parts = singles.map(|value| self.with_outputs(&[value]));
        let smaller = parts.find_map(|part| Some((check(&part).err()?, part)));
        let (failure, part) = smaller.unwrap_or_else(|| (failure, self.clone()));
        let live = eliminate_dead_code(&part.module).map_err(|error| error.to_string())?;
        Err(format!("seed {}: {failure}\n{live}", self.seed))
    }

    fn with_outputs(&self, outputs: &[ValueId]) -> Self {
        let mut part = self.clone();
        (part.module.set_outputs(outputs)).expect("values with a tolerance are tensors");
        part
    }
}

impl fmt::Display for RandomGraph {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#}", self.module)
    }
}
