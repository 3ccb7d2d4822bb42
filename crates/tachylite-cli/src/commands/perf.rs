//! `tachylite perf`

mod report;
mod sweep;

use std::fs;
use std::io::Write;
use std::num::NonZeroUsize;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use tachylite::atomic_file::AtomicFile;
use tachylite::{Buffer, KernelProfile, Session, Value};

use crate::arguments::{ModelArguments, Switch, report_fallbacks};
use crate::model::check_destination;
use crate::text::targets_of;
use report::{GpuMemory, Kernel, Latency, Report, milliseconds};
use sweep::Sweep;

/// With fewer, one slow run could be the median.
const FEWEST_ITERATIONS: usize = 5;

#[derive(Args)]
pub struct Arguments {
    /// The number of timed runs [default: as many as take --seconds, and at least 5]
    #[arg(long, value_name = "N")]
    iterations: Option<NonZeroUsize>,

    /// How long to time runs for
    #[arg(long, value_name = "S", default_value = "1", value_parser = seconds)]
    #[arg(conflicts_with = "iterations")]
    seconds: Duration,

    /// Seconds of untimed runs before the timed ones
    #[arg(long, value_name = "S", default_value = "0.4", value_parser = seconds)]
    warm_up: Duration,

    /// The number of threads that run the session at once. Each makes all the timed runs
    #[arg(long, value_name = "N", default_value = "1")]
    callers: NonZeroUsize,

    /// With off, inputs and outputs stay on the GPU, and their copies are not timed
    #[arg(long, value_enum, value_name = "SWITCH", default_value_t = Switch::On)]
    offload_copy: Switch,

    /// Also times the first run at each of these sizes of a dimension
    #[arg(long, value_name = "NAME=FIRST..LAST")]
    sweep: Option<Sweep>,

    /// The device's peak GFLOP/s, for each kernel's roofline time
    #[arg(long, value_name = "RATE", value_parser = rate, requires = "peak_gbps")]
    peak_gflops: Option<f64>,

    /// The device's peak memory bandwidth in GB/s, for each kernel's roofline time
    #[arg(long, value_name = "RATE", value_parser = rate, requires = "peak_gflops")]
    peak_gbps: Option<f64>,

    /// Prints one JSON object
    #[arg(long)]
    json: bool,

    /// Writes the kernels as a timeline that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,

    #[command(flatten)]
    common: ModelArguments,
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let report = measure(arguments)?;
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        report.print(out)?;
    }
    if let Some(path) = &arguments.trace {
        let trace = report.trace().to_string();
        AtomicFile::write(path, trace.as_bytes())?.commit()?;
    }
    Ok(())
}

fn measure(arguments: &Arguments) -> Result<Report> {
    let common = &arguments.common;
    let offload_copy = arguments.offload_copy == Switch::On;
    ensure!(
        offload_copy || arguments.callers == NonZeroUsize::MIN,
        "several callers need --offload-copy on"
    );
    let memory_before_bytes = memory("VmRSS:");
    let (mut model, load) = common.model()?;
    if let Some(path) = &arguments.trace {
        check_destination(&model, path)?;
    }
    let host_inputs = common.inputs(&mut model)?;

    let start = Instant::now();
    let options = common.options(&model, offload_copy)?;
    let session = Session::new(model, &options)?;
    let stays_on_gpu = !offload_copy && options.get_targets()[0].is_device();
    let place = |input: Value| match stays_on_gpu {
        true => Ok(session.upload(0, &input.to_tensor()?)?.into()),
        false => Ok(input),
    };
    let inputs = host_inputs.iter().cloned().map(place);
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    session.prepare(&inputs)?;
    let compile = start.elapsed();

    let start = Instant::now();
    let outputs = session.run_ordered(&inputs)?;
    let first_run = start.elapsed();
    let peak_memory_bytes = memory("VmHWM:");
    report_fallbacks(&session);

    // Outputs that stay on a device are written over, as a user who cares for speed would do.
    let buffers = outputs.iter().map(|output| output.as_buffer().cloned());
    let buffers: Option<Vec<Buffer>> = buffers.collect::<Result<_, _>>().ok();
    let step = || match &buffers {
        Some(buffers) => session.run_into(&inputs, buffers),
        None => session.run_ordered(&inputs).map(drop),
    };
    let (span, fewest) = match arguments.iterations {
        Some(count) => (Duration::ZERO, count.get()),
        None => (arguments.seconds, FEWEST_ITERATIONS),
    };
    repeat_on(arguments.callers, &step, arguments.warm_up, 0)?;
    let start = Instant::now();
    let samples = repeat_on(arguments.callers, &step, span, fewest)?;
    let runs_per_second = samples.len() as f64 / start.elapsed().as_secs_f64();
    let gpu_memory = session.gpu_memory(0).ok().map(GpuMemory::from);

    let peaks = arguments.peak_gflops.zip(arguments.peak_gbps);
    let kernels = profile(&session, &inputs, samples.len())?;
    // Or the first new size would also pay for a second set of tensors on the device.
    drop((inputs, outputs, buffers));
    let sweep = |sweep: &Sweep| sweep.measure(&session, &host_inputs, place);
    let new_sizes = arguments.sweep.as_ref().map(sweep).transpose()?;
    Ok(Report {
        targets: targets_of(&session),
        load_ms: milliseconds(load),
        compile_ms: milliseconds(compile),
        first_run_ms: milliseconds(first_run),
        memory_before_bytes,
        peak_memory_bytes,
        final_memory_bytes: memory("VmRSS:"),
        gpu_memory,
        new_sizes: new_sizes.unwrap_or_default(),
        runs_per_second,
        latency: Latency::of(samples),
        kernels: kernels
            .iter()
            .map(|kernel| Kernel::new(kernel, peaks))
            .collect(),
    })
}

type Step<'a> = &'a (dyn Fn() -> Result<(), tachylite::Error> + Sync);

/// [`repeat`] on this thread and on others at once.
fn repeat_on(
    callers: NonZeroUsize,
    step: Step<'_>,
    span: Duration,
    fewest: usize,
) -> Result<Vec<Duration>> {
    thread::scope(|scope| {
        let call = move || repeat(step, span, fewest);
        let others = (1..callers.get()).map(|_| thread::Builder::new().spawn_scoped(scope, call));
        let others: Vec<_> = others
            .collect::<Result<_, _>>()
            .context("starting a caller")?;
        let mut samples = call()?;
        for other in others {
            samples.extend(other.join().unwrap_or_else(|panic| resume_unwind(panic))?);
        }
        Ok(samples)
    })
}

/// The time of each call, over at least `span` and `fewest` calls.
fn repeat(step: Step<'_>, span: Duration, fewest: usize) -> Result<Vec<Duration>> {
    let first = Instant::now();
    let mut samples = Vec::new();
    while samples.len() < fewest || first.elapsed() < span {
        let start = Instant::now();
        step()?;
        samples.push(start.elapsed());
    }
    Ok(samples)
}

/// Each kernel with its least time over a few runs. Timing kernels slows a run, so these runs are
/// apart from those that give the latency.
fn profile(session: &Session, inputs: &[Value], timed_runs: usize) -> Result<Vec<KernelProfile>> {
    let mut kernels = session.profile(inputs)?;
    for _ in 1..(timed_runs / 2).min(5) {
        for (kernel, again) in kernels.iter_mut().zip(session.profile(inputs)?) {
            // Regions that run concurrently may report in another order.
            if (&kernel.name, &kernel.node) == (&again.name, &again.node) {
                kernel.duration = kernel.duration.min(again.duration);
            }
        }
    }
    Ok(kernels)
}

/// One of Linux's figures for this process's memory.
fn memory(field: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    let kibibytes: u64 = line.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

pub(super) fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn rate(text: &str) -> Result<f64> {
    let rate: f64 = text.parse()?;
    ensure!(rate > 0.0 && rate.is_finite(), "a rate is above zero");
    Ok(rate)
}
