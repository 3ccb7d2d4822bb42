//! Seeded random programs on every target, optimised, against the unoptimised reference.
//!
//! `TACHYLITE_SEEDS=5000` or `TACHYLITE_SEEDS=100..200` runs other seeds than the quick few.

mod mutated;

use tachylite::{InstructionSet, Options, Target};
use tachylite_tests::{
    RandomGraph, Side, compile, gpu, only, oracle, run, seeds, with_guard_pages,
};

/// Enough to see whether failures have one cause.
const MOST_REPORTED: usize = 5;

fn compare(graph: &RandomGraph, options: &Options) -> Result<(), String> {
    let text = graph.to_string();
    let describe = |error: tachylite::Error| error.to_string();
    let reference = compile(&text, &oracle()).map_err(describe)?;
    let session = compile(&text, options).map_err(describe)?;
    for case in graph.cases() {
        let expected = run(&reference, &case.inputs).map_err(|error| format!("ref: {error}"))?;
        let actual = run(&session, &case.inputs).map_err(describe)?;
        (graph.compare(&actual, &expected))
            .map_err(|failure| format!("{failure}, at {:?}", case.sizes))?;
    }
    Ok(())
}

/// Each test draws from its own seeds, so that together they see more programs.
fn check(stream: u64, quick: u64, options: impl Fn(&mut fastrand::Rng) -> Options) {
    let failures = seeds(quick).filter_map(|seed| {
        let options = options(&mut fastrand::Rng::with_seed(seed));
        let graph = RandomGraph::new(seed ^ (stream << 32));
        let failure = graph.check(|graph| compare(graph, &options)).err()?;
        Some(format!(
            "TACHYLITE_SEEDS={seed}..{}: {failure}\nwith {options:?}",
            seed + 1
        ))
    });
    let failures: Vec<_> = failures.take(MOST_REPORTED).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn on_cpu() {
    check(1, 120, |_| only(&Target::cpu()));
}

#[test]
fn on_cpu_with_guard_pages() {
    for (stream, side) in [(4, Side::Start), (5, Side::End)] {
        with_guard_pages(Some(side), || {
            let session = compile(&RandomGraph::new(0).to_string(), &only(&Target::cpu())).unwrap();
            assert!(session.targets()[0].description.contains("guard pages"));
            check(stream, 40, |random| {
                only(&Target::cpu().threads(random.usize(1..4)))
            });
        });
    }
}

#[test]
fn on_cpu_with_other_settings() {
    check(2, 80, |random| {
        let mut target = Target::cpu().threads(random.usize(1..4));
        if random.bool() {
            target = target.instruction_set(InstructionSet::Portable);
        }
        if random.bool() {
            target = target.vector_width(1 << random.u32(0..5));
        }
        let skipped = Options::passes().into_iter().filter(|_| random.f64() < 0.3);
        skipped.fold(only(&target), Options::disable_pass)
    });
}

/// The CPU stands behind the GPU for the types that the device lacks.
#[test]
fn on_gpu_with_one_driver() {
    let Some(gpu) = gpu() else { return };
    check(3, 20, |random| {
        let mut target = gpu.clone().cooperative_matrices(random.f64() < 0.8);
        if random.f64() < 0.3 {
            target = target.vector_width(1 << random.u32(0..5));
        }
        Options::new().targets([target, Target::cpu()])
    });
}
