//! What `perf` found: as a table, as JSON, and as a timeline.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::json;
use tachylite::KernelProfile;

use super::sweep::NewSize;
use crate::text::{figure, table};

/// Scripts rely on the names of these fields.
#[derive(Serialize)]
pub struct Report {
    pub targets: String,
    pub load_ms: f64,
    pub compile_ms: f64,
    pub first_run_ms: f64,
    /// Of the host, before the model was opened.
    pub memory_before_bytes: Option<u64>,
    /// Of the host, up to the first result.
    pub peak_memory_bytes: Option<u64>,
    /// Of the host, after all the runs.
    pub final_memory_bytes: Option<u64>,
    /// Of the first target, if that is a GPU, after the timed runs.
    pub gpu_memory: Option<GpuMemory>,
    pub new_sizes: Vec<NewSize>,
    /// Of all the callers together.
    pub runs_per_second: f64,
    #[serde(flatten)]
    pub latency: Latency,
    pub kernels: Vec<Kernel>,
}

#[derive(Serialize)]
pub struct GpuMemory {
    held_bytes: u64,
    weight_bytes: u64,
    activation_bytes: u64,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Latency {
    iterations: usize,
    min_ms: f64,
    median_ms: f64,
    p90_ms: f64,
    p99_ms: f64,
    max_ms: f64,
}

#[derive(Serialize)]
pub struct Kernel {
    name: String,
    node: String,
    target: String,
    ms: f64,
    flops: u64,
    bytes: u64,
    /// The roofline: the longer of the times that its arithmetic and its bytes take at peak rates.
    #[serde(skip_serializing_if = "Option::is_none")]
    floor_ms: Option<f64>,
}

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e6
}

impl From<tachylite::GpuMemory> for GpuMemory {
    fn from(memory: tachylite::GpuMemory) -> Self {
        Self {
            held_bytes: memory.held_bytes,
            weight_bytes: memory.weight_bytes,
            activation_bytes: memory.activation_bytes,
        }
    }
}

impl GpuMemory {
    fn summary(&self) -> String {
        let [held, weights, activations] =
            [self.held_bytes, self.weight_bytes, self.activation_bytes].map(HumanBytes);
        format!("{held}, for {weights} of weights and {activations} of live activations")
    }
}

impl Latency {
    /// Percentiles by nearest rank, so that each is the time of a run. There must be a sample.
    pub fn of(mut samples: Vec<Duration>) -> Self {
        samples.sort_unstable();
        let rank = |percent: usize| (samples.len() * percent).div_ceil(100).max(1);
        let percentile = |percent| milliseconds(samples[rank(percent) - 1]);
        Self {
            iterations: samples.len(),
            min_ms: percentile(0),
            median_ms: percentile(50),
            p90_ms: percentile(90),
            p99_ms: percentile(99),
            max_ms: percentile(100),
        }
    }
}

impl Kernel {
    /// `peaks` are the device's GFLOP/s and GB/s.
    pub fn new(profile: &KernelProfile, peaks: Option<(f64, f64)>) -> Self {
        let (flops, bytes) = (profile.flops, profile.bytes);
        let floor = |(gflops, gbps)| f64::max(flops as f64 / gflops, bytes as f64 / gbps) / 1e6;
        Self {
            name: profile.name.clone(),
            node: profile.node.clone(),
            target: profile.target.clone(),
            ms: milliseconds(profile.duration),
            flops,
            bytes,
            floor_ms: peaks.map(floor),
        }
    }

    fn row(&self, total_ms: f64) -> Vec<String> {
        let over = |amount: f64, whole: f64, unit: &str| match whole > 0.0 {
            true => format!("{:.1}{unit}", amount / whole),
            false => "-".to_owned(),
        };
        let (mflop, megabytes) = (self.flops as f64 / 1e6, self.bytes as f64 / 1e6);
        let mut cells = vec![
            format!("{:.4}", self.ms),
            over(100.0 * self.ms, total_ms, "%"),
            format!("{mflop:.1}"),
            over(mflop, self.ms, ""),
            format!("{megabytes:.2}"),
            over(megabytes, self.ms, ""),
        ];
        cells.extend(self.floor_ms.map(|floor| over(100.0 * floor, self.ms, "%")));
        cells.extend([&self.target, &self.name, &self.node].map(String::clone));
        cells
    }
}

impl Report {
    /// The kernels come first, in the order they ran, so that the latency stays on the screen.
    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let total_ms = self.kernels.iter().fold(0.0, |sum, kernel| sum + kernel.ms);
        let mut header = vec!["ms", "share", "MFLOP", "GFLOP/s", "MB", "GB/s"];
        let has_floors = self.kernels.iter().any(|kernel| kernel.floor_ms.is_some());
        header.extend(has_floors.then_some("floor"));
        let numeric = header.len();
        header.extend(["target", "kernel", "node"]);
        let header = header.into_iter().map(String::from).collect();
        let rows = self.kernels.iter().map(|kernel| kernel.row(total_ms));
        table(out, std::iter::once(header).chain(rows), |column| {
            column < numeric
        })?;
        writeln!(out)?;
        let summary = self.summary(total_ms).into_iter();
        let rows = summary.filter_map(|(title, text)| Some(vec![title.to_owned(), text?]));
        table(out, rows, |_| false)
    }

    /// Each title, with its figures if there are any.
    fn summary(&self, kernels_ms: f64) -> Vec<(&str, Option<String>)> {
        let Latency {
            iterations,
            min_ms,
            median_ms,
            p90_ms,
            p99_ms,
            max_ms,
        } = self.latency;
        let [min, median, p90, p99, max] = [min_ms, median_ms, p90_ms, p99_ms, max_ms].map(figure);
        let spread = format!("min {min}, p90 {p90}, p99 {p99}, max {max}; {iterations} runs");
        let time = |ms| format!("{} ms", figure(ms));
        let kernels = format!("{} in {}", self.kernels.len(), time(kernels_ms));
        let throughput = format!("{} runs/s", figure(self.runs_per_second));
        let host_memory = self.peak_memory_bytes.map(HumanBytes);
        vec![
            ("target", Some(self.targets.clone())),
            ("load", Some(time(self.load_ms))),
            ("compile", Some(time(self.compile_ms))),
            ("first run", Some(time(self.first_run_ms))),
            ("host memory", host_memory.map(|bytes| bytes.to_string())),
            (
                "GPU memory",
                self.gpu_memory.as_ref().map(GpuMemory::summary),
            ),
            ("a new size", NewSize::summary(&self.new_sizes)),
            ("kernels", Some(kernels)),
            ("throughput", Some(throughput)),
            ("latency", Some(format!("median {median} ms ({spread})"))),
        ]
    }

    /// The Trace Event Format, with a track for each target and the kernels end to end.
    pub fn trace(&self) -> serde_json::Value {
        let mut tracks: Vec<&str> = Vec::new();
        let mut events = Vec::new();
        let mut clock_us = 0.0;
        for kernel in &self.kernels {
            let known = tracks.iter().position(|&track| track == kernel.target);
            let track = known.unwrap_or_else(|| {
                tracks.push(&kernel.target);
                tracks.len() - 1
            });
            events.push(json!({
                "ph": "X", "pid": 1, "tid": track + 1, "name": kernel.name,
                "ts": clock_us, "dur": kernel.ms * 1e3,
                "args": { "node": kernel.node, "flops": kernel.flops, "bytes": kernel.bytes },
            }));
            clock_us += kernel.ms * 1e3;
        }
        events.extend(tracks.iter().enumerate().map(|(track, name)| {
            json!({
                "ph": "M", "pid": 1, "tid": track + 1, "name": "thread_name",
                "args": { "name": name },
            })
        }));
        json!({ "traceEvents": events })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of = |count| Latency::of((1..=count).rev().map(Duration::from_millis).collect());
        let figures = |l: Latency| [l.min_ms, l.median_ms, l.p90_ms, l.p99_ms, l.max_ms];
        assert_eq!(figures(of(1)), [1.0; 5]);
        assert_eq!(figures(of(5)), [1.0, 3.0, 5.0, 5.0, 5.0]);
        assert_eq!(figures(of(200)), [1.0, 100.0, 180.0, 198.0, 200.0]);
    }
}
