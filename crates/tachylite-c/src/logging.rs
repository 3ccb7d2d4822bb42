//! Loggers: a severity, and the caller's function or standard error. The engine's `tracing` events go
//! to the environment's.

use std::ffi::{CStr, CString, c_int, c_void};
use std::fmt::{self, Display, Write as _};
use std::io::{self, Write as _};
use std::path::PathBuf;

use ort_sys::OrtLoggingLevel::{self, *};
use ort_sys::{OrtLogger, OrtLoggingFunction};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use crate::abi::{c_string, handles};
use crate::environment;
use crate::status::{Result, status};

const SEVERITIES: [(OrtLoggingLevel, &str, LevelFilter); 5] = [
    (ORT_LOGGING_LEVEL_VERBOSE, "verbose", LevelFilter::TRACE),
    (ORT_LOGGING_LEVEL_INFO, "info", LevelFilter::INFO),
    (ORT_LOGGING_LEVEL_WARNING, "warning", LevelFilter::WARN),
    (ORT_LOGGING_LEVEL_ERROR, "error", LevelFilter::ERROR),
    (ORT_LOGGING_LEVEL_FATAL, "fatal", LevelFilter::OFF),
];

/// The caller's function, and the parameter that it gets.
#[derive(Clone, Copy)]
pub struct Sink(OrtLoggingFunction, *mut c_void);

// SAFETY: the header says that a logging function is called from any thread.
unsafe impl Send for Sink {}
// SAFETY: as above.
unsafe impl Sync for Sink {}

impl Sink {
    pub fn new(function: Option<OrtLoggingFunction>, parameter: *mut c_void) -> Option<Self> {
        function.map(|function| Self(function, parameter))
    }
}

#[derive(Clone)]
pub struct Logger {
    /// The least that is written.
    pub severity: OrtLoggingLevel,
    pub id: CString,
    pub sink: Option<Sink>,
}

handles!(Logger: OrtLogger);

impl Default for Logger {
    fn default() -> Self {
        Self {
            severity: ORT_LOGGING_LEVEL_WARNING,
            id: CString::default(),
            sink: None,
        }
    }
}

impl Logger {
    pub fn log(&self, severity: OrtLoggingLevel, place: impl Display, message: impl Display) {
        if (severity as c_int) < self.severity as c_int {
            return;
        }
        let Some(Sink(function, parameter)) = self.sink else {
            let word = SEVERITIES[severity as usize].1;
            _ = writeln!(io::stderr(), "tachylite: {word}: {message}");
            return;
        };
        let (place, message) = (c_string(place.to_string()), c_string(message.to_string()));
        let texts = [c"tachylite", &self.id, &place, &message].map(CStr::as_ptr);
        // SAFETY: the caller keeps its function and parameter valid while their logger is in use.
        unsafe { function(parameter, severity, texts[0], texts[1], texts[2], texts[3]) }
    }
}

pub fn severity(number: c_int) -> Result<OrtLoggingLevel> {
    let found = usize::try_from(number)
        .ok()
        .and_then(|at| SEVERITIES.get(at));
    (found.map(|found| found.0))
        .ok_or_else(|| status!(ORT_INVALID_ARGUMENT, "a severity is 0 to 4, not {number}"))
}

/// The severity that `TACHYLITE_LOG` sets, whatever the program asks for.
pub fn severity_from_outside() -> Result<Option<OrtLoggingLevel>> {
    let is_set = std::env::var_os("TACHYLITE_LOG").is_some_and(|name| !name.is_empty());
    let filter: LevelFilter = tachylite::log::level_from_env()?;
    Ok(is_set.then(|| {
        filter
            .into_level()
            .map_or(ORT_LOGGING_LEVEL_FATAL, severity_of)
    }))
}

fn severity_of(level: Level) -> OrtLoggingLevel {
    match level {
        Level::ERROR => ORT_LOGGING_LEVEL_ERROR,
        Level::WARN => ORT_LOGGING_LEVEL_WARNING,
        Level::INFO => ORT_LOGGING_LEVEL_INFO,
        _ => ORT_LOGGING_LEVEL_VERBOSE,
    }
}

/// Sends the engine's events to the environment's logger, at the severity that it has now.
pub fn forward_events() {
    // It fails only if it has been done before.
    _ = tracing_subscriber::registry().with(Forward).try_init();
    tracing::callsite::rebuild_interest_cache();
}

struct Forward;

impl<S: Subscriber> Layer<S> for Forward {
    /// With this, an event that is not wanted costs a run one comparison.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(SEVERITIES[environment::logger().severity as usize].2)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(message, "{value:?}"));
        let about = event.metadata();
        environment::logger().log(severity_of(*about.level()), about.target(), message);
    }
}

pub fn log_message(
    logger: &Logger,
    number: c_int,
    message: &CStr,
    file: PathBuf,
    line: c_int,
    function: &CStr,
) -> Result {
    let place = format!("{}:{line} {}", file.display(), function.to_string_lossy());
    logger.log(severity(number)?, place, message.to_string_lossy());
    Ok(())
}
