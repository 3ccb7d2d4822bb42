//! The log of what the compiler does, which goes through `tracing`.

use std::env;
use std::fmt::Display;
use std::time::Instant;

use tachylite_ir::{Result, bail};
use tracing::level_filters::LevelFilter;

const LEVELS: [LevelFilter; 6] = [
    LevelFilter::OFF,
    LevelFilter::ERROR,
    LevelFilter::WARN,
    LevelFilter::INFO,
    LevelFilter::DEBUG,
    LevelFilter::TRACE,
];

/// The level that `TACHYLITE_LOG` names, for the fronts that write the log. By default it is `warn`.
pub fn level_from_env() -> Result<LevelFilter> {
    let name = env::var_os("TACHYLITE_LOG").unwrap_or_default();
    if name.is_empty() {
        return Ok(LevelFilter::WARN);
    }
    match name.to_string_lossy().parse() {
        Ok(level) => Ok(level),
        Err(_) => {
            let known = LEVELS.map(|level| level.to_string()).join(", ");
            bail!(
                InvalidInput,
                "TACHYLITE_LOG is {name:?}, but must be one of {known}"
            )
        }
    }
}

/// Does a step of compiling, and logs what it gave and how long it took.
pub(crate) fn timed<Output, Summary: Display>(
    step: impl FnOnce() -> Result<Output>,
    summary: impl FnOnce(&Output) -> Summary,
) -> Result<Output> {
    let start = Instant::now();
    let output = step()?;
    let time = start.elapsed();
    tracing::debug!("{} ({time:.2?})", summary(&output));
    Ok(output)
}
