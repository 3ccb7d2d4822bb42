//! `cargo xtask bench`: runs one of the scripts `xtask/python/bench_NAME.py` on a release build.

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
    let python = Python::install(workspace)?;
    let known = benchmarks(&python)?;
    ensure!(
        known.iter().any(|known| known == name),
        "there is no benchmark {name:?}, only {}",
        known.join(", ")
    );

    python.install_peers()?;
    let build = Build::of(&mut workspace.cargo("build --release --package tachylite-cli"))?;
    python
        .script(&format!("bench_{name}.py"))
        .arg("--tachylite")
        .arg(build.program("tachylite")?)
        .arg("--folder")
        .arg(workspace.models(arguments))
        .args(arguments)
        .run()
}

fn benchmarks(python: &Python) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(python.scripts())? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        let stem = file.strip_suffix(".py");
        names.extend(stem.and_then(|stem| Some(stem.strip_prefix("bench_")?.to_owned())));
    }
    names.sort();
    Ok(names)
}
