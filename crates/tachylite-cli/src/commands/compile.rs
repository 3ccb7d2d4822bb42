//! `tachylite compile`

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use tachylite::Session;

use crate::arguments::{ModelArguments, report_fallbacks};
use crate::text::{printable, tell};

#[derive(Args)]
pub struct Arguments {
    /// The file to write, usually NAME.tachy
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    #[command(flatten)]
    common: ModelArguments,
}

pub fn execute(Arguments { output, common }: &Arguments, out: &mut dyn Write) -> Result<()> {
    let (mut model, _) = common.model()?;
    // Generated inputs would be of size 1, which gets a plan of its own.
    let inputs = (!common.inputs.is_empty()).then(|| common.inputs(&mut model));
    let inputs = inputs.transpose()?;
    let session = Session::new(&model, &common.options(&model, true)?)?;
    if let Some(inputs) = inputs {
        session.prepare(&inputs)?;
    }
    if session.plans().is_empty() {
        tell(
            "note",
            "the inputs' sizes are open, so compiling waits for the first run; \
             --input or --dim compiles now",
        );
    }
    report_fallbacks(&session);
    session.save(output)?;
    let name = printable(&output.to_string_lossy());
    Ok(writeln!(out, "saved {name}")?)
}
