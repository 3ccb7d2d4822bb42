//! `tachylite verify`

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use tachylite::{Options, Session, Target, Tensor, Value};

use crate::job::{Job, report_fallbacks};
use crate::judge::{Standard, judge, tolerance};
use crate::text::{table, targets_of};

#[derive(Args)]
pub struct Arguments {
    /// The largest error that passes [default: 1e-4 in f32, 2e-2 in f16]
    #[arg(long, value_name = "ERROR", value_parser = tolerance)]
    tolerance: Option<f64>,

    /// If an output is wrong, finds the instruction at which that starts
    #[arg(long)]
    per_instruction: bool,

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
