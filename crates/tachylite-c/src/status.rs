//! `OrtStatus`: an error code and a message.

use std::ffi::{CStr, CString, c_int};
use std::fmt::{self, Display};

use ort_sys::{OrtErrorCode, OrtStatus, OrtStatusPtr};
use tachylite::ErrorKind;

use crate::abi::{c_string, handles};

/// Makes a [`Status`] from the name of an error code and a format string.
macro_rules! status {
    ($code:ident, $($message:tt)+) => {
        $crate::status::Status::new(ort_sys::OrtErrorCode::$code, format_args!($($message)+))
    };
}

/// Returns early with `ORT_INVALID_ARGUMENT` unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::status::status!(ORT_INVALID_ARGUMENT, $($message)+));
        }
    };
}

pub(crate) use {require, status};

pub struct Status {
    /// An `OrtErrorCode`, or any other number that a caller chose.
    code: c_int,
    message: CString,
}

handles!(Status: OrtStatus);

pub type Result<T = (), E = Status> = std::result::Result<T, E>;

impl Status {
    pub fn new(code: OrtErrorCode, message: impl Display) -> Self {
        Self {
            code: code as c_int,
            message: c_string(message.to_string()),
        }
    }
}

impl Display for Status {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.message.to_string_lossy().fmt(formatter)
    }
}

impl Status {
    /// The outcome that a function of the caller's has returned.
    ///
    /// # Safety
    ///
    /// The status must be null, or one of this library's that nothing else releases.
    pub unsafe fn take(OrtStatusPtr(status): OrtStatusPtr) -> Result {
        match status.is_null() {
            true => Ok(()),
            // SAFETY: every status is given away as a box.
            false => Err(*unsafe { Box::from_raw(status.cast()) }),
        }
    }
}

/// A custom operator's failure, on its way through the facade.
impl From<Status> for tachylite::Error {
    fn from(status: Status) -> Self {
        let kind = match status.code {
            code if code == OrtErrorCode::ORT_INVALID_ARGUMENT as c_int => ErrorKind::InvalidInput,
            code if code == OrtErrorCode::ORT_NOT_IMPLEMENTED as c_int => ErrorKind::Unsupported,
            _ => ErrorKind::CustomOperator,
        };
        Self::new(kind, status)
    }
}

impl From<tachylite::Error> for Status {
    fn from(error: tachylite::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidModel => OrtErrorCode::ORT_INVALID_GRAPH,
            ErrorKind::Unsupported => OrtErrorCode::ORT_NOT_IMPLEMENTED,
            ErrorKind::InvalidInput => OrtErrorCode::ORT_INVALID_ARGUMENT,
            ErrorKind::Device => OrtErrorCode::ORT_EP_FAIL,
            // The code says nothing, so programs tell termination by these words.
            ErrorKind::Cancelled => {
                return status!(ORT_FAIL, "Exiting due to terminate flag being set to true.");
            }
            _ => OrtErrorCode::ORT_FAIL,
        };
        Self::new(code, error)
    }
}

pub fn create(code: c_int, message: Option<&CStr>) -> Result {
    let message = message.unwrap_or_default().to_owned();
    Err(Status { code, message })
}

pub fn code(status: Option<&Status>) -> Result<c_int> {
    Ok(status.map_or(0, |status| status.code))
}

pub fn message(status: Option<&Status>) -> Result<&CStr> {
    Ok(status.map_or(c"", |status| &status.message))
}
