//! Custom operators: domains of `OrtCustomOp`s, and the libraries that register them.

pub mod context;
mod exceptions;
pub mod info;
mod kernel;
mod operator;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{mem, ptr};

#[cfg(unix)]
use libloading::os::unix::Library;
#[cfg(windows)]
use libloading::os::windows::Library;
use ort_sys::{OrtApiBase, OrtCustomOp, OrtCustomOpDomain, OrtSessionOptions, OrtStatusPtr};
use parking_lot::Mutex;
use tachylite::custom::Operators;

use self::exceptions::catching;
use self::kernel::NodeKernel;
use self::operator::Operator;
use crate::abi::{Array, handles};
use crate::options::SessionOptions;
use crate::status::{Result, Status, require, status};

/// Options keep a clone, which sees the operators that are added later.
#[derive(Clone)]
pub struct Domain {
    name: Arc<str>,
    operators: Arc<Mutex<Vec<Operator>>>,
}

handles!(Domain: OrtCustomOpDomain);

pub fn create_domain(name: &str) -> Result<Box<Domain>> {
    let (name, operators) = (name.into(), Arc::default());
    Ok(Box::new(Domain { name, operators }))
}

pub fn add_operator(domain: &Domain, table: Array<*const OrtCustomOp>) -> Result {
    require!(!table.is_null(), "the operator is null");
    // SAFETY: the header has an operator outlive every session that uses it.
    let operator = unsafe { Operator::read(table.address(), domain.name.clone()) }?;
    domain.operators.lock().extend(operator);
    Ok(())
}

pub fn add_domain(options: &mut SessionOptions, domain: &Domain) -> Result {
    options.domains.push(domain.clone());
    Ok(())
}

/// Several operators may have one name, for different versions or element types.
pub fn operators(domains: &[Domain]) -> Operators {
    let mut overloads = BTreeMap::<_, Vec<Operator>>::new();
    for operator in domains
        .iter()
        .flat_map(|domain| domain.operators.lock().clone())
    {
        let key = (operator.domain.clone(), operator.name.clone());
        overloads.entry(key).or_default().push(operator);
    }
    (overloads.into_iter()).fold(Operators::new(), |all, ((domain, name), overloads)| {
        all.kernel(&domain, &name, move |node| {
            NodeKernel::new(node, &overloads)
        })
    })
}

/// Gives the library's handle, which the caller may close once its sessions are released.
pub fn register_library(options: &mut SessionOptions, path: &str) -> Result<*mut c_void> {
    let handle = open(options, path.as_ref())?.into_raw();
    #[cfg(windows)]
    let handle = handle as *mut c_void;
    Ok(handle)
}

/// The library is never unloaded: threads that it has started may outlive its sessions.
pub fn register_library_for_good(options: &mut SessionOptions, path: PathBuf) -> Result {
    open(options, &path).map(mem::forget)
}

pub fn register_by_name(options: &mut SessionOptions, function: &CStr) -> Result {
    #[cfg(unix)]
    let program = Library::this();
    #[cfg(windows)]
    let program = Library::this().map_err(failure)?;
    register(options, &program, function)
}

/// The operators of a library that was written for onnxruntime, which stays loaded.
///
/// # Safety
///
/// This runs the library's code, as its operators do later.
pub unsafe fn load_operators(path: &Path) -> tachylite::Result<Operators> {
    let mut options = SessionOptions::default();
    register_library_for_good(&mut options, path.into())?;
    Ok(operators(&options.domains))
}

fn open(options: &mut SessionOptions, path: &Path) -> Result<Library> {
    #[cfg(unix)]
    let load = Library::new;
    #[cfg(windows)]
    let load = crate::windows::load_library;
    // SAFETY: the caller names the library in order to run its code.
    let library = unsafe { load(path) }.map_err(failure)?;
    let count = options.domains.len();
    // A library that fails is unloaded, so nothing that it has added may stay.
    let registered = register(options, &library, c"RegisterCustomOps");
    registered.inspect_err(|_| options.domains.truncate(count))?;
    Ok(library)
}

fn register(options: &mut SessionOptions, library: &Library, function: &CStr) -> Result {
    type Register =
        unsafe extern "system-unwind" fn(*mut OrtSessionOptions, *const OrtApiBase) -> OrtStatusPtr;
    let missing = |_| {
        status!(
            ORT_FAIL,
            "Failed to get symbol {}",
            function.to_string_lossy()
        )
    };
    // SAFETY: the header gives the function this signature, and it returns a status of ours or none.
    unsafe {
        let register = library
            .get::<Register>(function.to_bytes_with_nul())
            .map_err(missing)?;
        let options = ptr::from_mut(options).cast();
        Status::take(catching(|| register(options, crate::OrtGetApiBase()))?)
    }
}

fn failure(error: libloading::Error) -> Status {
    let cause = std::error::Error::source(&error).unwrap_or(&error);
    status!(ORT_FAIL, "cannot load custom operators: {cause}")
}
