//! `tachylite devices`

use std::env::consts::ARCH;
use std::fs;
use std::io::Write;

use anyhow::Result;
use clap::Args;
use indicatif::HumanBytes;
use serde_json::json;
use tachylite::{CpuInfo, GpuInfo, Target};

use crate::text::table;

#[derive(Args)]
pub struct Arguments {
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
}

struct Survey {
    cpu: CpuInfo,
    processor: String,
    gpus: Vec<GpuInfo>,
    /// Why `--target gpu` would fail.
    no_gpu_reason: Option<String>,
    auto: String,
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let (gpus, failure) = match tachylite::gpus() {
        Ok(gpus) => (
            gpus,
            "no Vulkan driver offers a device that can be used".to_owned(),
        ),
        Err(error) => (Vec::new(), error.to_string()),
    };
    let auto: Vec<String> = Target::auto().iter().map(Target::to_string).collect();
    let survey = Survey {
        cpu: tachylite::cpu(),
        processor: processor(),
        no_gpu_reason: gpus
            .iter()
            .all(|gpu| gpu.unusable.is_some())
            .then_some(failure),
        gpus,
        auto: auto.join(","),
    };
    if arguments.json {
        print_json(&survey, out)
    } else {
        print(&survey, out)
    }
}

/// The processor's name where Linux tells it, or else its architecture.
fn processor() -> String {
    let facts = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = facts
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(ARCH, |(_, name)| name.trim()).to_owned()
}

fn print(survey: &Survey, out: &mut dyn Write) -> Result<()> {
    let cpu = &survey.cpu;
    let mut rows = vec![
        vec!["cpu".to_owned(), survey.processor.clone()],
        vec![
            String::new(),
            format!("{} threads, {}", cpu.threads, cpu.instruction_set),
        ],
    ];
    for gpu in &survey.gpus {
        let kind = if gpu.is_software {
            "software"
        } else {
            "hardware"
        };
        let memory = HumanBytes(gpu.memory_bytes);
        let ability = match &gpu.unusable {
            Some(reason) => format!("cannot be used: {reason}"),
            None => gpu.features.join(", "),
        };
        rows.push(vec![format!("gpu:{}", gpu.index), gpu.name.clone()]);
        rows.push(vec![
            String::new(),
            format!("{kind}, {memory}, {}", gpu.driver),
        ]);
        rows.push(vec![String::new(), ability]);
    }
    if let Some(reason) = &survey.no_gpu_reason {
        rows.push(vec!["gpu".to_owned(), format!("none: {reason}")]);
    }
    rows.push(vec!["auto".to_owned(), survey.auto.clone()]);
    Ok(table(out, rows, |_| false)?)
}

fn print_json(survey: &Survey, out: &mut dyn Write) -> Result<()> {
    let describe = |gpu: &GpuInfo| {
        json!({
            "index": gpu.index,
            "name": gpu.name,
            "driver": gpu.driver,
            "software": gpu.is_software,
            "memory_bytes": gpu.memory_bytes,
            "features": gpu.features,
            "unusable": gpu.unusable,
        })
    };
    let cpu = &survey.cpu;
    let report = json!({
        "cpu": { "name": survey.processor, "threads": cpu.threads, "instruction_set": cpu.instruction_set.to_string() },
        "gpus": survey.gpus.iter().map(describe).collect::<Vec<_>>(),
        "no_gpu_reason": survey.no_gpu_reason,
        "auto": survey.auto,
    });
    Ok(writeln!(out, "{report:#}")?)
}
