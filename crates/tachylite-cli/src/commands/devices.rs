//! `tachylite devices`

use std::env::consts::ARCH;
use std::fs;
use std::io::Write;

use anyhow::Result;
use clap::Args;
use indicatif::HumanBytes;
use serde_json::json;
use tachylite::{CpuInfo, DeviceList, GpuInfo, Target};

use crate::text::table;

#[derive(Args)]
pub struct Arguments {
    /// Prints one JSON object
    #[arg(long)]
    json: bool,
}

struct Inventory {
    cpu: CpuInfo,
    processor: String,
    lists: Vec<DeviceList>,
    auto: String,
}

/// Why `--target KIND` would fail, if it would.
fn why_none(list: &DeviceList) -> Option<String> {
    match &list.devices {
        Ok(devices) if devices.iter().any(|device| device.unusable.is_none()) => None,
        Ok(_) => Some("no driver offers a device that can be used".to_owned()),
        Err(error) => Some(error.to_string()),
    }
}

pub fn execute(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let auto: Vec<String> = Target::auto().iter().map(Target::to_string).collect();
    let inventory = Inventory {
        cpu: tachylite::cpu(),
        processor: processor(),
        lists: tachylite::devices(),
        auto: auto.join(","),
    };
    if arguments.json {
        print_json(&inventory, out)
    } else {
        print(&inventory, out)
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

fn print(inventory: &Inventory, out: &mut dyn Write) -> Result<()> {
    let cpu = &inventory.cpu;
    let mut rows = vec![
        vec!["cpu".to_owned(), inventory.processor.clone()],
        vec![
            String::new(),
            format!("{} threads, {}", cpu.threads, cpu.instruction_set),
        ],
    ];
    for list in &inventory.lists {
        rows.extend(list.devices.iter().flatten().flat_map(device_rows));
        if let Some(reason) = why_none(list) {
            rows.push(vec![list.kind.to_owned(), format!("none: {reason}")]);
        }
    }
    rows.push(vec!["auto".to_owned(), inventory.auto.clone()]);
    Ok(table(out, rows, |_| false)?)
}

fn device_rows(device: &GpuInfo) -> [Vec<String>; 3] {
    let kind = match device.is_software {
        true => "software",
        false => "hardware",
    };
    let (memory, driver) = (HumanBytes(device.memory_bytes), &device.driver);
    let ability = match &device.unusable {
        Some(reason) => format!("cannot be used: {reason}"),
        None if device.features.is_empty() => "no optional features".to_owned(),
        None => device.features.join(", "),
    };
    [
        vec![device.target.to_string(), device.name.clone()],
        vec![String::new(), format!("{kind}, {memory}, {driver}")],
        vec![String::new(), ability],
    ]
}

/// Each kind of device has two fields, named as `gpus` and `no_gpu_reason` are.
fn print_json(inventory: &Inventory, out: &mut dyn Write) -> Result<()> {
    let describe = |device: &GpuInfo| {
        json!({
            "index": device.index,
            "name": device.name,
            "driver": device.driver,
            "software": device.is_software,
            "memory_bytes": device.memory_bytes,
            "features": device.features,
            "unusable": device.unusable,
        })
    };
    let cpu = &inventory.cpu;
    let mut report = json!({
        "cpu": {
            "name": inventory.processor,
            "threads": cpu.threads,
            "instruction_set": cpu.instruction_set.to_string(),
        },
    });
    for list in &inventory.lists {
        report[format!("{}s", list.kind)] = list.devices.iter().flatten().map(describe).collect();
        report[format!("no_{}_reason", list.kind)] = why_none(list).into();
    }
    report["auto"] = inventory.auto.as_str().into();
    Ok(writeln!(out, "{report:#}")?)
}
