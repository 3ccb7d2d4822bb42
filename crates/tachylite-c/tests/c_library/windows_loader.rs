//! Windows' loader takes the library for onnxruntime's.

use libloading::os::windows::{Library, Symbol};
use ort_sys::OrtApiBase;

use crate::{is_alone, library};

type Function = extern "system" fn() -> *const OrtApiBase;

fn load() -> Library {
    // SAFETY: loading the library runs nothing.
    unsafe { Library::new(library()) }.unwrap()
}

/// A program that was linked against a release asks for its functions by number.
#[test]
fn the_exports_have_onnxruntimes_ordinals() {
    let library = load();
    for (ordinal, name) in [
        (1, "OrtGetApiBase"),
        (2, "OrtSessionOptionsAppendExecutionProvider_CPU"),
        (3, "OrtSessionOptionsAppendExecutionProvider_CUDA"),
    ] {
        // SAFETY: the functions are not called.
        let found = unsafe { [library.get_ordinal(ordinal), library.get(name.as_bytes())] };
        let [numbered, named]: [Symbol<Function>; 2] = found.map(Result::unwrap);
        assert_eq!(numbered.as_raw_ptr(), named.as_raw_ptr(), "{name}");
    }
}

#[test]
fn unloading_leaves_the_code_of_its_threads_in_place() {
    if !is_alone("unloading_leaves") {
        return;
    }
    let loaded = load();
    // SAFETY: the header gives the function this signature.
    unsafe { loaded.get::<Function>(b"OrtGetApiBase") }.unwrap()();
    loaded.close().unwrap();
    Library::open_already_loaded("onnxruntime.dll").unwrap();
}
