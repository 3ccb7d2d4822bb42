//! The executor: runs regions on their targets, and control flow and host kernels on the host.

mod block;
mod control;
mod host;
mod region;
mod runtime_tensor;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::{io, panic};

use parking_lot::Mutex;
use tachylite_ir::{Argument, Error, Result, error};
use tachylite_target::Cancellation;

pub(crate) use self::block::Block;
pub(crate) use self::runtime_tensor::RuntimeTensor;
use crate::{KernelProfile, Statistics};

/// The running totals behind [`Statistics`].
#[derive(Default)]
pub(crate) struct Counters {
    plans_compiled: Arc<AtomicU64>,
    copies: AtomicU64,
    bytes_copied: AtomicU64,
}

impl Counters {
    /// A callback that counts a plan, which may be finished after the run that asked for it.
    pub fn plan_counter(&self) -> impl FnOnce() + Send + use<> {
        let plans = self.plans_compiled.clone();
        move || _ = plans.fetch_add(1, Ordering::Relaxed)
    }

    /// Records that a tensor went from the host to a device, or back.
    pub fn count_copy(&self, tensor: &dyn Argument) {
        let bytes = tensor.dtype().bytes_for(tensor.shape().iter().product());
        self.copies.fetch_add(1, Ordering::Relaxed);
        self.bytes_copied.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    pub fn read(&self) -> Statistics {
        Statistics {
            plans_compiled: self.plans_compiled.load(Ordering::Relaxed),
            copies: self.copies.load(Ordering::Relaxed),
            bytes_copied: self.bytes_copied.load(Ordering::Relaxed),
        }
    }
}

/// What all the steps of one run share.
pub(crate) struct Context<'a> {
    pub counters: &'a Counters,
    pub cancellation: Option<&'a Cancellation>,
    /// Whether compiling goes on another thread, so that a cancelled run need not wait for it.
    pub compiles_in_background: bool,
    profile: Option<Mutex<Vec<KernelProfile>>>,
}

impl<'a> Context<'a> {
    pub fn new(counters: &'a Counters) -> Self {
        Self {
            counters,
            cancellation: None,
            compiles_in_background: false,
            profile: None,
        }
    }

    /// For a run that times each kernel.
    pub fn profiling(counters: &'a Counters) -> Self {
        Self {
            profile: Some(Mutex::default()),
            ..Self::new(counters)
        }
    }

    /// What ends the wait for compiling, if that is to be done in the [background](crate::background).
    pub fn background_wait(&self) -> Option<&'a Cancellation> {
        self.cancellation.filter(|_| self.compiles_in_background)
    }

    /// Fails if the run has been cancelled.
    fn check_cancellation(&self) -> Result<()> {
        self.cancellation.map_or(Ok(()), Cancellation::check)
    }

    pub fn into_profile(self) -> Vec<KernelProfile> {
        self.profile.unwrap_or_default().into_inner()
    }
}

/// Unlike collecting results, this allocates once. A loop's trip makes several such lists, and may have
/// only a microsecond of work.
fn try_map<Item, Output>(
    items: impl IntoIterator<Item = Item, IntoIter: ExactSizeIterator>,
    mut function: impl FnMut(Item) -> Result<Output>,
) -> Result<Vec<Output>> {
    let items = items.into_iter();
    let mut outputs = Vec::with_capacity(items.len());
    for item in items {
        outputs.push(function(item)?);
    }
    Ok(outputs)
}

/// Does the jobs at the same time, the last on the calling thread, and gives their results in order.
pub(crate) fn run_concurrently<Job: Send, Output: Send>(
    mut jobs: Vec<Job>,
    context: &Context<'_>,
    work: impl Fn(Job) -> Result<Output> + Sync,
) -> Result<Vec<Output>> {
    let Some(own) = jobs.pop() else {
        return Ok(Vec::new());
    };
    thread::scope(|scope| {
        let (sender, done) = mpsc::channel::<()>();
        let work = &work;
        let threads = jobs.into_iter().map(move |job| {
            let sender = sender.clone();
            start(scope, move || {
                let _until_done = sender;
                work(job)
            })
        });
        let threads = threads.collect::<Result<Vec<_>>>()?;
        let own = work(own);
        // Only the calling thread polls for a cancellation, so it must not sleep through the wait.
        if let Some(cancellation) = context.cancellation {
            cancellation.receive(&done)?;
        }
        threads.into_iter().map(join).chain([own]).collect()
    })
}

/// Does a job on a new thread, and waits for it.
pub(crate) fn on_another_thread<Output: Send>(
    job: impl FnOnce() -> Result<Output> + Send,
) -> Result<Output> {
    thread::scope(|scope| join(start(scope, job)?))
}

fn start<'scope, Output: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    job: impl FnOnce() -> Output + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, Output>> {
    let started = thread::Builder::new().spawn_scoped(scope, job);
    started.map_err(no_thread)
}

pub(crate) fn no_thread(cause: io::Error) -> Error {
    error!(Device, "cannot start a thread: {cause}")
}

fn join<Output>(thread: ScopedJoinHandle<'_, Output>) -> Output {
    thread
        .join()
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
