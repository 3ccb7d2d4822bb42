//! `tachylite._native`: the facade as Python classes. The package in `python/` gives them
//! onnxruntime's shape and deals with NumPy; `_native.pyi` there describes this module.

#![deny(unsafe_code)]

mod custom;
mod decoder;
mod errors;
mod generation;
mod log;
mod port;
mod session;
mod settings;
mod signals;
mod value;

use pyo3::prelude::*;

use self::errors::raise;

#[pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;
    use tachylite::compat;

    #[pymodule_export]
    use super::custom::Library;
    #[pymodule_export]
    use super::decoder::{Decoder, State};
    #[pymodule_export]
    use super::generation::{Chat, TextModel};
    #[pymodule_export]
    use super::log::set_default_logger_severity;
    #[pymodule_export]
    use super::port::Port;
    #[pymodule_export]
    use super::session::{Cancellation, Session};
    #[pymodule_export]
    use super::value::Tensor;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const ONNXRUNTIME_VERSION: &str = compat::VERSION;
    #[pymodule_export]
    const CPU_PROVIDER: &str = compat::CPU_PROVIDER;
    #[pymodule_export]
    const GPU_PROVIDER: &str = compat::GPU_PROVIDER;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::signals::wait_at_exit(module)?;
        super::log::start()
    }

    /// Makes the random operators of all later runs repeatable.
    #[pyfunction]
    fn set_seed(seed: i64) {
        compat::set_seed(seed);
    }

    /// The providers that a session uses by default, best first.
    #[pyfunction]
    fn get_available_providers() -> Vec<String> {
        compat::available_providers()
    }
}
