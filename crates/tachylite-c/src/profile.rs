//! A session's profile, in the trace event format that onnxruntime writes and browsers read.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use tachylite::KernelProfile;

use crate::status::{Result, status};

/// A profile keeps no more events than onnxruntime's does.
const MOST_EVENTS: usize = 1_000_000;

pub struct Profile {
    path: PathBuf,
    start: Instant,
    /// Since the Unix epoch.
    pub start_time: Duration,
    events: Vec<String>,
}

impl Profile {
    pub fn start(prefix: &Path) -> Self {
        let start_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut path = prefix.as_os_str().to_owned();
        path.push(format!("_{}.json", start_time.as_micros()));
        Self {
            path: path.into(),
            start: Instant::now(),
            start_time,
            events: Vec::new(),
        }
    }

    /// Adds a run that has just ended. Only the kernels' durations are measured, so they are laid end to end.
    pub fn add_run(&mut self, start: Instant, kernels: &[KernelProfile]) {
        let mut time = start.saturating_duration_since(self.start);
        self.add("Session", "model_run", (time, start.elapsed()), json!({}));
        for kernel in kernels {
            let details = json!({ "op_name": kernel.name, "provider": kernel.target });
            let name = format!("{}_kernel_time", kernel.node);
            self.add("Node", &name, (time, kernel.duration), details);
            time += kernel.duration;
        }
    }

    fn add(
        &mut self,
        category: &str,
        name: &str,
        (time, duration): (Duration, Duration),
        details: serde_json::Value,
    ) {
        let event = json!({
            "cat": category, "name": name, "ph": "X", "pid": std::process::id(), "tid": 0,
            "ts": time.as_micros(), "dur": duration.as_micros(), "args": details,
        });
        if self.events.len() < MOST_EVENTS {
            self.events.push(event.to_string());
        }
    }

    /// Writes the file, and returns its path.
    pub fn finish(self) -> Result<PathBuf> {
        let written = fs::write(&self.path, format!("[\n{}\n]\n", self.events.join(",\n")));
        written.map_err(|cause| status!(ORT_FAIL, "writing {:?}: {cause}", self.path))?;
        Ok(self.path)
    }
}
