//! Checks that the source compiles with fewer features, and for Windows.

use anyhow::Result;

use crate::conda;
use crate::process::Run;
use crate::workspace::Workspace;

/// The library with each part alone and with none, and the command with all that it can lack.
const SELECTIONS: [&str; 4] = [
    "--package tachylite",
    "--package tachylite --features onnx",
    "--package tachylite --features vulkan",
    "--package tachylite-cli",
];

const WINDOWS: &str = "x86_64-pc-windows-msvc";

pub fn check_features(workspace: &Workspace) -> Result<()> {
    SELECTIONS.iter().try_for_each(|selection| {
        let arguments = format!("clippy --locked --no-default-features {selection} -- -D warnings");
        workspace.cargo(&arguments).run()
    })
}

/// The Hub's client is left out, since its TLS needs a C compiler for Windows.
pub fn check_windows(workspace: &Workspace) -> Result<()> {
    // The standard library must be of exactly the compiler's release.
    let release = workspace.cargo("--version").read()?;
    let release = release.split(' ').nth(1).unwrap_or_default();
    let package = format!("rust-std-{WINDOWS}={release}");
    let root = workspace.installed("std-windows", &package, |prefix| {
        conda::create(prefix, &["--no-deps", &package])
    })?;
    workspace
        .cargo("check --locked --package tachylite-cli --no-default-features --features vulkan")
        .args(["--target", WINDOWS])
        .env(
            "CARGO_ENCODED_RUSTFLAGS",
            format!("--sysroot={}", root.display()),
        )
        .run()
}
