//! `cargo xtask test`: the whole suite, and its Vulkan tests again for each further driver.
//!
//! Whatever cannot be set up is a skip. Skips are listed at the end, and under CI they fail.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};

use crate::drivers::{self, Driver, RECENT_LAVAPIPE, Skips};
use crate::process::{Artifact, Build, Run};
use crate::python::{self, Python};
use crate::vulkan::Runtime;
use crate::workspace::Workspace;
use crate::{c_library, sample};

/// Every run selects the same packages, or their features would differ and be built again.
pub const CARGO_TEST: &str = "test --workspace --no-fail-fast";

/// The packages whose tests depend on the driver.
const USING_VULKAN: [&str; 3] = ["crates/tachylite-vulkan", "tests", "tests/kernels"];

/// A test with one of these in its name has nothing to learn from a second driver.
const NOT_REPEATED: [&str; 2] = ["on_cpu", "one_driver"];

/// An ignored test with this in its name is too slow for a software device, and no other.
const NEEDS_HARDWARE: &str = "on_hardware";

pub fn run(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    let mut skips = Skips::default();
    // Installing mostly waits for the network, which leaves the cores to the compiler.
    let (build, data) = thread::scope(|scope| {
        let data = scope.spawn(|| prepare_data(workspace, &mut skips));
        let build = Build::of(workspace.cargo(CARGO_TEST).arg("--no-run"));
        (build, data.join().expect("preparing data does not panic"))
    });
    let build = build?;
    let runtime = skips.unless(RECENT_LAVAPIPE, Runtime::install(workspace));
    let drivers = drivers::find(runtime.as_ref(), build.program("tachylite")?, &mut skips)?;
    // A run that is bound to fail should not take a quarter of an hour to say so.
    skips.forbid_under_ci()?;

    let suite = Suite {
        workspace,
        build: &build,
        data: &data,
        sample: sample::choose(workspace)?,
    };
    let verdicts = suite.run(&drivers, arguments);
    for Verdict {
        device,
        time,
        failures,
    } in &verdicts
    {
        let word = if failures.is_empty() {
            "passed"
        } else {
            "FAILED"
        };
        eprintln!("{word} in {time:.0?} with {device}");
        for failure in failures {
            eprintln!("    {failure:#}");
        }
    }
    skips.show();
    let (variable, number) = &suite.sample;
    ensure!(
        verdicts.iter().all(|verdict| verdict.failures.is_empty()),
        "tests failed, with {variable}={number}"
    );
    Ok(())
}

/// The convolutions of tensors past 4 GiB, on whichever Vulkan driver the environment has.
pub fn large(workspace: &Workspace) -> Result<()> {
    workspace
        .cargo(CARGO_TEST)
        .args(["--test", "kernels", "--"])
        .args(["--ignored", "past_4_gib"])
        .run()
}

/// The long form of the test of memory, on whichever Vulkan driver the environment has.
pub fn soak(workspace: &Workspace) -> Result<()> {
    let test = "--test stress -- --ignored --nocapture flat_for_long";
    workspace.cargo(CARGO_TEST).args(test.split(' ')).run()
}

/// The tests, built and with their data.
struct Suite<'a> {
    workspace: &'a Workspace,
    build: &'a Build,
    data: &'a [(&'static str, PathBuf)],
    sample: (&'static str, String),
}

struct Verdict {
    device: String,
    time: Duration,
    failures: Vec<anyhow::Error>,
}

impl Suite<'_> {
    fn run(&self, drivers: &[Driver], arguments: &[OsString]) -> Vec<Verdict> {
        let cargo_test = || {
            let mut command = self.workspace.cargo(CARGO_TEST);
            command.args(arguments);
            command
        };
        let Some((first, others)) = drivers.split_first() else {
            return vec![self.attempt(None, [cargo_test()], Command::run)];
        };
        if !arguments.is_empty() {
            let attempt = |driver| self.attempt(Some(driver), [cargo_test()], Command::run);
            return drivers.iter().map(attempt).collect();
        }

        let mut commands = vec![cargo_test()];
        commands[0].arg("--").args(skipping(&left_out()));
        if first.is_hardware {
            let mut slow = cargo_test();
            slow.args(["--tests", "--", "--ignored", NEEDS_HARDWARE]);
            commands.push(slow);
        }
        // A program's last test leaves cores idle, so the other drivers run meanwhile.
        thread::scope(|scope| {
            let repeat = |driver| self.attempt(Some(driver), self.repeats(), Command::run_quietly);
            let repeated = scope.spawn(move || others.iter().map(repeat).collect::<Vec<_>>());
            let mut verdicts = vec![self.attempt(Some(first), commands, Command::run)];
            verdicts.extend(repeated.join().expect("running programs does not panic"));
            verdicts
        })
    }

    fn attempt(
        &self,
        driver: Option<&Driver>,
        commands: impl IntoIterator<Item = Command>,
        run: fn(&mut Command) -> Result<()>,
    ) -> Verdict {
        let start = Instant::now();
        let failures = commands.into_iter().filter_map(|mut command| {
            command
                .envs(self.data.iter().cloned())
                .env(self.sample.0, &self.sample.1);
            if let Some(driver) = driver {
                driver.apply(&mut command);
            }
            run(&mut command).err()
        });
        Verdict {
            failures: failures.collect(),
            time: start.elapsed(),
            device: driver
                .map_or("no Vulkan device", |driver| &driver.device)
                .to_owned(),
        }
    }

    /// The test programs that each further driver runs. Cargo cannot choose packages without
    /// building them again, so they are started as it would start them.
    fn repeats(&self) -> impl Iterator<Item = Command> {
        let folders = USING_VULKAN.map(|folder| self.workspace.root().join(folder));
        let chosen = move |test: &&Artifact| test.is_test && folders.contains(&test.package_folder);
        self.build.0.iter().filter(chosen).map(|test| {
            let mut command = Command::new(&test.executable);
            command
                .args(names_in("TACHYLITE_REPEAT"))
                .args(skipping(&NOT_REPEATED))
                .current_dir(&test.package_folder)
                .env("CARGO_MANIFEST_DIR", &test.package_folder)
                .env("INSTA_WORKSPACE_ROOT", self.workspace.root());
            command
        })
    }
}

/// Parts of the names of tests that are not to run. A whole module, `NAME::`, may be a model's.
fn left_out() -> Vec<String> {
    names_in("TACHYLITE_SKIP")
}

fn names_in(variable: &str) -> Vec<String> {
    let names = env::var(variable).unwrap_or_default();
    names.split_whitespace().map(String::from).collect()
}

pub fn skipping(names: &[impl AsRef<str>]) -> impl Iterator<Item = &str> {
    names.iter().flat_map(|name| ["--skip", name.as_ref()])
}

/// The variables that tell the tests where what needs Python is.
fn prepare_data(workspace: &Workspace, skips: &mut Skips) -> Vec<(&'static str, PathBuf)> {
    let everything = "whole models, ONNX's node tests and the Python package";
    let Some(python) = skips.unless(everything, Python::install(workspace)) else {
        return Vec::new();
    };
    let mut data = vec![("TACHYLITE_PYTHON", python.interpreter().to_owned())];
    skips.unless("the Ray example", python.install_package_tools());
    let clients = python.install_apart(workspace, "clients");
    if let Some(folder) = skips.unless("programs written for onnxruntime", clients) {
        data.push(("TACHYLITE_PYTHON_CLIENTS", folder));
    }
    let left_out = left_out();
    let unused = left_out.iter().filter_map(|name| name.strip_suffix("::"));
    let choice = Vec::from_iter(["--without"].into_iter().chain(unused).map(OsString::from));
    if skips
        .unless("whole models", python::export_models(workspace, &choice))
        .is_some()
    {
        let (models, folder) = (workspace.models(&[]), workspace.cached("decoders"));
        let written = python
            .script("testdata.decoder_tests")
            .args([&folder, &models])
            .run();
        if skips.unless("language models", written).is_some() {
            data.push(("TACHYLITE_DECODERS", folder));
        }
        data.push(("TACHYLITE_MODELS", models));
    }
    let exported = python.export_language_models(workspace);
    if let Some(folder) = skips.unless("the exporters' language models", exported) {
        data.push(("TACHYLITE_EXPORTS", folder));
        let installed = c_library::install_headers(workspace);
        data.extend(
            (skips.unless("the C library's clients", installed))
                .map(|folder| ("TACHYLITE_C_CLIENTS", folder)),
        );
    }
    let folder = workspace.cached("node-tests");
    let written = python.script("testdata.node_tests").arg(&folder).run();
    if skips.unless("ONNX's node tests", written).is_some() {
        data.push(("TACHYLITE_NODE_TESTS", folder));
    }
    data
}
