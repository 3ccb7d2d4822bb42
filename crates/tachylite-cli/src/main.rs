//! The `tachylite` command, a thin front over the library. docs/command-line.md is its manual.
//!
//! Results go to standard output; notes, warnings and errors go to standard error.

#![forbid(unsafe_code)]

mod arguments;
mod calibration;
mod commands;
mod comparison;
mod inputs;
mod model;
mod npy;
mod tensor_file;
mod text;
mod values;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use commands::{compile, decode, devices, generate, inspect, perf, run, test, verify};

/// The exit status that clap gives for it.
const WRONG_USAGE: u8 = 2;

/// Compiles and runs ONNX models on the CPU and on Vulkan GPUs
#[derive(Parser)]
#[command(name = "tachylite", version)]
enum Command {
    /// Run a model once, and summarise or save its outputs
    Run(run::Arguments),
    /// Save a model with its weights, options and plans, as one file that runs on any machine
    Compile(compile::Arguments),
    /// Measure a model's latency, and the time of each kernel
    Perf(perf::Arguments),
    /// Reply to a prompt with a language model, or chat with one
    Generate(generate::Arguments),
    /// Continue a prompt by greedy decoding, and time prefill and decode
    Decode(decode::Arguments),
    /// Compare a target's outputs with those of the reference evaluator
    Verify(verify::Arguments),
    /// Run test folders in ONNX's layout: a model, inputs and expected outputs
    Test(test::Arguments),
    /// Show a model's inputs, outputs and IR
    Inspect(inspect::Arguments),
    /// List the devices that models can run on
    Devices(devices::Arguments),
    /// Print a shell completion script
    Completions { shell: Shell },
}

impl Command {
    fn execute(&self, out: &mut dyn Write) -> Result<()> {
        match self {
            Self::Run(arguments) => run::execute(arguments, out),
            Self::Compile(arguments) => compile::execute(arguments, out),
            Self::Perf(arguments) => perf::execute(arguments, out),
            Self::Generate(arguments) => generate::execute(arguments),
            Self::Decode(arguments) => decode::execute(arguments, out),
            Self::Verify(arguments) => verify::execute(arguments, out),
            Self::Test(arguments) => test::execute(arguments, out),
            Self::Inspect(arguments) => inspect::execute(arguments, out),
            Self::Devices(arguments) => devices::execute(arguments, out),
            Self::Completions { shell } => {
                // The generator panics if a write fails.
                let mut script = Vec::new();
                clap_complete::generate(*shell, &mut Self::command(), "tachylite", &mut script);
                Ok(out.write_all(&script)?)
            }
        }
    }
}

fn main() -> ExitCode {
    let command = Command::parse();
    let level = match tachylite::log::level_from_env() {
        Ok(level) => level,
        Err(error) => {
            text::tell("error", error);
            return ExitCode::from(WRONG_USAGE);
        }
    };
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(io::stderr)
        .with_target(false)
        .without_time()
        .init();

    match command.execute(&mut Output) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            text::tell("error", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// Criterion output, for which a reader that has seen enough, such as `head`, is not an error.
struct Output;

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match io::stdout().write(bytes) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(bytes.len()),
            written => written,
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}
