//! ONNX's node tests at their own tolerances, and the project's tests against onnxruntime.
//!
//! `cargo xtask test` writes them and names their folder in `TACHYLITE_NODE_TESTS`. A test must pass, with
//! all of its work on the target, unless `known_failures` or `known_fallbacks` lists it with a reason.
//! A listed test that does better than its list says is a failure too.
//!
//! A software GPU takes minutes to compile all their shaders. With `TACHYLITE_GPU_STRIDE=N` the GPU
//! runs only every Nth test, from the one that `TACHYLITE_SAMPLE` chooses.

mod known;
mod operator_page;
mod search;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

use tachylite::compare::Tolerance;
use tachylite::{Options, Reason, Region, Session, Target};
use tachylite_tests::{
    Sample, Side, announce, backend, gpu, only, oracle, prepared, with_guard_pages,
};

use known::Known;

struct Test {
    name: String,
    folder: PathBuf,
    tolerance: Tolerance,
    /// `core` or `other` for a node test, and `peer` for one of the project's own.
    kind: String,
    operators: String,
}

#[derive(PartialEq)]
enum Outcome {
    Passed,
    /// With some of the work on a target other than the first, as this says.
    PassedWithFallback(String),
    Failed(String),
}

impl Outcome {
    fn is_pass(&self) -> bool {
        !matches!(self, Self::Failed(_))
    }
}

fn tests() -> Vec<Test> {
    let Some(folder) = prepared("TACHYLITE_NODE_TESTS", "every node test") else {
        return Vec::new();
    };
    let index = fs::read_to_string(folder.join("index.tsv")).unwrap();
    let test = |row: &str| {
        let [name, rtol, atol, kind, operators] = row.split('\t').collect::<Vec<_>>()[..] else {
            panic!("cannot read the row {row:?}");
        };
        Test {
            name: name.into(),
            folder: folder.join(name),
            tolerance: Tolerance::new(rtol.parse().unwrap(), atol.parse().unwrap()),
            kind: kind.into(),
            operators: operators.into(),
        }
    };
    index.lines().skip(1).map(test).collect()
}

fn sampled(sample: Sample) -> Vec<Test> {
    let tests = tests().into_iter().enumerate();
    let chosen = tests.filter_map(|(position, test)| sample.contains(position).then_some(test));
    chosen.collect()
}

/// What a session ran on another target than its first, if anything. A little work beside a host kernel
/// stays on the host by choice.
fn fallback(session: &Session) -> Option<String> {
    session.plans().iter().find_map(|plan| {
        let is_by_choice = |region: &Region| {
            region
                .reasons
                .iter()
                .all(|&(reason, _)| reason == Reason::Island)
        };
        let elsewhere =
            (plan.regions().iter()).find(|region| region.target_id != 0 && !is_by_choice(region));
        let reported = plan.fallbacks().first().map(ToString::to_string);
        reported.or_else(|| elsewhere.map(ToString::to_string))
    })
}

/// `kept` holds the last session, so that its device stays open for the next.
fn run(test: &Test, options: &Options, kept: &mut Option<Session>) -> Outcome {
    match backend::check(&test.folder, options, &|_| test.tolerance) {
        Err(error) => Outcome::Failed(format!("{error:#}")),
        Ok(session) => {
            fallback(kept.insert(session)).map_or(Outcome::Passed, Outcome::PassedWithFallback)
        }
    }
}

fn run_all<'a>(
    tests: &'a [Test],
    options: &Options,
    guard_pages: Option<Side>,
) -> Vec<(&'a Test, Outcome)> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut kept = None;
        let claimed = std::iter::from_fn(|| tests.get(next.fetch_add(1, Ordering::Relaxed)));
        let outcomes = claimed.map(|test| (test, run(test, options, &mut kept)));
        with_guard_pages(guard_pages, || Vec::from_iter(outcomes))
    };
    thread::scope(|scope| {
        let count = thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap())
            .collect()
    })
}

fn judge(target: &str, known: &Known, outcomes: &[(&Test, Outcome)]) {
    let Some((test, _)) = outcomes.first() else {
        return;
    };
    let share = |kinds: &[&str], counts: fn(&Outcome) -> bool| {
        let chosen = outcomes
            .iter()
            .filter(|(test, _)| kinds.contains(&&*test.kind));
        let passed = chosen.clone().filter(|(_, outcome)| counts(outcome));
        format!("{} of {}", passed.count(), chosen.count())
    };
    announce(&format!(
        "{target} passes {} node tests, {} core tests ({} with no fallback) and {} peer tests",
        share(&["core", "other"], Outcome::is_pass),
        share(&["core"], Outcome::is_pass),
        share(&["core"], |outcome| *outcome == Outcome::Passed),
        share(&["peer"], Outcome::is_pass),
    ));

    let surprise = |(test, outcome): &(&Test, Outcome)| {
        Some(format!(
            "{} {}",
            test.name,
            known.surprise(&test.name, outcome)?
        ))
    };
    let mut surprises = Vec::from_iter(outcomes.iter().filter_map(surprise));
    let absent = known
        .names()
        .filter(|name| !test.folder.with_file_name(name).exists());
    surprises.extend(absent.map(|name| format!("{name} is listed, but does not exist")));
    surprises.sort();
    assert!(surprises.is_empty(), "{}", surprises.join("\n"));
}

#[test]
fn reference_on_cpu() {
    judge(
        "ref",
        &Known::on_reference(),
        &run_all(&tests(), &oracle(), None),
    );
}

fn check_cpu(title: &str, guard_pages: Option<Side>) {
    let options = only(&Target::cpu().threads(1));
    let tests = sampled(match guard_pages {
        Some(_) => Sample::from_variable("TACHYLITE_GUARD_STRIDE", 1),
        None => Sample::ALL,
    });
    judge(
        title,
        &Known::on_cpu(),
        &run_all(&tests, &options, guard_pages),
    );
}

#[test]
fn on_cpu() {
    check_cpu("cpu", None);
}

#[test]
fn on_cpu_with_guard_pages_before_buffers() {
    check_cpu("cpu, with guard pages before,", Some(Side::Start));
}

#[test]
fn on_cpu_with_guard_pages_after_buffers() {
    check_cpu("cpu, with guard pages after,", Some(Side::End));
}

#[test]
fn on_gpu_with_one_driver() {
    let Some(gpu) = gpu() else { return };
    let sample = Sample::from_variable("TACHYLITE_GPU_STRIDE", 1);
    let tests = sampled(sample);
    let options = Options::new().targets([gpu, Target::cpu().threads(1)]);
    let outcomes = run_all(&tests, &options, None);
    if env::var_os("TACHYLITE_BLESS").is_some() && sample.is_all() {
        operator_page::write(&outcomes);
    }
    judge("gpu", &Known::on_gpu(), &outcomes);
}
