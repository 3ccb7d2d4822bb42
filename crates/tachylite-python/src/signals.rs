//! Ctrl-C, and other signals, during calls that have released the GIL.
//!
//! Python runs a signal's handler on its main thread, when that thread asks for it. So a long call asks
//! at intervals. If a handler raises, the call stops and raises the same; if it returns, the call goes on.

use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{panic, thread};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use tachylite::{Cancellation, background};

use crate::raise;

/// Asking takes the GIL, which a busy thread keeps for 5 ms.
const INTERVAL: Duration = Duration::from_millis(200);

/// Does a job on this thread, and cancels it if a handler raises. When this returns the job has ended,
/// so it may borrow the caller's arrays.
pub fn run_cancellable<Output: Send>(
    py: Python<'_>,
    cancellation: &Cancellation,
    job: impl FnOnce(&Cancellation) -> tachylite::Result<Output> + Send,
) -> PyResult<Output> {
    let raised = Arc::new(OnceLock::new());
    let slot = panic::AssertUnwindSafe(raised.clone());
    let cancellation = cancellation.polling(INTERVAL, move || {
        let handled = Python::attach(|py| py.check_signals());
        handled.map_err(|error| slot.set(error)).is_err()
    });
    let outcome = py.detach(|| job(&cancellation));
    match raised.get() {
        Some(error) => Err(error.clone_ref(py)),
        None => outcome.map_err(raise),
    }
}

/// Does a job that cannot be cancelled on a new thread, and leaves it to end by itself if a handler
/// raises. So it must own all that it reads.
pub fn run_in_background<Output: Send + 'static>(
    py: Python<'_>,
    job: impl FnOnce() -> tachylite::Result<Output> + Send + 'static,
) -> PyResult<Output> {
    run_cancellable(py, &Cancellation::new(), |cancellation| {
        background::run(cancellation, job)
    })
}

/// Has the interpreter wait at its exit for what was left in the background, which may be in a driver.
pub fn wait_at_exit(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let wait = wrap_pyfunction!(wait_for_background, module)?;
    (module.py().import("atexit")?).call_method1("register", (wait,))?;
    Ok(())
}

#[pyfunction]
fn wait_for_background(py: Python<'_>) -> PyResult<()> {
    if background::is_idle() {
        return Ok(());
    }
    // A script that has not caught its Ctrl-C ends by that signal, which tears nothing down.
    let sys = py.import("sys")?;
    let uncaught = sys.getattr_opt("last_type")?;
    if uncaught.is_some_and(|kind| kind.is(py.get_type::<PyKeyboardInterrupt>()))
        && !sys.hasattr("ps1")?
    {
        return Ok(());
    }
    while !background::is_idle() {
        py.detach(|| thread::sleep(INTERVAL / 10));
        py.check_signals()?;
    }
    Ok(())
}
