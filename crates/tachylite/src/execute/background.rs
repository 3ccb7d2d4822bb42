//! Compiling that a cancelled run does not wait for.
//!
//! Much of compiling cannot be stopped: a driver builds a pipeline in one call. So it goes on by itself
//! on another thread, and leaves its result in a cache. The run's inputs may be memory that the caller
//! has lent, so that thread never holds them: it asks the run for copies, for as long as the run waits.

use std::cell::OnceCell;
use std::sync::mpsc::{self, Sender};
use std::thread;

use tachylite_ir::{Argument, DType, Result, Tensor, error};
use tachylite_target::{COMPILER_STACK_BYTES, Cancellation};

/// An input of a run on another thread.
pub(crate) struct Remote {
    dtype: DType,
    shape: Vec<usize>,
    position: usize,
    requests: Sender<Request>,
    contents: OnceCell<Tensor>,
}

/// The position of an input, and where to send its elements.
type Request = (usize, Sender<Result<Tensor>>);

impl Argument for Remote {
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

/// Does a job on a new thread, and waits until it ends or the run is cancelled.
pub(crate) fn in_background<Output: Send + 'static>(
    cancellation: &Cancellation,
    arguments: &[impl Argument],
    job: impl FnOnce(&[Remote]) -> Result<Output> + Send + 'static,
) -> Result<Output> {
    cancellation.check()?;
    let (sender, requests) = mpsc::channel();
    let remotes = Vec::from_iter(
        arguments
            .iter()
            .zip(0..)
            .map(|(argument, position)| Remote {
                dtype: argument.dtype(),
                shape: argument.shape().to_vec(),
                position,
                requests: sender.clone(),
                contents: OnceCell::new(),
            }),
    );
    let builder = thread::Builder::new().name("tachylite-background".to_owned());
    let thread = builder.stack_size(COMPILER_STACK_BYTES).spawn(move || {
        let _until_done = sender;
        job(&remotes)
    });
    let thread = thread.map_err(super::no_thread)?;
    while let Some((position, reply)) = cancellation.receive(&requests)? {
        let contents = arguments[position].contents();
        _ = reply.send(contents.and_then(Tensor::into_exclusive));
    }
    (thread.join()).unwrap_or_else(|cause| std::panic::resume_unwind(cause))
}
