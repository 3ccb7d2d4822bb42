//! Checks that the source compiles with fewer features, and for systems that are not at hand.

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

const OTHER_SYSTEMS: [&str; 2] = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

pub fn check_features(workspace: &Workspace) -> Result<()> {
    SELECTIONS.iter().try_for_each(|selection| {
        let arguments = format!("clippy --locked --no-default-features {selection} -- -D warnings");
        workspace.cargo(&arguments).run()
    })
}

/// The Hub's client is left out, since its TLS needs a C compiler for the other system.
pub fn check_other_systems(workspace: &Workspace) -> Result<()> {
    OTHER_SYSTEMS.iter().try_for_each(|system| {
        let package = format!("rust-std-{system}={}", env!("CARGO_PKG_RUST_VERSION"));
        let root = workspace.installed(&format!("std-{system}"), &package, |prefix| {
            conda::create(prefix, &["--no-deps", &package])
        })?;
        workspace
            .cargo("check --locked --package tachylite-cli --no-default-features --features vulkan")
            .args(["--target", system])
            .env(
                "CARGO_ENCODED_RUSTFLAGS",
                format!("--sysroot={}", root.display()),
            )
            .run()
    })
}
