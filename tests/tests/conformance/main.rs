//! ONNX's node tests at their own tolerances, and the project's tests against onnxruntime.
//!
//! `cargo xtask test` writes them and names their folder in `TACHYLITE_NODE_TESTS`. Each target has
//! a list of known failures, and a test that is listed but passes is a failure too.
//!
//! A software GPU takes minutes to compile all their shaders. With `TACHYLITE_GPU_STRIDE=N` the GPU
//! runs only every Nth test.

mod operator_page;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

use tachylite::compare::Tolerance;
use tachylite::{Options, Session, Target};
use tachylite_tests::{announce, backend, gpu, only, oracle, prepared};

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
    /// With some of the work on a target other than the first.
    PassedWithFallback,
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

/// `kept` holds the last session, so that its device stays open for the next.
fn run(test: &Test, options: &Options, kept: &mut Option<Session>) -> Outcome {
    match backend::check(&test.folder, options, &|_| test.tolerance) {
        Err(error) => Outcome::Failed(format!("{error:#}")),
        Ok(session) => match kept
            .insert(session)
            .plans()
            .iter()
            .all(|plan| plan.fallbacks().is_empty())
        {
            true => Outcome::Passed,
            false => Outcome::PassedWithFallback,
        },
    }
}

fn run_all<'a>(tests: &'a [Test], options: &Options) -> Vec<(&'a Test, Outcome)> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut kept = None;
        let claimed = std::iter::from_fn(|| tests.get(next.fetch_add(1, Ordering::Relaxed)));
        Vec::from_iter(claimed.map(|test| (test, run(test, options, &mut kept))))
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

/// The names in a target's list, and whether each fails on every device. A line that starts with
/// `#` gives the reason for those below it, and a `?` after a name says that some devices pass.
fn known_failures(target: &str) -> BTreeMap<String, bool> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/conformance/known_failures");
    let list = fs::read_to_string(folder.join(target).with_extension("txt")).unwrap();
    assert!(
        list.split("\n\n").all(|group| group.starts_with("# ")),
        "a failure has no reason"
    );
    let names = list
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    names
        .map(|name| (name.trim_end_matches('?').into(), !name.ends_with('?')))
        .collect()
}

fn judge(target: &str, outcomes: &[(&Test, Outcome)]) {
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

    let (mut known, mut surprises) = (known_failures(target), Vec::new());
    for (Test { name, .. }, outcome) in outcomes {
        match (outcome, known.remove(name)) {
            (Outcome::Failed(cause), None) => surprises.push(format!("{name} fails: {cause}")),
            (_, Some(true)) if outcome.is_pass() => {
                surprises.push(format!("{name} is listed, but passes"))
            }
            _ => {}
        }
    }
    let absent = known
        .keys()
        .filter(|name| !test.folder.with_file_name(name).exists());
    surprises.extend(absent.map(|name| format!("{name} is listed, but does not exist")));
    surprises.sort();
    assert!(surprises.is_empty(), "{}", surprises.join("\n"));
}

#[test]
fn reference_on_cpu() {
    judge("ref", &run_all(&tests(), &oracle()));
}

#[test]
fn on_cpu() {
    let tests = tests();
    let outcomes = run_all(&tests, &only(&Target::cpu().threads(1)));
    judge("cpu", &outcomes);
    for (test, outcome) in outcomes {
        assert!(
            outcome != Outcome::PassedWithFallback,
            "{} runs on ref",
            test.name
        );
    }
}

#[test]
fn on_gpu_with_one_driver() {
    let Some(gpu) = gpu() else { return };
    let stride = env::var("TACHYLITE_GPU_STRIDE").map_or(1, |stride| stride.parse().unwrap());
    let tests = Vec::from_iter(tests().into_iter().step_by(stride));
    let outcomes = run_all(
        &tests,
        &Options::new().targets([gpu, Target::cpu().threads(1)]),
    );
    if env::var_os("TACHYLITE_BLESS").is_some() && stride == 1 {
        operator_page::write(&outcomes);
    }
    judge("gpu", &outcomes);
}
