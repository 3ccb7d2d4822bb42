//! Running a job on the compiler's thread pool, from any other thread.

use tachylite_ir::Result;
use tachylite_target::compile_pool;

use crate::execute::on_another_thread;

/// Does a job on the compiler's pool. The calling thread does nothing else meanwhile.
pub(super) fn install<Output: Send>(job: impl FnOnce() -> Result<Output> + Send) -> Result<Output> {
    let pool = compile_pool()?;
    match rayon::current_thread_index() {
        None => pool.install(job),
        // A rayon thread that waits for another pool runs its own pool's jobs.
        Some(_) => on_another_thread(|| pool.install(job)),
    }
}
