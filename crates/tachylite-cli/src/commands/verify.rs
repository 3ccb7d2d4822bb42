//! `tachylite verify`

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use tachylite::{Options, Precision, Session, Target, Tensor, Value};

use crate::job::{Job, report_fallbacks};
use crate::judge::{Standard, judge, tolerance};
use crate::text::{table, targets_of};

#[derive(Args)]
pub struct Arguments {
    /// The largest error that passes [default: f32 1e-4, f16 2e-2, bf16 0.1, int8 0.2, int4 0.4]
    #[arg(long, value_name = "ERROR", value_parser = tolerance)]
    tolerance: Option<f64>,

    /// If an output is wrong, finds the instruction at which that starts
    #[arg(long)]
    per_instruction: bool,

    /// With --precision, how many of the layers that cause most error to name; 0 skips the search
    #[arg(long, value_name = "N", default_value_t = 5)]
    layers: usize,

    #[command(flatten)]
    job: Job,
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let job = &arguments.job;
    let (mut model, _) = job.model()?;
    let inputs = job.inputs(&mut model)?;
    // Both sides must draw the same random numbers.
    let model = model.with_seed(0);
    let options = job.options(&model, true)?;
    let session = Session::new(&model, &options)?;
    let actual = session.run_ordered(&inputs)?;
    report_fallbacks(&session);
    // Without rewrites, so that a fault in a pass is not made on both sides.
    let plain = Options::new()
        .targets([Target::reference()])
        .optimize(false);
    let expected = Session::new(model, &plain)?.run_ordered(&inputs)?;

    let standard = Standard::Whole {
        precision: options.get_precision(),
        limit: arguments.tolerance,
    };
    let mut rows = Vec::new();
    let mut wrong = 0;
    for ((name, actual), expected) in actual.names().zip(actual.iter()).zip(expected.iter()) {
        let verdict = judge(actual, expected, standard)?;
        wrong += usize::from(!verdict.passed);
        let word = if verdict.passed { "ok" } else { "WRONG" };
        rows.push(vec![word.to_owned(), name.to_string(), verdict.detail]);
    }
    writeln!(out, "{} against ref", targets_of(&session))?;
    table(out, rows, |_| false)?;
    if options.get_precision() != Precision::Original && arguments.layers > 0 {
        report_layers(&session, &inputs, arguments.layers, out)?;
    }
    if arguments.per_instruction && wrong > 0 {
        report_fault(&session, &inputs, standard, out)?;
    }
    ensure!(
        wrong == 0,
        "{wrong} of {} outputs differ from the reference",
        actual.len()
    );
    Ok(())
}

/// Independent errors add in squares, so that is how they are shared out.
fn report_layers(
    session: &Session,
    inputs: &[Value],
    most: usize,
    out: &mut dyn Write,
) -> Result<()> {
    let mut layers = session.layer_errors(inputs)?;
    let count = layers.len();
    layers.retain(|layer| layer.error > 0.0);
    if layers.is_empty() {
        writeln!(out, "no layer's precision changes an output")?;
        return Ok(());
    }
    let total: f64 = layers.iter().map(|layer| layer.error.powi(2)).sum();
    writeln!(
        out,
        "\nthe layers that cause most error, each converted alone ({count} tried)"
    )?;
    let rows = layers.into_iter().take(most).map(|layer| {
        let share = match total.is_finite() {
            true => format!("{:.0}%", 100.0 * layer.error.powi(2) / total),
            false => "-".to_owned(),
        };
        vec![
            format!("{:.1e}", layer.error),
            share,
            layer.operator,
            layer.name,
        ]
    });
    let heading = ["error", "share", "operator", "node"]
        .map(str::to_owned)
        .into();
    Ok(table(
        out,
        std::iter::once(heading).chain(rows),
        |column| column < 2,
    )?)
}

fn report_fault(
    session: &Session,
    inputs: &[Value],
    standard: Standard,
    out: &mut dyn Write,
) -> Result<()> {
    let verdict =
        |actual: &Tensor, expected: &Tensor| judge(&actual.into(), &expected.into(), standard);
    let agrees = |actual: &Tensor, expected: &Tensor| {
        verdict(actual, expected).is_ok_and(|verdict| verdict.passed)
    };
    let Some(fault) = session.find_fault(inputs, agrees)? else {
        writeln!(
            out,
            "no instruction is wrong when each stage gets the reference's inputs"
        )?;
        return Ok(());
    };
    let detail = verdict(&fault.actual, &fault.expected)?.detail;
    writeln!(
        out,
        "first wrong: {} from {}: {detail}",
        fault.instruction, fault.node
    )?;
    Ok(())
}
