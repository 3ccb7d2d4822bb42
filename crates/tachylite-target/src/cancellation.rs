//! Stopping a run from outside.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tachylite_ir::{Result, ensure};

/// A switch that stops the runs that were given it. Clones are the same switch, and any thread may
/// throw it. It cannot be thrown back.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// A switch that has not been thrown.
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks the runs to stop, and returns without waiting for them.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether [`Cancellation::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Fails with [`ErrorKind::Cancelled`](tachylite_ir::ErrorKind::Cancelled) if it has.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.is_cancelled(), Cancelled, "the run was cancelled");
        Ok(())
    }
}
