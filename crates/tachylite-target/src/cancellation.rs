//! Cooperative cancellation of runs.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use tachylite_ir::{Result, ensure};

/// A cancellation token, which stops the runs that were given it. Clones share one token, and any
/// thread may cancel it. It cannot be reset.
#[derive(Clone, Default)]
pub struct Cancellation {
    is_cancelled: Arc<AtomicBool>,
    poll: Option<Arc<Poll<StopCallback>>>,
}

type StopCallback = dyn Fn() -> bool + Send + Sync + RefUnwindSafe;

/// A callback that one thread polls at intervals during its run.
struct Poll<ShouldStop: ?Sized> {
    thread: ThreadId,
    start: Instant,
    interval: Duration,
    /// The whole intervals that had passed at the last poll.
    polled_at: AtomicU64,
    has_stopped: AtomicBool,
    should_stop: ShouldStop,
}

impl Poll<StopCallback> {
    fn has_stopped(&self) -> bool {
        if !self.has_stopped.load(Ordering::Relaxed) && thread::current().id() == self.thread {
            let intervals = self.start.elapsed().div_duration_f64(self.interval) as u64;
            if intervals > self.polled_at.load(Ordering::Relaxed) {
                self.polled_at.store(intervals, Ordering::Relaxed);
                (self.has_stopped).store((self.should_stop)(), Ordering::Relaxed);
            }
        }
        self.has_stopped.load(Ordering::Relaxed)
    }
}

impl Cancellation {
    /// A token that has not been cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// This token, for a run on the calling thread that also stops once `should_stop` returns true.
    /// That thread polls it about once in each `interval`, and holds no lock of the session meanwhile.
    ///
    /// Python handles its signals in this way, at no cost to a short run.
    #[doc(hidden)]
    #[must_use]
    pub fn polling(
        &self,
        interval: Duration,
        should_stop: impl Fn() -> bool + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        Self {
            is_cancelled: self.is_cancelled.clone(),
            poll: Some(Arc::new(Poll {
                thread: thread::current().id(),
                start: Instant::now(),
                interval,
                polled_at: AtomicU64::new(0),
                has_stopped: AtomicBool::new(false),
                should_stop,
            })),
        }
    }

    /// Asks the runs to stop, and returns without waiting for them.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    /// Whether [`Cancellation::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
            || self.poll.as_ref().is_some_and(|poll| poll.has_stopped())
    }

    /// Fails with [`ErrorKind::Cancelled`](tachylite_ir::ErrorKind::Cancelled) if it is cancelled.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.is_cancelled(), Cancelled, "the run was cancelled");
        Ok(())
    }

    /// Waits for the next message, or for `None` once the senders are gone. Fails if it is cancelled
    /// first.
    #[doc(hidden)]
    pub fn receive<Message>(&self, messages: &Receiver<Message>) -> Result<Option<Message>> {
        const BETWEEN_CHECKS: Duration = Duration::from_millis(20);
        loop {
            self.check()?;
            match messages.recv_timeout(BETWEEN_CHECKS) {
                Err(RecvTimeoutError::Timeout) => {}
                outcome => return Ok(outcome.ok()),
            }
        }
    }
}

impl fmt::Debug for Cancellation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter
            .debug_tuple("Cancellation")
            .field(&self.is_cancelled))
        .finish()
    }
}
