//! `tachylite._native`: the facade as Python classes. The package in `python/` gives them
//! onnxruntime's shape and deals with NumPy; `_native.pyi` there describes this module.

#![deny(unsafe_code)]

mod decoder;
mod generation;
mod log;
mod session;
mod signals;
mod value;

use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::prelude::*;
use tachylite::ErrorKind;

pyo3::create_exception!(tachylite, Error, PyException, "Any failure of Tachylite.");
pyo3::create_exception!(tachylite, InvalidModel, Error, "The model is malformed.");
pyo3::create_exception!(
    tachylite,
    Unsupported,
    Error,
    "The model needs what a target lacks."
);
pyo3::create_exception!(
    tachylite,
    InvalidInput,
    Error,
    "An input or option does not fit."
);
pyo3::create_exception!(
    tachylite,
    DeviceError,
    Error,
    "A device is missing or has failed."
);
pyo3::create_exception!(tachylite, Cancelled, Error, "The run was terminated.");

fn raise(error: tachylite::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::InvalidModel => InvalidModel::new_err(message),
        ErrorKind::Unsupported => Unsupported::new_err(message),
        ErrorKind::InvalidInput => InvalidInput::new_err(message),
        ErrorKind::Device => DeviceError::new_err(message),
        ErrorKind::Cancelled => Cancelled::new_err(message),
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        _ => Error::new_err(message),
    }
}

#[pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::decoder::{Decoder, State};
    #[pymodule_export]
    use super::generation::{Chat, TextModel};
    #[pymodule_export]
    use super::log::set_default_logger_severity;
    #[pymodule_export]
    use super::session::{Cancellation, Port, Session};
    #[pymodule_export]
    use super::value::Tensor;
    #[pymodule_export]
    use super::{Cancelled, DeviceError, Error, InvalidInput, InvalidModel, Unsupported};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::signals::wait_at_exit(module)?;
        super::log::start()
    }

    /// The targets that `auto` stands for on this machine.
    #[pyfunction]
    fn auto_targets() -> Vec<String> {
        tachylite::Target::auto()
            .iter()
            .map(ToString::to_string)
            .collect()
    }
}
