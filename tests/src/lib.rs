//! What the suites that cross crates have in common: the targets to test, and programs as text.

pub mod models;

#[cfg(doctest)]
mod manual;

pub mod backend;
pub mod language_model;
pub mod onnx_file;

use std::io::Write;
use std::path::PathBuf;

use tachylite::compare::{Tolerance, ordered};
use tachylite::{Options, Program, Result, Session, Target, Tensor, Value};

pub use tachylite_cpu::{Side, with_guard_pages};
pub use tachylite_graphs::{Case, RandomGraph, Sample, seeds, small_numbers};

/// Writes a line past the harness's capture.
pub fn announce(line: &str) {
    let line = format!("\n{line}\n");
    std::io::stderr().write_all(line.as_bytes()).ok();
}

/// The folder that `cargo xtask test` names in a variable. Without it, `what` is loudly skipped.
pub fn prepared(variable: &str, what: &str) -> Option<PathBuf> {
    let folder = std::env::var_os(variable);
    if folder.is_none() {
        announce(&format!(
            "!!!! SKIPPING {what}, which `cargo xtask test` writes"
        ));
    }
    folder.map(PathBuf::from)
}

/// The bytes of this process's memory that are resident.
pub fn resident_bytes() -> usize {
    #[cfg(target_os = "linux")]
    return memory_bytes("VmRSS");
    #[cfg(not(target_os = "linux"))]
    memory_stats::memory_stats()
        .expect("the system tells")
        .physical_mem
}

/// The bytes of this process's memory by one of Linux's measures, such as `VmRSS`. Elsewhere, 0.
///
/// What glibc keeps of freed memory is given back first. It keeps some for each thread, which comes to
/// megabytes wherever a software driver has compiled a shader or run many.
pub fn memory_bytes(measure: &str) -> usize {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: this is glibc's signature, and the function only gives free pages back.
        unsafe extern "C" {
            safe fn malloc_trim(padding: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
    if !cfg!(target_os = "linux") {
        return 0;
    }
    let status = std::fs::read_to_string("/proc/self/status").expect("Linux has this file");
    let figure = |line: &str| {
        let rest = line.strip_prefix(measure)?.strip_prefix(':')?;
        rest.split_whitespace().next()?.parse::<usize>().ok()
    };
    let kibibytes = status.lines().find_map(figure);
    kibibytes.unwrap_or_else(|| panic!("there is no {measure} in:\n{status}")) << 10
}

/// The best Vulkan device, if there is one. Its absence is reported, or fails the test.
pub fn gpu() -> Option<Target> {
    tachylite_vulkan::testing::has_device().then(Target::gpu)
}

/// The CPU, and the [`gpu`] if there is one.
pub fn targets() -> Vec<Target> {
    [Target::cpu()].into_iter().chain(gpu()).collect()
}

/// The options for one target with nothing behind it.
pub fn only(target: &Target) -> Options {
    Options::new().targets([target.clone()])
}

/// The options of the oracle: the reference evaluator, and no optional pass.
pub fn oracle() -> Options {
    only(&Target::reference()).optimize(false)
}

/// A session for a program in the IR's text form.
pub fn compile(text: &str, options: &Options) -> Result<Session> {
    Session::new(text.parse::<Program>()?, options)
}

/// The outputs for inputs in order, on the host.
pub fn run(session: &Session, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    session.run_ordered(&values(inputs))?.to_tensors()
}

/// Tensors as a session takes them.
pub fn values(tensors: &[Tensor]) -> Vec<Value> {
    tensors.iter().cloned().map(Value::from).collect()
}

/// The oracle's outputs.
#[track_caller]
pub fn expected(text: &str, inputs: &[Tensor]) -> Vec<Tensor> {
    let outputs = compile(text, &oracle()).and_then(|session| run(&session, inputs));
    outputs.unwrap_or_else(|error| panic!("ref: {error}\n{text}"))
}

/// Asserts that a session gives these outputs, and that its first target computed them all.
#[track_caller]
pub fn assert_gives(session: &Session, inputs: &[Tensor], wanted: &[Tensor], tolerance: Tolerance) {
    let target = &session.targets()[0].name;
    let actual = run(session, inputs).unwrap_or_else(|error| panic!("{target}: {error}"));
    let plans = session.prepare(&values(inputs)).expect("it has just run");
    assert_eq!(plans[0].fallbacks(), [], "{target} did not run it all");
    assert_eq!(actual.len(), wanted.len());
    for (position, (actual, wanted)) in actual.iter().zip(wanted).enumerate() {
        if let Err(mismatch) = ordered(actual, wanted, tolerance) {
            panic!("{target}: output {position}: {mismatch}\n{}", plans[0]);
        }
    }
}

/// Asserts that each of the [`targets`] agrees with the oracle on each set of inputs.
#[track_caller]
pub fn assert_agree(text: &str, cases: &[Vec<Tensor>], tolerance: Tolerance) {
    let wanted: Vec<_> = cases.iter().map(|inputs| expected(text, inputs)).collect();
    for target in targets() {
        let session = compile(text, &only(&target)).unwrap_or_else(|error| panic!("{error}"));
        for (inputs, wanted) in cases.iter().zip(&wanted) {
            assert_gives(&session, inputs, wanted, tolerance);
        }
    }
}
