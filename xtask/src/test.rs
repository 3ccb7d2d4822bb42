//! `cargo xtask test`: the whole suite, once for each Vulkan driver.
//!
//! Whatever cannot be set up is a skip. Skips are listed at the end, and under CI they fail.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};

use crate::process::{Run, build};
use crate::python;
use crate::vulkan::{Environment, Runtime, lavapipe_under};
use crate::workspace::{Workspace, variable};

/// Every run selects the same packages, or their features would differ and be built again.
const CARGO_TEST: &str = "test --workspace --no-fail-fast";

pub fn run(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    let tachylite = build(workspace.cargo(CARGO_TEST).arg("--no-run"), "tachylite")?;

    let mut skips = Skips::default();
    let exported = python::export_models(workspace, &[]);
    let models = skips
        .unless("whole models", exported)
        .map(|()| workspace.models(&[]));
    let node_tests = skips.unless("ONNX's node tests", python::write_node_tests(workspace));
    let drivers = drivers(workspace, &tachylite, &mut skips)?;
    // A run that is bound to fail should not take a quarter of an hour to say so.
    skips.forbid_under_ci()?;

    let suite = || {
        let mut command = workspace.cargo(CARGO_TEST);
        command.envs(models.iter().map(|folder| ("TACHYLITE_MODELS", folder)));
        command.envs(
            node_tests
                .iter()
                .map(|folder| ("TACHYLITE_NODE_TESTS", folder)),
        );
        command
    };
    let mut verdicts = Vec::new();
    if drivers.is_empty() {
        verdicts.push(("no Vulkan device", suite().args(arguments).run().is_ok()));
    }
    for (index, (device, environment)) in drivers.iter().enumerate() {
        eprintln!("\n==== Testing with {device} ====\n");
        let mut command = suite();
        // Doc tests are compiled on every run, and once is enough.
        command.args((index > 0 && arguments.is_empty()).then_some("--tests"));
        command.args(arguments).env("TACHYLITE_REQUIRE_GPU", "1");
        verdicts.push((device, environment.apply(&mut command).run().is_ok()));
    }

    for (device, passed) in &verdicts {
        eprintln!(
            "{} with {device}",
            if *passed { "passed" } else { "FAILED" }
        );
    }
    skips.show();
    ensure!(verdicts.iter().all(|(_, passed)| *passed), "tests failed");
    Ok(())
}

/// A hardware GPU if there is one, and both lavapipes; each with the name of its device.
fn drivers(
    workspace: &Workspace,
    tachylite: &Path,
    skips: &mut Skips,
) -> Result<Vec<(String, Environment)>> {
    let recent = "conda-forge's lavapipe, which has cooperative matrices";
    let runtime = skips.unless(recent, Runtime::install(workspace));
    let system = "the system's lavapipe";
    let manifest = lavapipe_under(Path::new("/usr"))
        .ok_or_else(|| anyhow!("it is not installed; Debian has it in mesa-vulkan-drivers"));

    let mut candidates: Vec<(&str, Option<PathBuf>)> = vec![("hardware", None)];
    if let Some(runtime) = &runtime {
        candidates.push((recent, Some(runtime.lavapipe()?)));
    }
    candidates.extend(
        skips
            .unless(system, manifest)
            .map(|manifest| (system, Some(manifest))),
    );

    let mut drivers = Vec::new();
    for (title, manifest) in candidates {
        let environment = Environment::new(manifest.as_deref(), runtime.as_ref())?;
        let probe = environment.probe(tachylite)?;
        if manifest.is_none() && !probe.hardware {
            continue;
        }
        let Some(device) = skips.unless(title, probe.device.map_err(anyhow::Error::msg)) else {
            continue;
        };
        if !probe.validated {
            skips.add(
                &format!("validation on {device}"),
                "the layer could not be loaded",
            );
        }
        drivers.push((device, environment));
    }
    if drivers.is_empty() {
        skips.add("ALL VULKAN TESTS", "no driver could be had");
    }
    Ok(drivers)
}

#[derive(Default)]
struct Skips(Vec<String>);

impl Skips {
    fn add(&mut self, what: &str, why: &str) {
        self.0.push(format!("SKIPPED {what}: {why}"));
    }

    /// The value that `setup` gave, or else a note that `what` is skipped.
    fn unless<T>(&mut self, what: &str, setup: Result<T>) -> Option<T> {
        setup
            .map_err(|error| self.add(what, &format!("{error:#}")))
            .ok()
    }

    fn show(&self) {
        if !self.0.is_empty() {
            let rule = "!".repeat(80);
            eprintln!("\n{rule}\n{}\n{rule}\n", self.0.join("\n"));
        }
    }

    fn forbid_under_ci(&self) -> Result<()> {
        self.show();
        ensure!(
            self.0.is_empty() || variable("CI").is_none(),
            "under CI nothing may be skipped"
        );
        Ok(())
    }
}
