//! `tachylite verify`

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use tachylite::{Options, Precision, Session, Target, Tensor, Value};

use crate::arguments::{ModelArguments, report_fallbacks};
use crate::comparison::{Criterion, compare_values, tolerance};
use crate::text::{table, targets_of};

#[derive(Args)]
pub struct Arguments {
    /// The largest error that passes [default: f32 1e-4, f16 2e-2, bf16 0.1, int8 0.2, int4 0.4]
    #[arg(long, value_name = "ERROR", value_parser = tolerance)]
    tolerance: Option<f64>,

    /// If an output is wrong, finds the first instruction whose result is wrong
    #[arg(long)]
    per_instruction: bool,

    /// With --precision, lists the N layers that cause the most error; 0 skips the search
    #[arg(long, value_name = "N", default_value_t = 5)]
    layers: usize,

    #[command(flatten)]
    common: ModelArguments,
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let common = &arguments.common;
    let (mut model, _) = common.model()?;
    let inputs = common.inputs(&mut model)?;
    // Both sides must draw the same random numbers.
    let model = model.with_seed(0);
    let options = common.options(&model, true)?;
    let session = Session::new(&model, &options)?;
    let actual = session.run_ordered(&inputs)?;
    report_fallbacks(&session);
    // Without rewrites, so that a fault in a pass is not made on both sides.
    let plain = Options::new()
        .targets([Target::reference()])
        .optimize(false);
    let expected = Session::new(model, &plain)?.run_ordered(&inputs)?;

    let criterion = Criterion::Whole {
        precision: options.get_precision(),
        limit: arguments.tolerance,
    };
    let mut rows = Vec::new();
    let mut wrong = 0;
    for ((name, actual), expected) in actual.names().zip(actual.iter()).zip(expected.iter()) {
        let outcome = compare_values(actual, expected, criterion)?;
        wrong += usize::from(!outcome.passed);
        let status = if outcome.passed { "ok" } else { "WRONG" };
        rows.push(vec![status.to_owned(), name.to_string(), outcome.detail]);
    }
    writeln!(out, "{} against ref", targets_of(&session))?;
    table(out, rows, |_| false)?;
    if options.get_precision() != Precision::Original && arguments.layers > 0 {
        report_layers(&session, &inputs, arguments.layers, out)?;
    }
    if arguments.per_instruction && wrong > 0 {
        report_fault(&session, &inputs, criterion, out)?;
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
    criterion: Criterion,
    out: &mut dyn Write,
) -> Result<()> {
    let outcome = |actual: &Tensor, expected: &Tensor| {
        compare_values(&actual.into(), &expected.into(), criterion)
    };
    let agrees = |actual: &Tensor, expected: &Tensor| {
        outcome(actual, expected).is_ok_and(|outcome| outcome.passed)
    };
    let Some(fault) = session.find_fault(inputs, agrees)? else {
        writeln!(
            out,
            "no instruction is wrong when each stage gets the reference's inputs"
        )?;
        return Ok(());
    };
    let detail = outcome(&fault.actual, &fault.expected)?.detail;
    writeln!(
        out,
        "first wrong: {} from {}: {detail}",
        fault.instruction, fault.node
    )?;
    Ok(())
}
