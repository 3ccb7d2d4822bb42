//! `OrtEnv`: one for the whole process, which lasts until each `CreateEnv` has been released.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use ort_sys::{
    OrtArenaCfg, OrtEnv, OrtEnvCreationOptions, OrtLoggingFunction, OrtPrepackedWeightsContainer,
    OrtThreadingOptions,
};
use parking_lot::Mutex;

use crate::abi::{Argument, Array, handles};
use crate::allocator::Allocator;
use crate::logging::{self, Logger, Sink};
use crate::memory_info::MemoryInfo;
use crate::pairs::Texts;
use crate::status::{Result, require, status};

pub struct Environment(Mutex<Option<State>>);

struct State {
    references: usize,
    logger: Arc<Logger>,
    /// For the sessions that have no threads of their own.
    threads: c_int,
    /// They serve `GetSharedAllocator`. Sessions plan their own memory.
    allocators: Vec<(MemoryInfo, Allocator)>,
}

#[derive(Default)]
pub struct ThreadingOptions {
    threads: c_int,
}

/// Settings for a part of onnxruntime that Tachylite lacks. The byte makes each handle distinct.
#[derive(Default)]
pub struct Unused(#[expect(dead_code)] u8);

handles!(Environment: OrtEnv);
handles!(ThreadingOptions: OrtThreadingOptions);
handles!(Unused: OrtArenaCfg, OrtPrepackedWeightsContainer);

static ENVIRONMENT: Environment = Environment(Mutex::new(None));

impl Environment {
    fn with<T>(&self, action: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.0.lock();
        let state = state.as_mut();
        action(
            state.ok_or_else(|| {
                status!(ORT_INVALID_ARGUMENT, "the environment has been released")
            })?,
        )
    }

    pub fn threads(&self) -> Result<c_int> {
        self.with(|state| Ok(state.threads))
    }
}

/// The environment's logger, or the default one if there is no environment.
pub fn logger() -> Arc<Logger> {
    (ENVIRONMENT.with(|state| Ok(state.logger.clone()))).unwrap_or_default()
}

pub fn create(severity: c_int, id: Option<&CStr>) -> Result<*mut OrtEnv> {
    create_with_all(None, std::ptr::null_mut(), severity, id, None)
}

pub fn create_with_logger(
    function: Option<OrtLoggingFunction>,
    parameter: *mut c_void,
    severity: c_int,
    id: Option<&CStr>,
) -> Result<*mut OrtEnv> {
    create_with_all(function, parameter, severity, id, None)
}

pub fn create_with_threads(
    severity: c_int,
    id: Option<&CStr>,
    threading: &ThreadingOptions,
) -> Result<*mut OrtEnv> {
    create_with_all(None, std::ptr::null_mut(), severity, id, Some(threading))
}

pub fn create_with_options(options: Array<*const OrtEnvCreationOptions>) -> Result<*mut OrtEnv> {
    let options = &options.items(1)?[0];
    // SAFETY: the caller's contract covers what its options point to.
    let (id, threading) = unsafe {
        (
            Argument::<*const c_char>::read(options.log_id)?,
            Argument::<*const OrtThreadingOptions>::read(options.threading_options)?,
        )
    };
    let (function, parameter) = (
        options.custom_logging_function,
        options.custom_logging_param,
    );
    create_with_all(
        function,
        parameter,
        options.logging_severity_level,
        id,
        threading,
    )
}

/// If the environment exists, the settings are ignored, as the header says.
pub fn create_with_all(
    function: Option<OrtLoggingFunction>,
    parameter: *mut c_void,
    severity: c_int,
    id: Option<&CStr>,
    threading: Option<&ThreadingOptions>,
) -> Result<*mut OrtEnv> {
    let logger = Logger {
        severity: logging::severity_from_outside()?.unwrap_or(logging::severity(severity)?),
        id: id.unwrap_or_default().into(),
        sink: Sink::new(function, parameter),
    };
    let fresh = State {
        references: 0,
        logger: logger.into(),
        threads: threading.map_or(0, |threading| threading.threads),
        allocators: Vec::new(),
    };
    ENVIRONMENT.0.lock().get_or_insert(fresh).references += 1;
    logging::forward_events();
    Ok((&raw const ENVIRONMENT).cast_mut().cast())
}

pub fn release(environment: &Environment) -> Result {
    environment.0.lock().take_if(|state| {
        state.references -= 1;
        state.references == 0
    });
    Ok(())
}

pub fn set_severity(environment: &Environment, severity: c_int) -> Result {
    let severity = logging::severity_from_outside()?.unwrap_or(logging::severity(severity)?);
    environment.with(|state| {
        Arc::make_mut(&mut state.logger).severity = severity;
        Ok(())
    })?;
    logging::forward_events();
    Ok(())
}

pub fn set_threads(options: &mut ThreadingOptions, threads: c_int) -> Result {
    options.threads = threads;
    Ok(())
}

fn register(environment: &Environment, info: &MemoryInfo, allocator: Allocator) -> Result {
    environment.with(|state| {
        state
            .allocators
            .retain(|(known, _)| !known.is_same_memory(info));
        state.allocators.push((info.clone(), allocator));
        Ok(())
    })
}

pub fn register_allocator(environment: &Environment, allocator: Allocator) -> Result {
    register(environment, allocator.info()?, allocator)
}

pub fn register_arena(environment: &Environment, info: &MemoryInfo, _: Option<&Unused>) -> Result {
    require!(
        info.is_host_accessible(),
        "only an allocator of the host's memory can be shared"
    );
    register(environment, info, Allocator::host())
}

pub fn register_providers_arena(
    environment: &Environment,
    _provider: &CStr,
    info: &MemoryInfo,
    _: Option<&Unused>,
    _: Texts,
    _: Texts,
    _: usize,
) -> Result {
    register(environment, info, Allocator::host())
}

pub fn unregister_allocator(environment: &Environment, info: &MemoryInfo) -> Result {
    environment.with(|state| {
        let removed = (state.allocators).extract_if(.., |(known, _)| known.is_same_memory(info));
        require!(
            removed.count() > 0,
            "no allocator is registered for {:?}",
            info.name
        );
        Ok(())
    })
}

pub fn shared_allocator(environment: &Environment, info: &MemoryInfo) -> Result<Option<Allocator>> {
    environment.with(|state| {
        let found = (state.allocators.iter()).find(|(known, _)| known.is_same_memory(info));
        Ok((found.map(|found| found.1)).or(info.is_host_accessible().then(Allocator::host)))
    })
}

pub fn create_arena(_: usize, _: c_int, _: c_int, _: c_int) -> Result<Box<Unused>> {
    Ok(Box::default())
}

pub fn create_arena_by_keys(
    keys: Texts,
    _: Array<*const usize>,
    count: usize,
) -> Result<Box<Unused>> {
    const KEYS: [&str; 6] = [
        "max_mem",
        "arena_extend_strategy",
        "initial_chunk_size_bytes",
        "max_dead_bytes_per_chunk",
        "initial_growth_chunk_size_bytes",
        "max_power_of_two_extend_bytes",
    ];
    for key in keys.read::<&str>(count)? {
        require!(KEYS.contains(&key), "an arena has no setting {key:?}");
    }
    Ok(Box::default())
}
