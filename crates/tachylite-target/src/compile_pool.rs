//! The thread pool on which plans are compiled.
//!
//! Compiling uses rayon while it holds a session's lock. On a pool that the user's own jobs share,
//! that could deadlock: its threads might all be waiting for the lock, or the one that holds it
//! might steal a job that wants it too. So compiling has a pool of its own.

use std::process;

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tachylite_ir::{Result, error};

/// The stack of a thread that compiles: as much as a program's main thread usually has.
pub const COMPILER_STACK_BYTES: usize = 8 << 20;

/// The pool on which targets are asked to compile. It lasts as long as the process.
pub fn compile_pool() -> Result<&'static ThreadPool> {
    /// With the id of its process, since a fork has none of the threads.
    static POOL: Mutex<Option<(u32, &ThreadPool)>> = Mutex::new(None);
    let mut kept = POOL.lock();
    if let Some((_, pool)) = kept.filter(|(owner, _)| *owner == process::id()) {
        return Ok(pool);
    }
    let builder = (ThreadPoolBuilder::new().stack_size(COMPILER_STACK_BYTES))
        .thread_name(|number| format!("tachylite-compile-{number}"));
    let pool = (builder.build())
        .map_err(|cause| error!(Device, "cannot start the compiler's threads: {cause}"))?;
    Ok(kept.insert((process::id(), Box::leak(Box::new(pool)))).1)
}
