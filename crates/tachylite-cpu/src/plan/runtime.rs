//! What outlives a plan: the threads, the packed weights and the working memory.

use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_target::ShrinkPolicy;

use crate::base::memory::{Address, Memory, Side};
use crate::base::output_pool::OutputPool;
use crate::base::thread_pool::{Progress, ThreadPool};
use crate::microkernels::Microkernels;
use crate::weights;

/// What the plans of one target share.
pub struct Runtime {
    pub microkernels: Box<dyn Microkernels>,
    pub pool: ThreadPool,
    pub weights: weights::Cache,
    /// The working memory of runs that have ended.
    pub workspaces: Mutex<Vec<Workspace>>,
    pub outputs: Arc<OutputPool>,
    pub shrink_policy: Mutex<ShrinkPolicy>,
    pub guard_pages: Option<Side>,
}

/// The working memory of one run. It grows to fit each plan that borrows it.
pub struct Workspace {
    /// The arena, and then each worker's scratch memory.
    pub memory: Memory,
    /// The inputs, and then the outputs.
    pub addresses: Vec<Address>,
    pub progress: Progress,
}
