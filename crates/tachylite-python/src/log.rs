//! The engine's warnings and notes, which go to standard error as onnxruntime's do.

use std::env;
use std::sync::OnceLock;

use pyo3::prelude::*;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

use crate::errors::{Error, InvalidArgument, raise};

/// By onnxruntime's numbers for them.
const LEVELS: [LevelFilter; 5] = [
    LevelFilter::DEBUG,
    LevelFilter::INFO,
    LevelFilter::WARN,
    LevelFilter::ERROR,
    LevelFilter::OFF,
];

/// Starts the log at the level that `TACHYLITE_LOG` names.
pub fn start() -> PyResult<()> {
    set_level(tachylite::log::level_from_env().map_err(raise)?)
}

fn set_level(level: LevelFilter) -> PyResult<()> {
    (filter().reload(level)).map_err(|cause| Error::new_err(cause.to_string()))
}

fn filter() -> &'static reload::Handle<LevelFilter, Registry> {
    static LEVEL: OnceLock<reload::Handle<LevelFilter, Registry>> = OnceLock::new();
    LEVEL.get_or_init(|| {
        let (filter, level) = reload::Layer::new(LevelFilter::WARN);
        let lines = fmt::layer().with_writer(std::io::stderr).without_time();
        // This library has its own copy of `tracing`, so nothing else can have set a subscriber.
        Registry::default().with(filter).with(lines).init();
        level
    })
}

/// Sets what is written to standard error: 0 for all, 1 for notes such as nodes that fall back to
/// another target, 2 for warnings, as is the default, and 3 or 4 for neither. `TACHYLITE_LOG`
/// overrides it, since the call may be in a library that the user cannot change.
#[pyfunction]
pub fn set_default_logger_severity(severity: usize) -> PyResult<()> {
    let level = (LEVELS.get(severity))
        .ok_or_else(|| InvalidArgument::new_err(format!("a severity is 0 to 4, not {severity}")))?;
    match env::var_os("TACHYLITE_LOG").is_some_and(|name| !name.is_empty()) {
        true => Ok(()),
        false => set_level(*level),
    }
}
