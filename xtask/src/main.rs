//! The project's chores: `cargo xtask help` lists them.
//!
//! What they need besides Rust is installed on first use, outside the checkout, in the folder that
//! [`workspace::Workspace`] names. Nothing else on the machine is changed, except that `windows`
//! installs Debian's packages.

mod bench;
mod c_library;
mod conda;
mod drivers;
mod fuzz;
mod install;
mod portability;
mod process;
mod python;
mod python_clients;
mod quick;
mod sample;
#[cfg(feature = "shaderc")]
mod shaders;
mod test;
mod vulkan;
mod windows;
mod workspace;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{fs, io};

use anyhow::Result;
use clap::Parser;

use process::{Build, Run};
use python::Python;
use workspace::Workspace;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Tachylite's chores")]
enum Task {
    /// Runs the tests that need no downloads and no Python, with a small sample on the GPU
    Quick,
    /// Sets up what the tests need, and runs them on every Vulkan driver that can be had
    Test {
        /// Passed to `cargo test`, such as a filter or `--test models`
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Runs the convolutions of tensors past 4 GiB, on the CPU and on a hardware GPU. Takes 18 GB
    Large,
    /// Checks that memory stays flat over 100,000 runs and 200 sessions
    Soak,
    /// Runs real packages on the Python package, and compares their results with onnxruntime's
    #[command(disable_help_flag = true)]
    PythonClients {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Installs the last commit in each way that users can, and runs minilm with it
    Install(install::Arguments),
    /// Builds the C library, with the links and the pkg-config file that its clients look for
    CLibrary(c_library::Package),
    /// Runs real clients of the C library, and compares their results with onnxruntime's
    CClients(c_library::Clients),
    /// Builds for Windows, and runs the quick tests and minilm under Wine
    Windows {
        /// Passed to the test programs, such as a filter
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Type-checks the workspace for Apple silicon, and for Windows with MSVC
    Platforms,
    /// Runs the kernel suite on the NEON kernels, under emulation
    Neon {
        /// Passed to the test program, such as a filter
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Compares many random graphs with the reference evaluator, on every target
    RandomGraphs {
        /// How many for each target, or a range of seeds as FIRST..END
        #[arg(default_value = "5000")]
        seeds: String,
    },
    /// Fuzzes the importer, the IR's parser and the tensor readers
    Fuzz(fuzz::Arguments),
    /// Compares each node of a model with onnxruntime, on onnxruntime's own inputs
    #[command(disable_help_flag = true)]
    Isolate {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Runs rustfmt, clippy and rustdoc on the Rust, ruff and mypy on the Python, and actionlint
    Lint,
    /// Compiles shaders/ into the SPIR-V that is committed
    Shaders {
        /// Change nothing, and fail if the SPIR-V is out of date
        #[arg(long)]
        check: bool,
    },
    /// Exports the test models with their expected outputs
    #[command(disable_help_flag = true)]
    Models {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Checks Tachylite and times it and its peers in turn: on `models` (the default), `kernels`, ...
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let task = Task::parse();
    let outcome = Workspace::locate().and_then(|workspace| match task {
        Task::Quick => quick::run(&workspace),
        Task::Test { arguments } => test::run(&workspace, &arguments),
        Task::Large => test::large(&workspace),
        Task::Soak => test::soak(&workspace),
        Task::PythonClients { arguments } => python_clients::run(&workspace, &arguments),
        Task::Install(arguments) => install::run(&workspace, &arguments),
        Task::CLibrary(arguments) => c_library::package(&workspace, &arguments),
        Task::CClients(arguments) => c_library::test_clients(&workspace, &arguments),
        Task::Windows { arguments } => windows::run(&workspace, &arguments),
        Task::Platforms => portability::check_platforms(&workspace),
        Task::Neon { arguments } => portability::test_neon(&workspace, &arguments),
        Task::RandomGraphs { seeds } => random_graphs(&workspace, &seeds),
        Task::Fuzz(arguments) => fuzz::run(&workspace, &arguments),
        Task::Isolate { arguments } => isolate(&workspace, &arguments),
        Task::Lint => lint(&workspace),
        Task::Shaders { check } => shaders(&workspace, check),
        Task::Models { arguments } => python::export_models(&workspace, &arguments),
        Task::Bench { arguments } => bench::run(&workspace, &arguments),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn random_graphs(workspace: &Workspace, seeds: &str) -> Result<()> {
    workspace
        .cargo("test --workspace --test random_graphs")
        .env("TACHYLITE_SEEDS", seeds)
        .run()
}

fn isolate(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    let build = Build::of(&mut workspace.cargo("build --release --package tachylite-cli"))?;
    Python::install(workspace)?
        .script("isolate")
        .arg("--tachylite")
        .arg(build.program("tachylite")?)
        .args(arguments)
        .run()
}

fn lint(workspace: &Workspace) -> Result<()> {
    workspace.cargo("fmt --all --check").run()?;
    lint_workflows(workspace)?;

    // With all features xtask links shaderc, whose build script otherwise builds it from source.
    let libraries = vulkan::install_shaderc(workspace)?;
    let cargo = |arguments: &str| {
        let mut command = workspace.cargo(arguments);
        command.env("SHADERC_LIB_DIR", &libraries);
        command
    };
    cargo("clippy --locked --workspace --all-targets --all-features -- -D warnings").run()?;
    portability::check_features(workspace)?;
    cargo("doc --locked --workspace --all-features --lib --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;

    let python = Python::install(workspace)?;
    let ruff = |verb: &str| {
        let mut command = python.module("ruff");
        command
            .args([verb, "--no-cache"])
            .current_dir(workspace.root());
        command
    };
    ruff("check").run()?;
    ruff("format").arg("--check").run()?;
    let package = workspace.root().join("crates/tachylite-python");
    for (folder, sources) in [
        (
            python.tooling(),
            &[
                ".",
                "../../tests/benchmarks",
                "../../tests/c_clients",
                "../../tests/testdata",
            ][..],
        ),
        (&package, &["python", "tests", "examples"]),
    ] {
        python
            .module("mypy")
            .current_dir(folder)
            .arg("--cache-dir")
            .arg(workspace.cached("mypy"))
            .args(sources)
            .run()?;
    }
    Ok(())
}

fn lint_workflows(workspace: &Workspace) -> Result<()> {
    const ACTIONLINT: &str = "actionlint=1.7.12";
    let create = |prefix: &Path| conda::create(prefix, &["--no-deps", ACTIONLINT]);
    let prefix = workspace.installed("actionlint", ACTIONLINT, create)?;
    // Left to find the files itself, it needs a git repository.
    let workflows = fs::read_dir(workspace.root().join(".github/workflows"))?;
    let files: io::Result<Vec<_>> = workflows.map(|entry| Ok(entry?.path())).collect();
    Command::new(prefix.join("bin/actionlint"))
        .args(files?)
        .run()
}

#[cfg(feature = "shaderc")]
fn shaders(workspace: &Workspace, check: bool) -> Result<()> {
    shaders::run(workspace.root(), check)
}

/// Installs shaderc, and hands over to a build of xtask that links it.
#[cfg(not(feature = "shaderc"))]
fn shaders(workspace: &Workspace, check: bool) -> Result<()> {
    let libraries = vulkan::install_shaderc(workspace)?;
    // Cargo itself must not load the libraries that come with shaderc, so it only builds.
    let build = Build::of(
        workspace
            .cargo("build --package xtask --features shaderc")
            .env("SHADERC_LIB_DIR", &libraries),
    )?;
    Command::new(build.program("xtask")?)
        .arg("shaders")
        .args(check.then_some("--check"))
        .env("LD_LIBRARY_PATH", &libraries)
        .env("DYLD_LIBRARY_PATH", &libraries)
        .run()
}
