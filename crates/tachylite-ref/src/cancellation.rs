//! Cancellation in the middle of an operator.
//!
//! The evaluator has one thread, so the token is thread-local, and the operators' signatures stay
//! those of their formulas.

use std::cell::RefCell;

use tachylite_ir::Result;
use tachylite_target::Cancellation;

thread_local! {
    static CANCELLATION: RefCell<Option<Cancellation>> = const { RefCell::new(None) };
}

/// Runs a job in which [`check`] fails once the token is cancelled.
pub(crate) fn cancellable<T>(cancellation: &Cancellation, job: impl FnOnce() -> T) -> T {
    let _outer = Restore(CANCELLATION.replace(Some(cancellation.clone())));
    job()
}

/// Fails if this thread's run has been cancelled.
pub(crate) fn check() -> Result<()> {
    // Polling the token may run a signal handler. A run that the handler starts must not see the
    // token.
    let own = Restore(CANCELLATION.take());
    own.0.as_ref().map_or(Ok(()), Cancellation::check)
}

/// As [`check`], but only at every so many steps of a loop whose steps may be short.
pub(crate) fn check_at(step: usize) -> Result<()> {
    const STEPS: usize = 64;
    match step % STEPS {
        0 => check(),
        _ => Ok(()),
    }
}

struct Restore(Option<Cancellation>);

impl Drop for Restore {
    fn drop(&mut self) {
        CANCELLATION.set(self.0.take());
    }
}
