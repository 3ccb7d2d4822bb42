//! `cargo xtask install`: each way of installing Tachylite, tried outside the checkout.
//!
//! All of them start from a clone of the last commit, and end by running minilm.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::process::Run;
use crate::python::{self, Python};
use crate::workspace::Workspace;

const LARGEST_COMMAND_BYTES: u64 = 20_000_000;

#[derive(Args)]
pub struct Arguments {
    /// The ways to try [default: all]
    ways: Vec<Way>,

    /// Builds with the dev profile, which is quicker and leaves the command's size unchecked
    #[arg(long)]
    debug: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Way {
    /// `cargo install --locked --git`
    Command,
    /// A new crate that depends on the library by git
    Dependency,
    /// The library and the command, from the crates that `cargo package` makes
    Packages,
    /// The wheel, in a new virtual environment
    Wheel,
}

struct Trial<'a> {
    workspace: &'a Workspace,
    /// Emptied at the start.
    folder: PathBuf,
    model: PathBuf,
    debug: bool,
}

pub fn run(workspace: &Workspace, Arguments { ways, debug }: &Arguments) -> Result<()> {
    python::export_models(workspace, &["--models".into(), "minilm".into()])?;
    let trial = Trial {
        workspace,
        folder: workspace.cached("install"),
        model: workspace.models(&[]).join("minilm"),
        debug: *debug,
    };
    if trial.folder.exists() {
        fs::remove_dir_all(&trial.folder)?;
    }
    Command::new("git")
        .args(["clone", "--quiet"])
        .args([workspace.root(), &trial.checkout()])
        .run()?;
    let all = Way::value_variants();
    (if ways.is_empty() { all } else { ways })
        .iter()
        .try_for_each(|way| match way {
            Way::Command => trial.command(),
            Way::Dependency => trial.dependency(),
            Way::Packages => trial.packages(),
            Way::Wheel => trial.wheel(),
        })
}

impl Trial<'_> {
    fn checkout(&self) -> PathBuf {
        self.folder.join("tachylite")
    }

    fn url(&self) -> String {
        format!("file://{}", self.checkout().display())
    }

    /// One folder serves every build, so that the dependencies are built once.
    fn target(&self) -> PathBuf {
        self.workspace.cached("install-target")
    }

    fn cargo(&self, arguments: &str, folder: &Path) -> Command {
        let mut command = self.workspace.cargo(arguments);
        command
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", self.target());
        command
    }

    fn release(&self) -> Option<&'static str> {
        (!self.debug).then_some("--release")
    }

    fn command(&self) -> Result<()> {
        self.cargo(
            "install --locked tachylite-cli --root . --git",
            &self.folder,
        )
        .arg(self.url())
        .args(self.debug.then_some("--debug"))
        .run()?;
        let program = self.folder.join(format!("bin/tachylite{EXE_SUFFIX}"));
        Command::new("strip").arg(&program).run()?;
        let bytes = program.metadata()?.len();
        println!("the stripped command has {bytes} bytes");
        ensure!(
            self.debug || bytes < LARGEST_COMMAND_BYTES,
            "the command should have under {LARGEST_COMMAND_BYTES} bytes"
        );
        Command::new(program)
            .args(["test", "--whole"])
            .arg(&self.model)
            .run()
    }

    fn dependency(&self) -> Result<()> {
        let source = format!("{{ git = {:?} }}", self.url());
        self.consumer(&self.folder.join("by-git"), &source, "[workspace]")
    }

    fn packages(&self) -> Result<()> {
        let folder = self.folder.join("by-packages");
        fs::create_dir(&folder)?;
        let mut names = Vec::new();
        for entry in fs::read_dir(self.checkout().join("crates"))? {
            names.push(entry?.file_name().to_string_lossy().into_owned());
        }
        names.retain(|name| name != "tachylite-python" && name != "tachylite-c");
        self.cargo("package --locked --no-verify", &self.checkout())
            .args(names.iter().flat_map(|name| ["--package", name]))
            .run()?;

        // The unpacked crates stand in for the registry.
        let version = env!("CARGO_PKG_VERSION");
        let mut rest = format!("[workspace]\nmembers = [\"tachylite-cli-{version}\"]\n");
        rest += "[patch.crates-io]\n";
        for name in names {
            let archive = self
                .target()
                .join(format!("package/{name}-{version}.crate"));
            // Packaged files all have one old date, with which cargo would reuse an earlier build.
            Command::new("tar")
                .arg("-xzmf")
                .arg(archive)
                .current_dir(&folder)
                .run()?;
            if name != "tachylite-cli" {
                rest += &format!("{name} = {{ path = \"{name}-{version}\" }}\n");
            }
        }
        self.consumer(&folder, &format!("{version:?}"), &rest)?;
        self.cargo("run --package tachylite-cli", &folder)
            .args(self.release())
            .args(["--", "test", "--whole"])
            .arg(&self.model)
            .run()
    }

    /// Makes and runs a crate that takes the library from `source`. `rest` ends its manifest.
    fn consumer(&self, folder: &Path, source: &str, rest: &str) -> Result<()> {
        fs::create_dir_all(folder.join("src"))?;
        let package = "[package]\nname = \"consumer\"\nversion = \"0.0.0\"\nedition = \"2024\"";
        let manifest = format!("{package}\n[dependencies]\ntachylite = {source}\n{rest}");
        fs::write(folder.join("Cargo.toml"), manifest)?;
        fs::write(
            folder.join("src/main.rs"),
            include_str!("../consumer/main.rs"),
        )?;
        self.cargo("run", folder)
            .args(self.release())
            .arg(&self.model)
            .run()
    }

    fn wheel(&self) -> Result<()> {
        let python = Python::install(self.workspace)?;
        python.install_package_tools()?;
        let (wheels, environment) = (self.folder.join("wheels"), self.folder.join("environment"));
        (python.module("maturin").args(["build", "--locked"]))
            .args(self.release())
            .arg("--out")
            .arg(&wheels)
            .current_dir(self.checkout().join("crates/tachylite-python"))
            .env("CARGO_TARGET_DIR", self.target())
            .run()?;
        let wheel = fs::read_dir(wheels)?
            .next()
            .context("there is no wheel")??;
        python.module("venv").arg(&environment).run()?;
        let clean = || Command::new(python::interpreter_in(&environment));
        // The script reads its data with `onnx`, which the package itself must not need.
        clean()
            .args(["-m", "pip", "install", "--quiet"])
            .arg(wheel.path())
            .run()?;
        clean().args(["-I", "-c", "import tachylite"]).run()?;
        (clean().args(["-m", "pip", "install", "--quiet", "onnx"])).run()?;
        let script = self
            .checkout()
            .join("crates/tachylite-python/tests/installed.py");
        clean().arg("-I").arg(script).arg(&self.model).run()
    }
}
