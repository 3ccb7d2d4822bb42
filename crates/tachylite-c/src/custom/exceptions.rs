//! C++ exceptions. Custom operators throw them, since onnxruntime catches them.

use std::ffi::{CStr, c_char, c_void};

use crate::status::{Result, status};

unsafe extern "C" {
    fn tachylite_try(
        body: unsafe extern "C-unwind" fn(*mut c_void),
        handler: unsafe extern "C" fn(*mut c_void, *const c_char),
        data: *mut c_void,
    );
}

/// Turns an exception into a status. The closure only calls foreign functions that may unwind, and does not
/// panic.
pub fn catching<T>(mut call: impl FnMut() -> T) -> Result<T> {
    struct Attempt<'a> {
        call: &'a mut dyn FnMut(),
        message: String,
    }

    unsafe extern "C-unwind" fn body(attempt: *mut c_void) {
        // SAFETY: `tachylite_try` passes on the attempt.
        unsafe { ((*attempt.cast::<Attempt>()).call)() }
    }

    unsafe extern "C" fn handler(attempt: *mut c_void, message: *const c_char) {
        // SAFETY: likewise, and the message is a C string.
        unsafe {
            (*attempt.cast::<Attempt>()).message = CStr::from_ptr(message).to_string_lossy().into()
        }
    }

    let mut value = None;
    let mut attempt = Attempt {
        call: &mut || value = Some(call()),
        message: String::new(),
    };
    // SAFETY: both functions take an attempt, which outlives the call.
    unsafe { tachylite_try(body, handler, (&raw mut attempt).cast()) };
    let message = attempt.message;
    value.ok_or_else(|| status!(ORT_RUNTIME_EXCEPTION, "{message}"))
}
