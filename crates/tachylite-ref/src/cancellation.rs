//! Cancellation in the midst of an operator.
//!
//! The evaluator has one thread, so the switch is kept with that thread, and the operators' signatures
//! stay those of their formulas.

use std::cell::RefCell;

use tachylite_ir::Result;
use tachylite_target::Cancellation;

thread_local! {
    static CANCELLATION: RefCell<Option<Cancellation>> = const { RefCell::new(None) };
}

/// Does a job in which [`check`] fails once the switch is thrown.
pub(crate) fn cancellable<T>(cancellation: &Cancellation, job: impl FnOnce() -> T) -> T {
    let _outer = Restore(CANCELLATION.replace(Some(cancellation.clone())));
    job()
}

/// Fails if this thread's run has been cancelled.
pub(crate) fn check() -> Result<()> {
    // Asking the switch may run a signal's handler, and a run that this starts is not the switch's.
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
