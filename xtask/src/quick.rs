//! `cargo xtask quick`: the tests for the edit loop. It installs nothing and needs no Python.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::drivers::{self, Skips};
use crate::process::{Build, Run};
use crate::sample;
use crate::test::{CARGO_TEST, skipping};
use crate::vulkan::{Environment, Runtime};
use crate::workspace::Workspace;

/// Without these, the tests that need exported data or Python do nothing.
const NEEDING_PYTHON: [&str; 5] = [
    "TACHYLITE_PYTHON",
    "TACHYLITE_MODELS",
    "TACHYLITE_DECODERS",
    "TACHYLITE_EXPORTS",
    "TACHYLITE_NODE_TESTS",
];

/// Parts of the names of tests that take many seconds each.
const SLOW: [&str; 1] = ["sixteen_million"];

/// The GPU runs every Nth of the kernel suite's cases.
const GPU_STRIDE: &str = "23";

/// Makes a `cargo test`, which is ready for the test programs' arguments, run only the quick tests.
pub fn select(cargo_test: &mut Command) -> &mut Command {
    for name in NEEDING_PYTHON {
        cargo_test.env_remove(name);
    }
    cargo_test.args(skipping(&SLOW))
}

pub fn run(workspace: &Workspace) -> Result<()> {
    // Without `--tests` cargo would make another build of every crate, which the runs do not use.
    let build = Build::of(workspace.cargo(CARGO_TEST).args(["--tests", "--no-run"]))?;
    let (start, sample) = (Instant::now(), sample::choose(workspace)?);
    let cargo_test = |selection: &str| -> Command {
        let mut command = workspace.cargo(&format!("{CARGO_TEST} --quiet {selection}"));
        select(&mut command).env(sample.0, &sample.1);
        command
    };

    let mut on_cpu = cargo_test("--tests --");
    Environment::without_drivers()
        .apply(&mut on_cpu)
        .env_remove("TACHYLITE_REQUIRE_GPU");
    let mut outcomes = vec![on_cpu.run()];

    let (runtime, tachylite) = (Runtime::find(workspace), build.program("tachylite")?);
    let drivers = drivers::find(runtime.as_ref(), tachylite, &mut Skips::default())?;
    let gpu = match drivers.first() {
        Some(driver) => {
            let mut on_gpu = cargo_test("--test kernels --test device -- --skip on_cpu");
            driver
                .apply(&mut on_gpu)
                .env("TACHYLITE_CASE_STRIDE", GPU_STRIDE);
            outcomes.push(on_gpu.run());
            let device = &driver.device;
            format!(
                "all on the GPU but its device tests and every {GPU_STRIDE}rd kernel case, which ran on {device}"
            )
        }
        None => "all on the GPU, since there is no Vulkan driver".to_owned(),
    };

    eprintln!(
        "\nThe quick tests took {:.0?}. They leave out what only `cargo xtask test` runs:
  - {gpu}
  - ONNX's node tests, whole models, language models and the Python package
  - the examples in the documentation
  - the slow tests named {}",
        start.elapsed(),
        SLOW.join(", ")
    );
    ensure!(outcomes.iter().all(Result::is_ok), "tests failed");
    Ok(())
}
