//! Background compiling, which a cancelled call does not wait for.
//!
//! Much of compiling cannot be stopped: a driver builds a pipeline in one call. So it goes on by itself
//! on another thread, and leaves its result in a cache. The run's inputs may be memory that the caller
//! still owns, so that thread never holds them: it asks the run for copies, for as long as the run waits.
//!
//! `exit` tears a driver down under any thread that is in it. So this is only for a front that can keep
//! its process alive until [`is_idle`].

use std::cell::OnceCell;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::{panic, process};

use parking_lot::{Mutex, MutexGuard};
use tachylite_ir::{Argument, DType, Result, Tensor, error};
use tachylite_target::{COMPILER_STACK_BYTES, Cancellation};

use crate::execute::no_thread;

/// The running threads that nobody waits for, each with the id of its process: a fork has none of them.
fn abandoned() -> MutexGuard<'static, Vec<(u32, JoinHandle<()>)>> {
    static THREADS: Mutex<Vec<(u32, JoinHandle<()>)>> = Mutex::new(Vec::new());
    let mut threads = THREADS.lock();
    threads.retain(|(owner, thread)| *owner != process::id() || !thread.is_finished());
    threads
}

/// Whether all the abandoned jobs have ended.
pub fn is_idle() -> bool {
    (abandoned().iter()).all(|(owner, _)| *owner != process::id())
}

/// An input that the background thread reads by asking the run for a copy.
pub(crate) struct RemoteArgument {
    dtype: DType,
    shape: Vec<usize>,
    position: usize,
    requests: Sender<Request>,
    contents: OnceCell<Tensor>,
}

/// The position of an input, and where to send its elements.
type Request = (usize, Sender<Result<Tensor>>);

impl Argument for RemoteArgument {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn contents(&self) -> Result<Tensor> {
        if let Some(contents) = self.contents.get() {
            return Ok(contents.clone());
        }
        let (sender, reply) = mpsc::channel();
        // If the run has gone, so has the sender, and there is no reply.
        _ = self.requests.send((self.position, sender));
        let contents = (reply.recv()).map_err(|_| error!(Cancelled, "the run was cancelled"))??;
        Ok(self.contents.get_or_init(|| contents).clone())
    }
}

/// Does a job on a new thread, and waits until it ends or is cancelled.
pub fn run<Output: Send + 'static>(
    cancellation: &Cancellation,
    job: impl FnOnce() -> Result<Output> + Send + 'static,
) -> Result<Output> {
    let no_arguments: &[Tensor] = &[];
    run_on(cancellation, no_arguments, |_| job())
}

/// As [`run`], for a job that reads the inputs of a run.
pub(crate) fn run_on<Output: Send + 'static>(
    cancellation: &Cancellation,
    arguments: &[impl Argument],
    job: impl FnOnce(&[RemoteArgument]) -> Result<Output> + Send + 'static,
) -> Result<Output> {
    cancellation.check()?;
    let (sender, requests) = mpsc::channel();
    let remotes =
        Vec::from_iter(
            arguments
                .iter()
                .zip(0..)
                .map(|(argument, position)| RemoteArgument {
                    dtype: argument.dtype(),
                    shape: argument.shape().to_vec(),
                    position,
                    requests: sender.clone(),
                    contents: OnceCell::new(),
                }),
        );
    let builder = thread::Builder::new().name("tachylite-background".to_owned());
    let (done, output) = mpsc::channel();
    let thread = builder.stack_size(COMPILER_STACK_BYTES).spawn(move || {
        let _until_done = sender;
        _ = done.send(job(&remotes));
    });
    let thread = thread.map_err(no_thread)?;
    loop {
        match cancellation.receive(&requests) {
            Ok(Some((position, reply))) => {
                let contents = arguments[position].contents();
                _ = reply.send(contents.and_then(Tensor::into_exclusive));
            }
            Ok(None) => break,
            Err(cancelled) => {
                abandoned().push((process::id(), thread));
                return Err(cancelled);
            }
        }
    }
    (thread.join()).unwrap_or_else(|cause| panic::resume_unwind(cause));
    (output.recv()).map_err(|_| error!(Internal, "a job ended without a result"))?
}
