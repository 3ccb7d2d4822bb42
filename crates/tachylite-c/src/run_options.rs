//! `OrtRunOptions`: termination, adapters, and settings that are only kept.

use std::ffi::{CStr, CString, c_int};

use ort_sys::OrtRunOptions;
use parking_lot::Mutex;
use tachylite::Cancellation;

use crate::abi::handles;
use crate::adapter::Adapter;
use crate::options::check_entry;
use crate::pairs::{self, Pairs};
use crate::status::Result;

pub struct RunOptions {
    /// Another thread may set this during a run. Unsetting it starts a new token.
    pub termination: Mutex<Cancellation>,
    pub adapters: Vec<Adapter>,
    pub severity: c_int,
    pub verbosity: c_int,
    tag: CString,
    entries: Pairs,
}

handles!(RunOptions: OrtRunOptions);

pub fn create() -> Result<Box<RunOptions>> {
    Ok(Box::new(RunOptions {
        termination: Mutex::default(),
        adapters: Vec::new(),
        severity: -1,
        verbosity: 0,
        tag: CString::default(),
        entries: Pairs::default(),
    }))
}

pub fn terminate(options: &RunOptions) -> Result {
    options.termination.lock().cancel();
    Ok(())
}

pub fn unset_termination(options: &RunOptions) -> Result {
    let mut termination = options.termination.lock();
    if termination.is_cancelled() {
        *termination = Cancellation::new();
    }
    Ok(())
}

pub fn add_adapter(options: &mut RunOptions, adapter: &Adapter) -> Result {
    options.adapters.push(adapter.clone());
    Ok(())
}

pub fn set_severity(options: &mut RunOptions, severity: c_int) -> Result {
    options.severity = severity;
    Ok(())
}

pub fn set_verbosity(options: &mut RunOptions, verbosity: c_int) -> Result {
    options.verbosity = verbosity;
    Ok(())
}

pub fn set_tag(options: &mut RunOptions, tag: Option<&CStr>) -> Result {
    options.tag = tag.unwrap_or_default().into();
    Ok(())
}

pub fn tag(options: &RunOptions) -> Result<&CStr> {
    Ok(&options.tag)
}

pub fn add_entry(options: &mut RunOptions, key: &CStr, value: &CStr) -> Result {
    check_entry(key.to_bytes(), value.to_bytes())?;
    pairs::add(&mut options.entries, key, value)
}

pub fn entry<'a>(options: &'a RunOptions, key: &CStr) -> Result<Option<&'a CStr>> {
    pairs::get(&options.entries, key)
}
