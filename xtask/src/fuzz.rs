//! `cargo xtask fuzz`: the targets of `tests/fuzz` under libFuzzer, seeded from the tests.
//!
//! Each target's corpus is kept in the cache, so a run goes on where the last one stopped.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::process::Run;
use crate::python::Python;
use crate::workspace::Workspace;

const CARGO_FUZZ: &str = "cargo-fuzz@0.13.2";

/// Longer inputs are slower, and reach no other code.
const LONGEST_INPUT: usize = 6000;

/// An input file this short may hold a shape or axes, which are worth mutating with the model.
const LONGEST_INLINED: usize = 120;

/// Writes NumPy's own files of several kinds into the folder that it is given.
const WRITE_ARRAYS: &str = "import sys, numpy as np
arrays = {kind[1:]: np.ones((2, 3), kind) for kind in ('<f4', '>i8', '|b1', '>U2')}
for name, array in arrays.items(): np.save(f'{sys.argv[1]}/{name}', array.T)
np.savez(f'{sys.argv[1]}/stored', **arrays)
np.savez_compressed(f'{sys.argv[1]}/deflated', **arrays)";

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Target {
    Importer,
    IrText,
    TensorFiles,
}

#[derive(Args)]
pub struct Arguments {
    /// The targets [default: all]
    targets: Vec<Target>,

    /// How long each target runs
    #[arg(long, default_value_t = 180)]
    seconds: u32,

    /// Passed to libFuzzer, such as `-fork=8`
    #[arg(last = true)]
    options: Vec<String>,
}

pub fn run(workspace: &Workspace, arguments: &Arguments) -> Result<()> {
    let tool = workspace.installed("cargo-fuzz", CARGO_FUZZ, |root| {
        let install = format!("install --locked --debug {CARGO_FUZZ} --root");
        workspace.cargo(&install).arg(root).run()
    })?;
    let targets = match &arguments.targets[..] {
        [] => Target::value_variants(),
        chosen => chosen,
    };
    for target in targets {
        let folder = workspace.cached("fuzz").join(target.name());
        let corpus = folder.join("corpus");
        if !corpus.exists() {
            target.seed(workspace, &corpus)?;
        }
        // The code under test is safe Rust, so a sanitizer would only slow it.
        std::process::Command::new(tool.join("bin/cargo-fuzz"))
            .current_dir(workspace.root())
            .args(["run", "--fuzz-dir=tests/fuzz", "--features=libfuzzer"])
            .args(["--sanitizer=none", "--codegen-units=16", target.name()])
            .arg(&corpus)
            .args(["--", "-timeout=5", "-rss_limit_mb=4096"])
            .arg(format!("-max_len={LONGEST_INPUT}"))
            .arg(format!("-max_total_time={}", arguments.seconds))
            .arg(format!("-artifact_prefix={}/", folder.display()))
            .args(&arguments.options)
            .run()?;
    }
    Ok(())
}

impl Target {
    fn name(self) -> &'static str {
        match self {
            Self::Importer => "importer",
            Self::IrText => "ir_text",
            Self::TensorFiles => "tensor_files",
        }
    }

    fn seed(self, workspace: &Workspace, corpus: &Path) -> Result<()> {
        let seeds = match self {
            Self::Importer => models(workspace)?,
            Self::IrText => programs(workspace)?,
            Self::TensorFiles => read_all(&test_files(workspace, "pb")?)?,
        };
        ensure!(!seeds.is_empty(), "{} has no seeds", self.name());
        fs::create_dir_all(corpus)?;
        for (number, seed) in seeds.iter().enumerate() {
            if seed.len() <= LONGEST_INPUT {
                fs::write(corpus.join(number.to_string()), seed)?;
            }
        }
        if matches!(self, Self::TensorFiles) {
            std::process::Command::new(Python::install(workspace)?.interpreter())
                .args(["-c", WRITE_ARRAYS])
                .arg(corpus)
                .run_quietly()?;
        }
        Ok(())
    }
}

fn files_below(folder: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_below(&path, extension)?);
        } else if path.extension().is_some_and(|found| found == extension) {
            files.push(path);
        }
    }
    Ok(files)
}

fn read_all(files: &[PathBuf]) -> Result<Vec<Vec<u8>>> {
    Ok(files.iter().map(fs::read).collect::<Result<_, _>>()?)
}

/// Files of the project's cases, and of ONNX's node tests if `cargo xtask test` has written those.
fn test_files(workspace: &Workspace, extension: &str) -> Result<Vec<PathBuf>> {
    let mut files = files_below(&workspace.root().join("tests/cases"), extension)?;
    let node_tests = workspace.cached("node-tests");
    if node_tests.exists() {
        files.extend(files_below(&node_tests, extension)?);
    }
    Ok(files)
}

/// Each test model, with its short inputs as initializers. Protobuf merges messages that follow
/// each other, so it is enough to append a model whose graph has only that initializer.
fn models(workspace: &Workspace) -> Result<Vec<Vec<u8>>> {
    const GRAPH: u8 = 7 << 3 | 2;
    const INITIALIZER: u8 = 5 << 3 | 2;
    let with_inputs = |file: &PathBuf| {
        let mut model = fs::read(file)?;
        let input = |index| file.with_file_name(format!("test_data_set_0/input_{index}.pb"));
        let tensors = (0..).map_while(|index| fs::read(input(index)).ok());
        for tensor in tensors.skip(1).filter(|file| file.len() <= LONGEST_INLINED) {
            let length = tensor.len() as u8;
            model.extend([GRAPH, length + 2, INITIALIZER, length]);
            model.extend(tensor);
        }
        Ok(model)
    };
    let files = test_files(workspace, "onnx")?;
    files.iter().map(with_inputs).collect()
}

/// The IR in the tests' text files and snapshots.
fn programs(workspace: &Workspace) -> Result<Vec<Vec<u8>>> {
    let mut programs = Vec::new();
    for (folder, extension) in [("crates", "tir"), ("crates", "snap"), ("tests", "snap")] {
        for file in files_below(&workspace.root().join(folder), extension)? {
            let text = fs::read_to_string(file)?;
            // An abridged literal cannot be read back, but a parameter can stand for it.
            let whole = |line: &str| match line.strip_suffix(" {...}") {
                Some(literal) => literal.replace("literal", "parameter \"\" :") + "\n",
                None => line.to_owned() + "\n",
            };
            let lines = text.lines().skip_while(|line| !line.starts_with("module "));
            programs.push(String::from_iter(lines.map(whole)).into_bytes());
        }
    }
    Ok(programs)
}
