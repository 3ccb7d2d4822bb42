//! Checks that the source compiles with fewer features and for Windows, and that the NEON kernels work.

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

const WINDOWS: &str = "x86_64-pc-windows-msvc";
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

/// The Hub's client is left out, since its TLS needs a C compiler for Windows.
pub fn check_windows(workspace: &Workspace) -> Result<()> {
    let root = install_for_compiler(workspace, "std-windows", &format!("rust-std-{WINDOWS}"))?;
    workspace
        .cargo("check --locked --package tachylite-cli --no-default-features --features vulkan")
        .args(["--target", WINDOWS])
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            format!("--sysroot={}", root.display()),
        )
        .run()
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
    let mut cargo =
        workspace.cargo("test --locked --package tachylite-kernel-tests --test kernels");
    cargo.args([
        "--no-default-features",
        "--features",
        "cpu",
        "--target",
        ARM,
    ]);
    // Build scripts watch `RUSTC_BOOTSTRAP`, so sharing a folder would make other builds start over.
    cargo.args(["--target-dir", "target/neon"]);

    // Without rustup's standard library for Arm, it is built from source.
    let sysroot = Command::new("rustc")
        .args(["--print", "sysroot"])
        .current_dir(workspace.root())
        .read()?;
    if !Path::new(sysroot.trim())
        .join("lib/rustlib")
        .join(ARM)
        .exists()
    {
        let source = install_for_compiler(workspace, "std-source", "rust-src")?;
        cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1").env(
            "__CARGO_TESTS_ONLY_SRC_ROOT",
            source.join("lib/rustlib/src/rust/library"),
        );
    }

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

/// Installs a part of Rust from conda-forge, of exactly the compiler's release.
fn install_for_compiler(workspace: &Workspace, folder: &str, package: &str) -> Result<PathBuf> {
    let release = workspace.cargo("--version").read()?;
    let release = release.split(' ').nth(1).unwrap_or_default();
    let package = format!("{package}={release}");
    workspace.installed(folder, &package, |prefix| {
        conda::create(prefix, &["--no-deps", &package])
    })
}
