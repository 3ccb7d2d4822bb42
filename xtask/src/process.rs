//! Running other programs, with errors that name them.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};

pub trait Run {
    /// Shows the command, runs it, and fails unless it succeeds.
    fn run(&mut self) -> Result<()>;

    /// Like [`Run::run`], and returns the standard output.
    fn read(&mut self) -> Result<String>;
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
}

fn announce(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name();
    let words = program.into_iter().chain(command.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    let line = words.join(" ");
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

/// Runs a cargo command that builds `binary`, and returns where that went.
pub fn build(cargo: &mut Command, binary: &str) -> Result<PathBuf> {
    let messages = cargo
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok())
        .filter(|message| {
            message["target"]["name"] == binary && message["profile"]["test"] == false
        })
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no program named {binary}"))
}
