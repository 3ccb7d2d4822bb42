//! From a lowered module to submitted commands.
//!
//! | step | made once for each | holds |
//! |---|---|---|
//! | [`Compiled`] | module | the schedule, and the caches below |
//! | `Bucket` | set of sizes, rounded up to powers of two | pipelines and weights |
//! | `Binding` | set of sizes | the memory plan, and each launch's grid and arguments |
//! | `Workspace` | run in progress | arenas, staging, and the commands recorded for them |
//!
//! Workspaces belong to the module and not to a binding, so a hundred sequence lengths share one
//! arena, and a new length costs only a binding and a recording.

mod autotune;
mod bind_ahead;
mod binding;
mod bucket;
mod liveness;
mod run;
mod staging;
mod workspace;
mod workspace_pool;

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{Module, Result, Sizes};
use tachylite_target::{Bound, Executable, Order, Schedule};

use crate::gpu::Gpu;
use bind_ahead::BindAhead;
use binding::Binding;
use bucket::{Bucket, BucketKey};
use workspace_pool::IdleWorkspaces;
pub(crate) use workspace_pool::WorkspacePool;

/// Every power of two of both a batch and a sequence length that a server is likely to see.
const MAX_BUCKETS: usize = 64;

pub(crate) struct Compiled {
    module: Module,
    shared: Arc<Shared>,
    /// Oldest first.
    buckets: Mutex<VecDeque<(BucketKey, Arc<Bucket>)>>,
    bind_ahead: Arc<Mutex<BindAhead>>,
}

/// What a module's bindings share.
struct Shared {
    gpu: Arc<Gpu>,
    schedule: Schedule,
    idle: Arc<IdleWorkspaces>,
}

impl Compiled {
    /// Loads the weights, and builds the pipelines for sizes near the hints.
    pub fn new(gpu: Arc<Gpu>, module: Module, hints: &Sizes) -> Result<Self> {
        let shared = Shared {
            schedule: Schedule::new(&module, Order::Levels)?,
            idle: gpu.workspaces.register(),
            gpu,
        };
        let compiled = Self {
            module,
            shared: Arc::new(shared),
            buckets: Mutex::default(),
            bind_ahead: Arc::default(),
        };
        compiled.bucket(hints)?;
        Ok(compiled)
    }

    fn bucket(&self, sizes: &Sizes) -> Result<Arc<Bucket>> {
        let key = BucketKey::new(&self.shared, sizes)?;
        if let Some((_, bucket)) = self.buckets.lock().iter().find(|known| known.0 == key) {
            return Ok(bucket.clone());
        }
        // No lock is held while building, since a waiting rayon thread may take up another bind.
        let options = &self.shared.gpu.options;
        let bucket = Arc::new(match options.autotune {
            true => autotune::fastest(&self.shared, sizes, &key)?,
            false => Bucket::new(&self.shared, &key, &|_| options.tiling_rank)?,
        });
        let mut buckets = self.buckets.lock();
        if buckets.len() == MAX_BUCKETS {
            buckets.pop_front();
        }
        buckets.push_back((key, bucket.clone()));
        Ok(bucket)
    }
}

impl Executable for Compiled {
    fn module(&self) -> &Module {
        &self.module
    }

    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>> {
        let afresh = || Binding::new(self.shared.clone(), self.bucket(sizes)?, sizes);
        Ok(Box::new(BindAhead::bind(&self.bind_ahead, sizes, afresh)?))
    }

    fn bind_will_compile(&self, sizes: &Sizes) -> Result<bool> {
        if self.bind_ahead.lock().is_ready_for(sizes) {
            return Ok(false);
        }
        let key = BucketKey::new(&self.shared, sizes)?;
        Ok(self.buckets.lock().iter().all(|known| known.0 != key))
    }
}
