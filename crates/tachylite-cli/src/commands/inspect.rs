//! `tachylite inspect`

use std::io::Write;

use anyhow::Result;
use clap::Args;
use tachylite::{Metadata, Session};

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
        write_metadata(&model.metadata()?, out)?;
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

/// The fields that are not empty. A long one, such as a vocabulary, is cut short.
fn write_metadata(metadata: &Metadata, out: &mut dyn Write) -> Result<()> {
    const LONGEST: usize = 200;
    let producer = format!("{} {}", metadata.producer_name, metadata.producer_version);
    let version = metadata.version.map(|version| version.to_string());
    let fields = [
        ("producer", producer.trim()),
        ("domain", &metadata.domain),
        ("version", version.as_deref().unwrap_or_default()),
        ("description", &metadata.description),
        ("graph", &metadata.graph_name),
        ("graph description", &metadata.graph_description),
    ];
    let properties = (metadata.properties.iter()).map(|(key, value)| (&**key, &**value));
    let fields = fields.into_iter().filter(|(_, text)| !text.is_empty());
    for (number, (name, text)) in fields.chain(properties).enumerate() {
        if number == 0 {
            writeln!(out, "metadata")?;
        }
        let end = text.floor_char_boundary(LONGEST);
        let rest = match text.len() - end {
            0 => String::new(),
            count => format!("... ({count} more bytes)"),
        };
        writeln!(
            out,
            "  {}: {}{rest}",
            printable(name),
            printable(&text[..end])
        )?;
    }
    Ok(())
}
