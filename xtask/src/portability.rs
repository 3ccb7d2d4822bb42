//! Checks that the source compiles with fewer features and for other systems, and that the NEON kernels work.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{self, Run};
use crate::workspace::Workspace;
use crate::{conda, sample};

/// The library with each part alone and with none, and the command with all that it can lack.
const SELECTIONS: [&str; 4] = [
    "--package tachylite",
    "--package tachylite --features onnx",
    "--package tachylite --features vulkan",
    "--package tachylite-cli",
];

const UNLINKED: [&str; 2] = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];
const ARM: &str = "aarch64-unknown-linux-gnu";

/// QEMU's processors: one with i8mm and `bf16`, one with only the dot product, and one with neither.
/// Pointer authentication is very slow to emulate.
const ARM_PROCESSORS: [&str; 3] = ["max,pauth=off", "neoverse-n1", "cortex-a72"];

/// The tests of the kernels that depend on those features.
const FEATURE_TESTS: &str = "matrix_instructions::";

pub fn check_features(workspace: &Workspace) -> Result<()> {
    SELECTIONS.iter().try_for_each(|selection| {
        let arguments = format!("clippy --locked --no-default-features {selection} -- -D warnings");
        workspace.cargo(&arguments).run()
    })
}

/// Runs clippy on the whole workspace for systems whose SDKs cannot be had here.
pub fn check_platforms(workspace: &Workspace) -> Result<()> {
    for target in UNLINKED {
        let mut clippy = cross(
            workspace,
            "clippy --locked --workspace --all-targets",
            target,
        )?;
        // Nothing is linked, so the C and C++ parts need not be compiled.
        let stand_in = workspace.root().join("xtask/cross/no-compiler");
        for tool in ["CC", "CXX", "AR"] {
            clippy.env(format!("{tool}_{target}"), &stand_in);
        }
        (clippy.env("SDKROOT", workspace.root()))
            .args(["--", "-D", "warnings"])
            .run()?;
    }
    Ok(())
}

/// Runs the kernel suite for 64-bit Arm under QEMU: first all of the feature tests on each processor,
/// and then the others, to which the `arguments` go, on the first.
pub fn test_neon(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    for processor in ARM_PROCESSORS {
        let mut suite = emulated_suite(workspace, processor)?;
        (suite.env_remove("TACHYLITE_CASE_STRIDE").arg(FEATURE_TESTS)).run()?;
    }
    let mut suite = emulated_suite(workspace, ARM_PROCESSORS[0])?;
    suite.args(["--skip", FEATURE_TESTS]).args(arguments).run()
}

/// The command that builds the suite and runs it, ready for the test program's arguments.
fn emulated_suite(workspace: &Workspace, processor: &str) -> Result<Command> {
    let (linker, emulator) = ("aarch64-linux-gnu-gcc", "qemu-aarch64");
    ensure!(
        process::exists(linker) && process::exists(emulator),
        "this needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user"
    );
    let test = "test --locked --package tachylite-kernel-tests --test kernels";
    let mut cargo = cross(workspace, test, ARM)?;
    cargo.args(["--no-default-features", "--features", "cpu"]);

    let runner = format!("{emulator} -cpu {processor} -L /usr/aarch64-linux-gnu");
    let (variable, number) = sample::choose(workspace)?;
    cargo
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", linker)
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", runner)
        .env("TACHYLITE_ONLY_ISA", "neon")
        .env(variable, number)
        .arg("--");
    Ok(cargo)
}

/// Cargo, building for another `target`.
pub fn cross(workspace: &Workspace, arguments: &str, target: &str) -> Result<Command> {
    let mut cargo = workspace.cargo(arguments);
    // Build scripts watch `RUSTC_BOOTSTRAP`, so sharing a folder would make other builds start over.
    cargo.args(["--target", target, "--target-dir", "target/cross"]);
    if let Some(source) = std_source(workspace, target)? {
        (cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1"))
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
    }
    Ok(cargo)
}

/// The source of the compiler's standard library, unless rustup has a build of it for `target`.
pub fn std_source(workspace: &Workspace, target: &str) -> Result<Option<PathBuf>> {
    let sysroot = Command::new("rustc")
        .args(["--print", "sysroot"])
        .current_dir(workspace.root())
        .read()?;
    let builds = Path::new(sysroot.trim()).join("lib/rustlib");
    if builds.join(target).exists() {
        return Ok(None);
    }
    let release = workspace.cargo("--version").read()?;
    let package = format!("rust-src={}", release.split(' ').nth(1).unwrap_or_default());
    let prefix = workspace.installed("std-source", &package, |prefix| {
        conda::create(prefix, &["--no-deps", &package])
    })?;
    Ok(Some(prefix.join("lib/rustlib/src/rust/library")))
}
