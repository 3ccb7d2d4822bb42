//! `cargo xtask python-clients`: programs that were written for onnxruntime, on a release build of the
//! Python package.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::Result;

use crate::process::{Build, Run};
use crate::python::Python;
use crate::workspace::Workspace;

const SCRIPT: &str = "crates/tachylite-python/tests/clients/compare.py";

pub fn run(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    let python = Python::install(workspace)?;
    let packages = ["clients", "more-clients", "optimum"]
        .into_iter()
        .map(|name| python.install_apart(workspace, name))
        .collect::<Result<Vec<_>>>()?;
    let build = Build::of(&mut workspace.cargo("build --release --package tachylite-python"))?;
    Command::new(python.interpreter())
        .arg(workspace.root().join(SCRIPT))
        .arg("--library")
        .arg(build.program("tachylite_python")?)
        .arg("--folder")
        .arg(workspace.cached("client-assets"))
        .args(arguments)
        .env("PYTHONPATH", env::join_paths(packages)?)
        .run()
}
