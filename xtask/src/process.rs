//! Running other programs, with errors that name them.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Shows the command, runs it, and fails unless it succeeds.
    fn run(&mut self) -> Result<()>;

    /// Like [`Run::run`], and returns the standard output.
    fn read(&mut self) -> Result<String>;

    /// Runs the command unseen. If it fails, what it printed is in the error.
    fn run_quietly(&mut self) -> Result<()>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let line = announce(self);
        let status = self
            .status()
            .with_context(|| format!("starting `{line}`"))?;
        expect_success(&line, status)
    }

    fn read(&mut self) -> Result<String> {
        let line = announce(self);
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("starting `{line}`"))?;
        expect_success(&line, output.status)?;
        Ok(String::from_utf8(output.stdout)?)
    }

    fn run_quietly(&mut self) -> Result<()> {
        let line = describe(self);
        let output = self
            .output()
            .with_context(|| format!("starting `{line}`"))?;
        let (status, printed) = (output.status, [output.stdout, output.stderr].concat());
        let printed = String::from_utf8_lossy(&printed);
        ensure!(
            status.success(),
            "`{line}` failed with {status}:\n{printed}"
        );
        Ok(())
    }
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name();
    let words = program.into_iter().chain(command.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    words.join(" ")
}

fn announce(command: &Command) -> String {
    let line = describe(command);
    eprintln!("$ {line}");
    line
}

fn expect_success(line: &str, status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "`{line}` failed with {status}");
    Ok(())
}

/// Whether `program` is on the search path and starts.
pub fn exists(program: &str) -> bool {
    let output = Command::new(program).arg("--version").output();
    output.is_ok_and(|output| output.status.success())
}

/// A program that cargo built.
pub struct Artifact {
    pub name: String,
    pub executable: PathBuf,
    pub package_folder: PathBuf,
    pub is_test: bool,
}

pub struct Build(pub Vec<Artifact>);

impl Build {
    /// Runs a cargo command that builds programs or shared libraries.
    pub fn of(cargo: &mut Command) -> Result<Self> {
        let messages = cargo
            .arg("--message-format=json-render-diagnostics")
            .read()?;
        let artifact = |line: &str| {
            let message: serde_json::Value = serde_json::from_str(line).ok()?;
            let file = match message["target"]["kind"][0].as_str()? {
                "cdylib" => &message["filenames"][0],
                _ => &message["executable"],
            };
            Some(Artifact {
                name: message["target"]["name"].as_str()?.to_owned(),
                executable: file.as_str()?.into(),
                package_folder: Path::new(message["manifest_path"].as_str()?)
                    .parent()?
                    .into(),
                is_test: message["profile"]["test"] == true,
            })
        };
        Ok(Self(messages.lines().filter_map(artifact).collect()))
    }

    pub fn program(&self, name: &str) -> Result<&Path> {
        let found = self
            .0
            .iter()
            .find(|artifact| artifact.name == name && !artifact.is_test);
        Ok(&found
            .with_context(|| format!("cargo built no program named {name}"))?
            .executable)
    }
}
