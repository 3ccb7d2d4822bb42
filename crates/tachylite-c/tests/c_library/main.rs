//! The library as C sees it. What onnxruntime can be asked too is compared in `tests/c_clients`.

mod heap;
#[cfg(target_os = "linux")]
mod linux_loader;
mod sessions;
mod table;
#[cfg(windows)]
mod windows_loader;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, ptr};

use ort_sys::*;

fn api() -> &'static OrtApi {
    // SAFETY: the tables are static.
    unsafe { &*((*onnxruntime::OrtGetApiBase()).GetApi)(ORT_API_VERSION) }
}

/// The code and the message of a failure.
type Outcome<T = ()> = Result<T, (OrtErrorCode, String)>;

fn outcome(status: OrtStatusPtr) -> Outcome {
    if status.0.is_null() {
        return Ok(());
    }
    // SAFETY: the status is the library's, and is released last.
    unsafe {
        let message = CStr::from_ptr((api().GetErrorMessage)(status.0));
        let failure = (
            (api().GetErrorCode)(status.0),
            message.to_string_lossy().into_owned(),
        );
        (api().ReleaseStatus)(status.0);
        Err(failure)
    }
}

/// Calls an entry. The tests keep to the header, which makes that safe.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        let entry = $crate::api().$name;
        // SAFETY: as above.
        unsafe { entry($($argument),*) }
    }};
}

/// Calls an entry that must succeed.
macro_rules! check {
    ($($call:tt)+) => { $crate::outcome($crate::call!($($call)+)).unwrap() };
}

/// Likewise, and returns what it puts in its last parameter.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        $crate::check!($name($($argument,)* &mut result));
        result
    }};
}

use {call, check, get};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// What cargo has just built.
fn library() -> PathBuf {
    env::current_exe()
        .unwrap()
        .with_file_name(format!("{DLL_PREFIX}onnxruntime{DLL_SUFFIX}"))
}

/// Whether this process runs only one test. If not, the named test is run in one that does.
fn is_alone(test: &str) -> bool {
    const ALONE: &str = "TACHYLITE_TEST_IS_ALONE";
    if env::var_os(ALONE).is_some() {
        return true;
    }
    let mut alone = Command::new(env::current_exe().unwrap());
    let output = alone
        .arg(test)
        .env(ALONE, "1")
        .env_remove("TACHYLITE_LOG")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("ok. 1 passed"), "{printed}");
    false
}

/// Bytes, or UTF-16 on Windows, and then a zero.
fn c_path(path: &Path) -> Vec<os_char> {
    #[cfg(unix)]
    let units = path.as_os_str().as_encoded_bytes().iter().copied();
    #[cfg(windows)]
    let units = std::os::windows::ffi::OsStrExt::encode_wide(path.as_os_str());
    units.chain([0]).map(|unit| unit as os_char).collect()
}

/// A tensor over the elements, which must outlive it.
fn over(elements: &mut [f32], shape: &[i64]) -> *mut OrtValue {
    let allocator = get!(GetAllocatorWithDefaultOptions());
    let host = get!(AllocatorGetInfo(allocator));
    let (data, bytes) = (ptr::from_mut(elements).cast(), size_of_val(elements));
    let float = ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    get!(CreateTensorWithDataAsOrtValue(
        host,
        data,
        bytes,
        shape.as_ptr(),
        shape.len(),
        float
    ))
}

#[test]
fn the_quick_clients_give_onnxruntimes_results() {
    let variables = ["TACHYLITE_PYTHON", "TACHYLITE_C_CLIENTS"].map(env::var_os);
    let [Some(python), Some(installed)] = variables else {
        return eprintln!(
            "!!!! SKIPPING the C library's clients, which `cargo xtask test` installs"
        );
    };
    let status = Command::new(python)
        .args(["-m", "c_clients", "cpp", "custom", "genai", "--installed"])
        .arg(installed)
        .arg("--library")
        .arg(library())
        .env("PYTHONPATH", root().join("tests"))
        .env("ORT_DISABLE_TELEMETRY", "1")
        .status();
    assert!(status.unwrap().success());
}
