//! What the functions give: new handles, borrowed ones, text and numbers.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use ort_sys::*;

use super::{Array, Handle, Out};
use crate::status::{Result, Status, require};

/// A type that C gets back.
pub trait Returned {
    /// The type itself, or the integer for an enum.
    type Bits;

    /// What an entry returns if it fails.
    fn failure(status: Status) -> Self::Bits;
}

/// A Rust value that C gets as a `C`.
pub trait Give<C: Returned> {
    fn give(self) -> C::Bits;
}

impl Returned for OrtStatusPtr {
    type Bits = Self;

    fn failure(status: Status) -> Self {
        Self(Box::into_raw(Box::new(status)).cast())
    }
}

impl Give<OrtStatusPtr> for () {
    fn give(self) -> OrtStatusPtr {
        OrtStatusPtr::default()
    }
}

macro_rules! by_value {
    ($($rust:ty: $($c:ty),+;)+) => {$($(
        impl Returned for $c {
            type Bits = $rust;

            fn failure(_: Status) -> $rust {
                Default::default()
            }
        }

        impl Give<$c> for $rust {
            fn give(self) -> Self {
                self
            }
        }
    )+)+};
}

by_value! {
    (): ();
    bool: bool;
    u8: u8;
    f32: f32;
    u32: u32;
    i64: i64;
    u64: u64;
    usize: usize;
    c_int: c_int, ExecutionMode, ONNXTensorElementDataType, ONNXType, OrtAllocatorType,
        OrtDeviceMemoryType, OrtErrorCode, OrtHardwareDeviceType, OrtLoggingLevel, OrtMemType,
        OrtMemoryInfoDeviceType;
}

impl Give<c_int> for bool {
    fn give(self) -> c_int {
        self.into()
    }
}

impl<C> Returned for *const C {
    type Bits = Self;

    fn failure(_: Status) -> Self {
        ptr::null()
    }
}

impl<C> Returned for *mut C {
    type Bits = Self;

    fn failure(_: Status) -> Self {
        ptr::null_mut()
    }
}

impl<C> Give<*const C> for *const C {
    fn give(self) -> Self {
        self
    }
}

impl<C> Give<*mut C> for *mut C {
    fn give(self) -> Self {
        self
    }
}

/// A handle that the caller must release.
impl<C, T: Handle<C>> Give<*mut C> for Box<T> {
    fn give(self) -> *mut C {
        Box::into_raw(self).cast()
    }
}

/// A handle that lives as long as what it was borrowed from.
impl<C, T: Handle<C>> Give<*const C> for &T {
    fn give(self) -> *const C {
        ptr::from_ref(self).cast()
    }
}

impl Give<*const c_char> for &CStr {
    fn give(self) -> *const c_char {
        self.as_ptr()
    }
}

impl<C, T: Give<*const C>> Give<*const C> for Option<T> {
    fn give(self) -> *const C {
        self.map_or(ptr::null(), T::give)
    }
}

impl<C, T: Give<*mut C>> Give<*mut C> for Option<T> {
    fn give(self) -> *mut C {
        self.map_or(ptr::null_mut(), T::give)
    }
}

/// The text as C would read it: up to its first zero.
pub fn c_string(text: impl Into<Vec<u8>>) -> CString {
    let mut bytes = text.into();
    bytes.truncate(bytes.iter().take_while(|&&byte| byte != 0).count());
    CString::new(bytes).unwrap_or_default()
}

/// The header's convention for text in the caller's buffer: `size` comes back as what is needed,
/// with the final zero, and a null buffer asks only for that.
pub fn give_text(text: &[u8], buffer: Array<*mut c_char>, size: Out<usize>) -> Result {
    let needed = text.len() + 1;
    if buffer.is_null() {
        size.set(needed);
        return Ok(());
    }
    let room = size.get();
    size.set(needed);
    require!(
        room >= needed,
        "the buffer has {room} bytes, but needs {needed}"
    );
    buffer
        .of_bytes()
        .fill(needed, text.iter().copied().chain([0]))
}
