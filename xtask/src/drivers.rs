//! The Vulkan drivers that the tests run on.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, anyhow, ensure};

use crate::vulkan::{Environment, Runtime, lavapipe_under};
use crate::workspace::variable;

pub const RECENT_LAVAPIPE: &str = "conda-forge's lavapipe, which has cooperative matrices";

pub struct Driver {
    pub device: String,
    pub is_hardware: bool,
    environment: Environment,
}

impl Driver {
    /// Makes a test command use this driver, and fail if it finds no device.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.environment
            .apply(command)
            .env("TACHYLITE_REQUIRE_GPU", "1")
    }
}

/// A hardware GPU if there is one, and both lavapipes.
pub fn find(runtime: Option<&Runtime>, tachylite: &Path, skips: &mut Skips) -> Result<Vec<Driver>> {
    let system = "the system's lavapipe";
    let manifest = lavapipe_under(Path::new("/usr"))
        .ok_or_else(|| anyhow!("it is not installed; Debian has it in mesa-vulkan-drivers"));

    let mut candidates: Vec<(&str, Option<PathBuf>)> = vec![("hardware", None)];
    if let Some(runtime) = runtime {
        candidates.push((RECENT_LAVAPIPE, Some(runtime.lavapipe()?)));
    }
    candidates.extend(
        skips
            .unless(system, manifest)
            .map(|manifest| (system, Some(manifest))),
    );

    let mut drivers = Vec::new();
    for (title, manifest) in candidates {
        let environment = Environment::new(manifest.as_deref(), runtime)?;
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
        drivers.push(Driver {
            device,
            is_hardware: probe.hardware,
            environment,
        });
    }
    if drivers.is_empty() {
        skips.add("ALL VULKAN TESTS", "no driver could be had");
    }
    Ok(drivers)
}

/// What could not be set up.
#[derive(Default)]
pub struct Skips(Vec<String>);

impl Skips {
    pub fn add(&mut self, what: &str, why: &str) {
        self.0.push(format!("SKIPPED {what}: {why}"));
    }

    /// The value that `setup` gave, or else a note that `what` is skipped.
    pub fn unless<T>(&mut self, what: &str, setup: Result<T>) -> Option<T> {
        setup
            .map_err(|error| self.add(what, &format!("{error:#}")))
            .ok()
    }

    pub fn show(&self) {
        if !self.0.is_empty() {
            let rule = "!".repeat(80);
            eprintln!("\n{rule}\n{}\n{rule}\n", self.0.join("\n"));
        }
    }

    pub fn forbid_under_ci(&self) -> Result<()> {
        self.show();
        ensure!(
            self.0.is_empty() || variable("CI").is_none(),
            "under CI nothing may be skipped"
        );
        Ok(())
    }
}
