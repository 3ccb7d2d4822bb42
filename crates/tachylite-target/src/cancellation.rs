//! Stopping a run from outside.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use tachylite_ir::{Result, ensure};

/// A switch that stops the runs that were given it. Clones are the same switch, and any thread may
/// throw it. It cannot be thrown back.
#[derive(Clone, Default)]
pub struct Cancellation {
    is_thrown: Arc<AtomicBool>,
    poll: Option<Arc<Poll<Question>>>,
}

type Question = dyn Fn() -> bool + Send + Sync + RefUnwindSafe;

/// A question that one thread asks at intervals, in the midst of its run.
struct Poll<ShouldStop: ?Sized> {
    thread: ThreadId,
    start: Instant,
    interval: Duration,
    /// The whole intervals that had passed when it last asked.
    asked_at: AtomicU64,
    has_stopped: AtomicBool,
    should_stop: ShouldStop,
}

impl Poll<Question> {
    fn has_stopped(&self) -> bool {
        if !self.has_stopped.load(Ordering::Relaxed) && thread::current().id() == self.thread {
            let intervals = self.start.elapsed().div_duration_f64(self.interval) as u64;
            if intervals > self.asked_at.load(Ordering::Relaxed) {
                self.asked_at.store(intervals, Ordering::Relaxed);
                (self.has_stopped).store((self.should_stop)(), Ordering::Relaxed);
            }
        }
        self.has_stopped.load(Ordering::Relaxed)
    }
}

impl Cancellation {
    /// A switch that has not been thrown.
    pub fn new() -> Self {
        Self::default()
    }

    /// This switch, for a run on the calling thread that also stops once `should_stop` says so. That
    /// thread asks it about once in each `interval`, and holds no lock of the session meanwhile.
    ///
    /// An interpreter handles its signals in this way, at no cost to a short run.
    #[doc(hidden)]
    #[must_use]
    pub fn polling(
        &self,
        interval: Duration,
        should_stop: impl Fn() -> bool + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        Self {
            is_thrown: self.is_thrown.clone(),
            poll: Some(Arc::new(Poll {
                thread: thread::current().id(),
                start: Instant::now(),
                interval,
                asked_at: AtomicU64::new(0),
                has_stopped: AtomicBool::new(false),
                should_stop,
            })),
        }
    }

    /// Asks the runs to stop, and returns without waiting for them.
    pub fn cancel(&self) {
        self.is_thrown.store(true, Ordering::Relaxed);
    }

    /// Whether [`Cancellation::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.is_thrown.load(Ordering::Relaxed)
            || self.poll.as_ref().is_some_and(|poll| poll.has_stopped())
    }

    /// Fails with [`ErrorKind::Cancelled`](tachylite_ir::ErrorKind::Cancelled) if it has.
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
        (formatter.debug_tuple("Cancellation").field(&self.is_thrown)).finish()
    }
}
