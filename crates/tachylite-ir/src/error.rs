//! The one error type of every Tachylite library.

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

/// Whose fault a failure is, and so what can be done about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model or program is malformed.
    InvalidModel,
    /// The model is valid, but uses something that Tachylite or the chosen target lacks.
    Unsupported,
    /// A tensor or option given by the caller does not fit.
    InvalidInput,
    /// A device is missing or has failed.
    Device,
    /// The host or a device has too little memory.
    OutOfMemory,
    /// A file could not be read, written or fetched.
    Io,
    /// The caller stopped the run.
    Cancelled,
    /// A fault in Tachylite itself.
    Internal,
    /// A custom operator has failed.
    CustomOperator,
}

/// A failure: its [kind](ErrorKind) and a message that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The result of a Tachylite operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says where the failure happened, in front of the message.
    #[must_use]
    pub fn context(self, place: impl Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {}", self.message))
    }

    /// As [`Error::context`], for a place that may be unknown.
    #[must_use]
    pub fn at(self, place: Option<impl Display>) -> Self {
        match place {
            Some(place) => self.context(place),
            None => self,
        }
    }
}

/// Calls a function, and turns its panic into an error of this kind.
pub fn catch_panic<T>(kind: ErrorKind, call: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|cause| {
        let formatted = cause.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(cause.downcast_ref().copied()).unwrap_or("?");
        Err(Error::new(kind, format_args!("a panic: {message}")))
    })
}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns early with an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error!($($error)+))
    };
}

/// Returns early with an [`error!`] unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::bail!($($error)+);
        }
    };
}
