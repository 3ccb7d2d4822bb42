//! `tachylite run`

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use tachylite::{Session, Tensor};

use crate::arguments::{ModelArguments, report_fallbacks};
use crate::tensor_file::{self, Format};
use crate::text::{figure, table, targets_of, type_of};
use crate::values::leaves;

#[derive(Args)]
pub struct Arguments {
    /// Writes the outputs into this folder, as output_0, output_1 and so on
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,

    /// The format of the files in --output-dir
    #[arg(long, value_enum, value_name = "FORMAT", default_value_t = Format::Npy)]
    output_format: Format,

    #[command(flatten)]
    common: ModelArguments,
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let common = &arguments.common;
    let (mut model, _) = common.model()?;
    let inputs = common.inputs(&mut model)?;
    // A folder that cannot be made should not cost a long run.
    if let Some(folder) = &arguments.output_dir {
        fs::create_dir_all(folder).with_context(|| format!("making {}", folder.display()))?;
    }
    let session = Session::new(&model, &common.options(&model, true)?)?;
    let outputs = session.run_ordered(&inputs)?;
    report_fallbacks(&session);

    let mut rows = Vec::new();
    for (name, value) in outputs.names().zip(outputs.iter()) {
        let tensors = leaves(value)?;
        if tensors.is_empty() {
            rows.push(vec![name.to_owned(), "nothing".to_owned()]);
        }
        for (indices, tensor) in tensors {
            rows.push(vec![
                format!("{name}{indices:#}"),
                type_of(&tensor),
                summary(&tensor),
            ]);
        }
    }
    if let Some(folder) = &arguments.output_dir {
        tensor_file::write(folder, arguments.output_format, &outputs, &model)?;
    }
    writeln!(out, "ran on {}", targets_of(&session))?;
    Ok(table(out, rows, |_| false)?)
}

/// A few elements are shown as they are; more, by their range and mean.
fn summary(tensor: &Tensor) -> String {
    const MOST_SHOWN: usize = 6;
    if let Ok(strings) = tensor.to_strings() {
        let more = if strings.len() > MOST_SHOWN {
            " and more"
        } else {
            ""
        };
        return format!("{:?}{more}", &strings[..strings.len().min(MOST_SHOWN)]);
    }
    let elements = tensor.to_f64_vec();
    if elements.len() <= MOST_SHOWN {
        let figures: Vec<_> = elements.into_iter().map(figure).collect();
        return format!("[{}]", figures.join(", "));
    }
    let numbers = || elements.iter().copied().filter(|element| !element.is_nan());
    let count = numbers().count();
    let least = figure(numbers().fold(f64::NAN, f64::min));
    let greatest = figure(numbers().fold(f64::NAN, f64::max));
    let mean = figure(numbers().sum::<f64>() / count as f64);
    match elements.len() - count {
        0 => format!("min {least}, max {greatest}, mean {mean}"),
        others => format!("min {least}, max {greatest}, mean {mean}, {others} NaN"),
    }
}
