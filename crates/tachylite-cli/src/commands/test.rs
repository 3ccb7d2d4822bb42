//! `tachylite test`: folders in the layout of ONNX's backend tests.
//!
//! ```text
//! NAME/model.onnx
//! NAME/data.json                       optional: {"rtol": ..., "atol": ...}
//! NAME/test_data_set_N/input_K.pb      one for each input that has no initializer
//! NAME/test_data_set_N/output_K.pb
//! ```

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;
use tachylite::{Model, Options, Port, Session, Value, onnx};

use crate::arguments::CompileArguments;
use crate::comparison::{Criterion, compare_values, tolerance};
use crate::text::printable;

const MODEL: &str = "model.onnx";

#[derive(Args)]
pub struct Arguments {
    /// A folder with model.onnx and test_data_set_N, or one with such folders below it
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,

    /// The relative tolerance for each element [default: 1e-3; f16: 1e-2]
    #[arg(long, value_name = "ERROR", value_parser = tolerance)]
    rtol: Option<f64>,

    /// The absolute tolerance for each element [default: 1e-5; f16: 1e-3]
    #[arg(long, value_name = "ERROR", value_parser = tolerance)]
    atol: Option<f64>,

    /// Compares each output as a whole, as verify does, instead of element by element
    #[arg(long, conflicts_with_all = ["rtol", "atol"])]
    whole: bool,

    #[command(flatten)]
    compiler: CompileArguments,
}

#[derive(Default, Deserialize)]
struct Tolerances {
    rtol: Option<f64>,
    atol: Option<f64>,
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let mut tests = Vec::new();
    for folder in &arguments.folders {
        let before = tests.len();
        find(folder, &mut tests)?;
        ensure!(
            tests.len() > before,
            "there is no {MODEL} in or below {}",
            folder.display()
        );
    }

    let options = arguments.compiler.amend(Options::new(), true)?;
    let mut failed = 0;
    for folder in &tests {
        let line = match run(folder, arguments, &options) {
            Ok(()) => format!("ok      {}", folder.display()),
            Err(error) => {
                failed += 1;
                format!("FAILED  {}: {error:#}", folder.display())
            }
        };
        writeln!(out, "{}", printable(&line))?;
    }
    writeln!(out, "{} passed, {failed} failed", tests.len() - failed)?;
    ensure!(failed == 0, "{failed} of {} tests failed", tests.len());
    Ok(())
}

fn find(folder: &Path, tests: &mut Vec<PathBuf>) -> Result<()> {
    if folder.join(MODEL).exists() {
        tests.push(folder.to_owned());
        return Ok(());
    }
    for inner in subfolders(folder)? {
        // A link may be a test, but searching below links could go round in circles.
        if !inner.is_symlink() || inner.join(MODEL).exists() {
            find(&inner, tests)?;
        }
    }
    Ok(())
}

fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = paths.with_context(|| format!("listing {}", folder.display()))?;
    paths.retain(|path| path.is_dir());
    paths.sort();
    Ok(paths)
}

fn run(folder: &Path, arguments: &Arguments, options: &Options) -> Result<()> {
    let name = |path: &Path| {
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let mut data_sets = subfolders(folder)?;
    data_sets.retain(|path| name(path).starts_with("test_data_set_"));
    ensure!(!data_sets.is_empty(), "there is no test_data_set_N");

    let criterion = criterion(folder, arguments, options)?;
    let session = Session::new(Model::load(folder.join(MODEL))?, options)?;
    for data_set in &data_sets {
        check(&session, data_set, criterion).with_context(|| name(data_set))?;
    }
    Ok(())
}

fn criterion(folder: &Path, arguments: &Arguments, options: &Options) -> Result<Criterion> {
    let precision = options.get_precision();
    if arguments.whole {
        return Ok(Criterion::Whole {
            precision,
            limit: None,
        });
    }
    let file = folder.join("data.json");
    let own: Tolerances = match file.exists() {
        true => serde_json::from_slice(&fs::read(file)?).context("data.json")?,
        false => Tolerances::default(),
    };
    Ok(Criterion::Elements {
        precision,
        rtol: arguments.rtol.or(own.rtol),
        atol: arguments.atol.or(own.atol),
    })
}

fn check(session: &Session, data_set: &Path, criterion: Criterion) -> Result<()> {
    let model = session.model();
    let expected = read(data_set, "output", model.outputs())?;
    let actual = session.run_ordered(&read(data_set, "input", model.inputs())?)?;
    for ((port, actual), expected) in model.outputs().iter().zip(actual.iter()).zip(&expected) {
        let outcome = compare_values(actual, expected, criterion)?;
        ensure!(
            outcome.passed,
            "output {:?}: {}",
            port.name(),
            outcome.detail
        );
    }
    Ok(())
}

fn read(data_set: &Path, kind: &str, ports: &[Port]) -> Result<Vec<Value>> {
    let file = |index: usize| data_set.join(format!("{kind}_{index}.pb"));
    let count = ports.len();
    ensure!(
        !file(count).exists(),
        "there is {kind}_{count}.pb, but the model has {count} {kind}s"
    );
    (0..count)
        .map(|index| Ok(onnx::read_value(file(index), &ports[index])?))
        .collect()
}
