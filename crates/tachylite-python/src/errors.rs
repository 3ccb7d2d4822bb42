//! The package's exceptions, and which of them each kind of failure raises.

use pyo3::exceptions::PyMemoryError;
use pyo3::{PyErr, import_exception};
use tachylite::ErrorKind;

use crate::custom;

import_exception!(tachylite._errors, Cancelled);
import_exception!(tachylite._errors, DeviceError);
import_exception!(tachylite._errors, Error);
import_exception!(tachylite._errors, Fail);
import_exception!(tachylite._errors, InvalidArgument);
import_exception!(tachylite._errors, InvalidModel);
import_exception!(tachylite._errors, InvalidProtobuf);
import_exception!(tachylite._errors, NoSuchFile);
import_exception!(tachylite._errors, NotImplemented);

pub fn raise(error: tachylite::Error) -> PyErr {
    let message = error.to_string();
    custom::with_cause(match error.kind() {
        ErrorKind::InvalidModel => InvalidModel::new_err(message),
        ErrorKind::Unsupported => NotImplemented::new_err(message),
        ErrorKind::InvalidInput => InvalidArgument::new_err(message),
        ErrorKind::Device => DeviceError::new_err(message),
        ErrorKind::Cancelled => Cancelled::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        _ => Fail::new_err(message),
    })
}

/// onnxruntime has classes of their own for a model that cannot be read.
pub fn raise_from_loading(error: tachylite::Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidModel => InvalidProtobuf::new_err(error.to_string()),
        ErrorKind::Io => NoSuchFile::new_err(error.to_string()),
        _ => raise(error),
    }
}
