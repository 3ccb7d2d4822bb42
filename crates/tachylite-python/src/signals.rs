//! Ctrl-C, and other signals, during calls that have let go of the interpreter.
//!
//! Python runs a signal's handler on its main thread, when that thread asks for it. So a long call asks
//! at intervals. If a handler raises, the call stops and raises the same; if it returns, the call goes on.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{panic, thread};

use pyo3::prelude::*;
use tachylite::Cancellation;

use crate::raise;

/// Asking takes the interpreter's lock, which a busy thread keeps for 5 ms.
const INTERVAL: Duration = Duration::from_millis(200);

/// Does a job on this thread, and cancels it if a handler raises. When this returns the job has ended,
/// so it may borrow the caller's arrays.
pub fn cancelling<Output: Send>(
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
pub fn abandoning<Output: Send + 'static>(
    py: Python<'_>,
    job: impl FnOnce() -> tachylite::Result<Output> + Send + 'static,
) -> PyResult<Output> {
    /// As much as Python's main thread usually has.
    const STACK_BYTES: usize = 8 << 20;
    let (sender, done) = mpsc::channel::<()>();
    let builder = thread::Builder::new().name("tachylite-open".to_owned());
    let thread = builder.stack_size(STACK_BYTES).spawn(move || {
        let _until_done = sender;
        job()
    })?;
    cancelling(py, &Cancellation::new(), move |cancellation| {
        cancellation.receive(&done)?;
        (thread.join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}
