//! `OrtSessionOptions`: the facade's [`SessionConfig`], and what only this front needs.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use ort_sys::GraphOptimizationLevel::*;
use ort_sys::{OrtLoggingFunction, OrtSessionOptions, OrtValue, os_char};
use tachylite::compat::SessionConfig;

use crate::abi::{Array, Out, give_text, handles};
use crate::custom::Domain;
use crate::environment;
use crate::logging::{self, Logger, Sink};
use crate::pairs::{Pairs, Texts};
use crate::status::{Result, require, status};
use crate::value::Value;

#[derive(Clone, Default)]
pub struct SessionOptions {
    pub config: SessionConfig,
    pub domains: Vec<Domain>,
    /// Whether the environment says how many threads to use.
    pub shares_threads: bool,
    /// Where the session is saved once it is made.
    pub optimized_model: Option<PathBuf>,
    pub profile_prefix: Option<PathBuf>,
    pub load_is_cancelled: Flag,
    log_id: Option<CString>,
    log_severity: Option<c_int>,
    log_sink: Option<Sink>,
    /// These two are kept only for their getters.
    pub execution_mode: c_int,
    pub without_memory_pattern: bool,
}

handles!(SessionOptions: OrtSessionOptions);

/// Another thread may set this while a session is being made.
#[derive(Default)]
pub struct Flag(AtomicBool);

impl Flag {
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Clone for Flag {
    fn clone(&self) -> Self {
        Self(self.is_set().into())
    }
}

impl SessionOptions {
    /// The environment's logger, with whatever these options change.
    pub fn logger(&self) -> Result<Logger> {
        let shared = environment::logger();
        let severity = self.log_severity.map(logging::severity).transpose()?;
        Ok(Logger {
            severity: (logging::severity_from_outside()?.or(severity)).unwrap_or(shared.severity),
            id: self.log_id.as_ref().unwrap_or(&shared.id).clone(),
            sink: self.log_sink.or(shared.sink),
        })
    }
}

pub fn set_optimization_level(options: &mut SessionOptions, level: c_int) -> Result {
    let levels = [
        ORT_DISABLE_ALL,
        ORT_ENABLE_BASIC,
        ORT_ENABLE_EXTENDED,
        ORT_ENABLE_LAYOUT,
        ORT_ENABLE_ALL,
    ];
    require!(
        levels.iter().any(|&known| known as c_int == level),
        "there is no optimisation level {level}"
    );
    options.config.unoptimized = level == ORT_DISABLE_ALL as c_int;
    Ok(())
}

pub fn set_optimized_model(options: &mut SessionOptions, path: PathBuf) -> Result {
    options.optimized_model = Some(path).filter(|path| !path.as_os_str().is_empty());
    Ok(())
}

pub fn set_execution_mode(options: &mut SessionOptions, mode: c_int) -> Result {
    require!(matches!(mode, 0 | 1), "there is no execution mode {mode}");
    options.execution_mode = mode;
    Ok(())
}

pub fn set_memory_pattern<const IS_ENABLED: bool>(options: &mut SessionOptions) -> Result {
    options.without_memory_pattern = !IS_ENABLED;
    Ok(())
}

pub fn set_threads(options: &mut SessionOptions, threads: c_int) -> Result {
    options.config.threads = threads.into();
    Ok(())
}

pub fn share_threads(options: &mut SessionOptions) -> Result {
    options.shares_threads = true;
    Ok(())
}

pub fn enable_profiling(options: &mut SessionOptions, prefix: PathBuf) -> Result {
    options.profile_prefix = Some(prefix);
    Ok(())
}

pub fn disable_profiling(options: &mut SessionOptions) -> Result {
    options.profile_prefix = None;
    Ok(())
}

pub fn cancel_load(options: &SessionOptions, is_cancelled: bool) -> Result {
    (options.load_is_cancelled.0).store(is_cancelled, Ordering::Relaxed);
    Ok(())
}

pub fn set_log_id(options: &mut SessionOptions, id: &CStr) -> Result {
    options.log_id = Some(id.into());
    Ok(())
}

/// -1 stands for the environment's.
pub fn set_log_severity(options: &mut SessionOptions, severity: c_int) -> Result {
    options.log_severity = (severity != -1).then_some(severity);
    Ok(())
}

pub fn set_log_function(
    options: &mut SessionOptions,
    function: Option<OrtLoggingFunction>,
    parameter: *mut c_void,
) -> Result {
    options.log_sink = Sink::new(function, parameter);
    Ok(())
}

pub fn fix_dim<const IS_DENOTATION: bool>(
    options: &mut SessionOptions,
    name: &str,
    size: i64,
) -> Result {
    let size = usize::try_from(size)
        .map_err(|_| status!(ORT_INVALID_ARGUMENT, "{name:?} cannot have the size {size}"))?;
    match IS_DENOTATION {
        true => options.config.denoted_dims.insert(name.into(), size),
        false => options.config.dims.insert(name.into(), size),
    };
    Ok(())
}

/// The limits of the header, for a session's entries and a run's.
pub fn check_entry(key: &[u8], value: &[u8]) -> Result {
    require!(
        (1..=1024).contains(&key.len()),
        "Config key is empty or has more than 1024 bytes"
    );
    require!(value.len() <= 8192, "Config value has more than 8192 bytes");
    Ok(())
}

pub fn add_entry(options: &mut SessionOptions, key: &str, value: &str) -> Result {
    check_entry(key.as_bytes(), value.as_bytes())?;
    options.config.entries.insert(key.into(), value.into());
    Ok(())
}

pub fn has_entry(options: &SessionOptions, key: &str) -> Result<bool> {
    Ok(options.config.entries.contains_key(key))
}

pub fn entry(
    options: &SessionOptions,
    key: &str,
    buffer: Array<*mut c_char>,
    size: Out<usize>,
) -> Result {
    let value = options.config.entries.get(key);
    let value =
        value.ok_or_else(|| status!(ORT_INVALID_ARGUMENT, "there is no config entry {key:?}"))?;
    give_text(value.as_bytes(), buffer, size)
}

pub fn entries(options: &SessionOptions) -> Result<Box<Pairs>> {
    Ok(Box::new(options.config.entries.iter().collect()))
}

pub fn add_initializer(options: &mut SessionOptions, name: &str, value: &Value) -> Result {
    let initializers = &mut options.config.initializers;
    require!(
        initializers.iter().all(|(other, _)| other != name),
        "the initializer {name:?} is given twice"
    );
    initializers.push((name.into(), value.tensor()?.snapshot()?));
    Ok(())
}

pub fn add_initializers(
    options: &mut SessionOptions,
    names: Texts,
    values: Array<*const *const OrtValue>,
    count: usize,
) -> Result {
    let mut pairs = names.read(count)?.into_iter().zip(values.read(count)?);
    pairs.try_for_each(|(name, value)| add_initializer(options, name, value))
}

pub fn add_external_files(
    options: &mut SessionOptions,
    locations: Array<*const *const os_char>,
    contents: Array<*const *mut c_char>,
    lengths: Array<*const usize>,
    count: usize,
) -> Result {
    let contents = contents
        .read::<Array<_>>(count)?
        .into_iter()
        .zip(lengths.items(count)?);
    for (location, (bytes, &length)) in locations.read::<PathBuf>(count)?.iter().zip(contents) {
        let location = location.to_string_lossy().into_owned();
        let bytes = bytes.of_bytes().items(length)?.into();
        options.config.external_files.insert(location, bytes);
    }
    Ok(())
}
