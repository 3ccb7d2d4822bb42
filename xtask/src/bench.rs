//! `cargo xtask bench`: runs one of the modules of `tests/benchmarks` on a release build.

use std::ffi::OsString;
use std::fs;

use anyhow::{Result, ensure};

use crate::process::{Build, Run};
use crate::python::Python;
use crate::workspace::Workspace;

/// `arguments` may start with the name of a benchmark. The others go to its script.
pub fn run(workspace: &Workspace, arguments: &[OsString]) -> Result<()> {
    let word = arguments.first().and_then(|word| word.to_str());
    let (name, arguments) = match word.filter(|word| !word.starts_with('-')) {
        Some(name) => (name, &arguments[1..]),
        None => ("models", arguments),
    };
    let known = benchmarks(workspace)?;
    ensure!(
        known.iter().any(|known| known == name),
        "there is no benchmark {name:?}, only {}",
        known.join(", ")
    );

    let python = Python::install(workspace)?;
    python.install_peers()?;
    let build = Build::of(&mut workspace.cargo("build --release --package tachylite-cli"))?;
    python
        .script(&format!("benchmarks.{name}"))
        .arg("--tachylite")
        .arg(build.program("tachylite")?)
        .arg("--folder")
        .arg(workspace.models(arguments))
        .args(arguments)
        .run()
}

fn benchmarks(workspace: &Workspace) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(workspace.root().join("tests/benchmarks"))? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        let stem = file.strip_suffix(".py");
        names.extend(stem.filter(|&stem| stem != "__init__").map(str::to_owned));
    }
    names.sort();
    Ok(names)
}
