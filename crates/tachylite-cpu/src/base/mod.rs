//! What every layer uses: memory, views of it, and the thread pool.

pub mod axis;
pub mod buffer;
pub mod guard_pages;
pub mod matrix;
pub mod memory;
pub mod output_pool;
pub mod partition;
pub mod thread_pool;
pub mod view;
pub mod window;
