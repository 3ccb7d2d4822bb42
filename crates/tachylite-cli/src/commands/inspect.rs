//! `tachylite inspect`

use std::io::Write;

use anyhow::Result;
use clap::Args;
use tachylite::Session;

use crate::arguments::ModelArguments;
use crate::text::printable;

#[derive(Args)]
pub struct Arguments {
    /// Shows the compiled plan: its regions, why each is where it is, and the bytes copied
    #[arg(long)]
    compiled: bool,

    /// Prints only the compiled plan, as a Graphviz drawing, coloured by target
    #[arg(long)]
    dot: bool,

    #[command(flatten)]
    common: ModelArguments,
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let common = &arguments.common;
    let (mut model, _) = common.model()?;
    if !arguments.dot {
        for (title, ports) in [("inputs", model.inputs()), ("outputs", model.outputs())] {
            writeln!(out, "{title}")?;
            for port in ports {
                writeln!(out, "  {}", printable(&port.to_string()))?;
            }
        }
        writeln!(out)?;
    }

    // What a model becomes depends on the sizes of its inputs.
    let inputs = common.inputs(&mut model)?;
    if !(arguments.compiled || arguments.dot) {
        return Ok(writeln!(out, "{}", model.to_text(&inputs)?.trim_end())?);
    }
    let session = Session::new(&model, &common.options(&model, true)?)?;
    for plan in session.prepare(&inputs)? {
        let text = if arguments.dot {
            plan.to_dot()
        } else {
            plan.to_string()
        };
        writeln!(out, "{}", text.trim_end())?;
    }
    Ok(())
}
