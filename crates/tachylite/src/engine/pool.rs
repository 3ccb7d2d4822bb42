//! The threads that plans are compiled on.
//!
//! Compiling uses rayon while it holds a session's lock. On a pool that the user's own jobs share,
//! that could deadlock: its threads might all be waiting for the lock, or the one that holds it
//! might steal a job that wants it too. So compiling has a pool of its own.

use std::sync::OnceLock;

use rayon::{ThreadPool, ThreadPoolBuilder};
use tachylite_ir::{Result, error};

use crate::execute::on_another_thread;

/// Does a job on the compiler's pool. The calling thread does nothing else meanwhile.
pub(super) fn compile<Output: Send>(job: impl FnOnce() -> Result<Output> + Send) -> Result<Output> {
    let pool = pool()?;
    match rayon::current_thread_index() {
        None => pool.install(job),
        // A rayon thread that waits for another pool runs its own pool's jobs.
        Some(_) => on_another_thread(|| pool.install(job)),
    }
}

fn pool() -> Result<&'static ThreadPool> {
    /// As much as a program's main thread usually has.
    const STACK_BYTES: usize = 8 << 20;
    static POOL: OnceLock<ThreadPool> = OnceLock::new();
    if let Some(pool) = POOL.get() {
        return Ok(pool);
    }
    let builder = ThreadPoolBuilder::new().stack_size(STACK_BYTES);
    let pool = (builder
        .thread_name(|number| format!("tachylite-compile-{number}"))
        .build())
    .map_err(|cause| error!(Device, "cannot start the compiler's threads: {cause}"))?;
    Ok(POOL.get_or_init(|| pool))
}
