//! What Windows' loader has to be told.

use std::path::{self, Path};
use std::ptr;
use std::sync::Once;

use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
};

/// Some bindings unload the library, while the threads of its pools live on.
pub fn pin_this_library() {
    static PINNED: Once = Once::new();
    let flags = GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS;
    PINNED.call_once(|| {
        // SAFETY: the address is one in this library, and is not read.
        unsafe { GetModuleHandleExW(flags, (&raw const PINNED).cast(), &mut ptr::null_mut()) };
    });
}

/// Loads a library, and those that it needs from its own folder, as onnxruntime does.
///
/// # Safety
///
/// This runs the code of those libraries.
pub unsafe fn load_library(path: &Path) -> Result<Library, libloading::Error> {
    // The flag needs an absolute path. A bare name is looked for in the usual places.
    let (path, flags) = match path::absolute(path) {
        Ok(absolute) if path.parent() != Some(Path::new("")) => {
            (absolute, LOAD_WITH_ALTERED_SEARCH_PATH)
        }
        _ => (path.to_owned(), 0),
    };
    // SAFETY: the caller's contract.
    unsafe { Library::load_with_flags(path, flags) }
}
