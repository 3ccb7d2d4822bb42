//! Mutated programs are refused with an error, or else run on the CPU as they do on the reference.
//!
//! `TACHYLITE_SEEDS=50000` tries more of them than the quick few.

use std::panic::catch_unwind;

use fastrand::Rng;
use tachylite::{DType, ErrorKind, Extent, Port, Result, Session, Target, Tensor};
use tachylite_graphs::mutation::{HUGE, SMALL, mutate};
use tachylite_tests::{RandomGraph, compile, only, oracle, run, seeds, small_numbers, values};

/// Inputs that fit the ports, unless they would be large.
fn inputs_for(session: &Session, seed: u64) -> Option<Vec<Tensor>> {
    let mut random = Rng::with_seed(seed);
    let symbols = [random.usize(..5), random.usize(..5)];
    let input = |port: &Port| {
        let size = |extent: &Extent| match extent {
            Extent::Fixed(size) => *size,
            other => symbols[usize::from(other.to_string() == "s1")],
        };
        let shape: Vec<_> = port.shape()?.iter().map(size).collect();
        let count = shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size.max(1)))?;
        let dtype = port.dtype().filter(|dtype| DType::ALL.contains(dtype))?;
        (count <= 1 << 16).then(|| small_numbers(&mut random, dtype, &shape))
    };
    session.model().inputs().iter().map(input).collect()
}

/// Tries each mutated program, and counts those that were accepted. An error must blame the text.
fn survivors(quick: u64, numbers: &[&str], attempt: fn(&str, u64) -> Result<bool>) -> usize {
    let survives = |&seed: &u64| {
        let text = mutate(&RandomGraph::new(seed / 8).to_string(), seed, numbers);
        match catch_unwind(|| attempt(&text, seed)) {
            Ok(Ok(has_run)) => has_run,
            Ok(Err(error)) if error.kind() != ErrorKind::Internal => false,
            Ok(Err(error)) => panic!("seed {seed}: {error}\n{text}"),
            Err(_) => panic!("seed {seed} panicked:\n{text}"),
        }
    };
    seeds(quick).filter(survives).count()
}

/// A mutation can make a program ill-conditioned, so only the types of the results are compared.
#[test]
fn what_runs_on_the_reference_runs_on_cpu() {
    let ran = survivors(600, SMALL, |text, seed| {
        let reference = compile(text, &oracle())?;
        let Some(inputs) = inputs_for(&reference, seed) else {
            return Ok(false);
        };
        let actual = run(&compile(text, &only(&Target::cpu().threads(1)))?, &inputs);
        let types = |outputs: &[Tensor]| -> Vec<_> {
            let of = |output: &Tensor| (output.dtype(), output.shape().to_vec());
            outputs.iter().map(of).collect()
        };
        let wanted = run(&reference, &inputs)?;
        assert_eq!(types(&actual.unwrap()), types(&wanted));
        Ok(true)
    });
    assert!(ran > 0);
}

#[test]
fn huge_numbers_overflow_nothing_on_cpu() {
    let compiled = survivors(800, HUGE, |text, seed| {
        let session = compile(text, &only(&Target::cpu().threads(1)))?;
        let Some(inputs) = inputs_for(&session, seed) else {
            return Ok(false);
        };
        session.prepare(&values(&inputs)).map(|_| true)
    });
    assert!(compiled > 0);
}
