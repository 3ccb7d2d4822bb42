//! From a lowered module to submitted commands.
//!
//! | step | made once for each | holds |
//! |---|---|---|
//! | [`Compiled`] | module | the schedule, and the caches below |
//! | `Bucket` | set of sizes, rounded up to powers of two | pipelines and weights |
//! | `Binding` | set of sizes | the memory plan, and each launch's workgroups and arguments |
//! | `Workspace` | run in progress | arenas, staging, and the commands recorded for them |
//!
//! Workspaces belong to the module and not to a binding, so a hundred sequence lengths share one
//! arena, and a new length costs only a binding and a recording.

mod arenas;
mod autotune;
mod binding;
mod bucket;
mod liveness;
mod profile;
mod run;
mod staging;
mod workspace;
mod workspace_pool;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tachylite_ir::{Module, Result, Sizes, Symbol};
use tachylite_target::{Bound, BoundsCheck, Executable, Order, Schedule};

use crate::gpu::Gpu;
use crate::kernel::overlap_kv_writes;
use binding::Binding;
use bucket::{Bucket, BucketKey, tiling_symbols};
use workspace_pool::IdleWorkspaces;
pub(crate) use workspace_pool::WorkspacePool;

/// Every power of two of both a batch and a sequence length that a server is likely to see.
const MAX_BUCKETS: usize = 64;

pub(crate) struct Compiled {
    module: Module,
    shared: Arc<Shared>,
    /// Oldest first.
    buckets: Mutex<VecDeque<Arc<Bucket>>>,
    /// The latest sizes and their key. `bind_will_compile` and then `bind` ask for the same.
    latest_key: Mutex<Option<(Sizes, BucketKey)>>,
}

/// What a module's bindings share.
struct Shared {
    gpu: Arc<Gpu>,
    schedule: Schedule,
    bounds: BoundsCheck,
    tiling_symbols: BTreeSet<Symbol>,
    idle: Arc<IdleWorkspaces>,
}

impl Compiled {
    /// Loads the weights, and builds the pipelines for sizes near the hints.
    pub fn new(gpu: Arc<Gpu>, module: Module, hints: &Sizes) -> Result<Self> {
        let mut schedule = Schedule::new(&module, Order::Levels)?;
        overlap_kv_writes(&mut schedule);
        let shared = Shared {
            bounds: BoundsCheck::new(&schedule),
            tiling_symbols: tiling_symbols(&module, &schedule),
            schedule,
            idle: gpu.workspaces.register(),
            gpu,
        };
        let compiled = Self {
            module,
            shared: Arc::new(shared),
            buckets: Mutex::default(),
            latest_key: Mutex::default(),
        };
        compiled.bucket(hints)?;
        Ok(compiled)
    }

    fn key(&self, sizes: &Sizes) -> Result<BucketKey> {
        let mut latest = self.latest_key.lock();
        let key = match latest.take() {
            Some((known, key)) if known == *sizes => key,
            _ => BucketKey::new(&self.shared, sizes)?,
        };
        *latest = Some((sizes.clone(), key.clone()));
        Ok(key)
    }

    fn find_bucket(&self, key: &BucketKey) -> Option<Arc<Bucket>> {
        let buckets = self.buckets.lock();
        buckets.iter().find(|bucket| bucket.key == *key).cloned()
    }

    fn bucket(&self, sizes: &Sizes) -> Result<Arc<Bucket>> {
        let key = self.key(sizes)?;
        if let Some(bucket) = self.find_bucket(&key) {
            return Ok(bucket);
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
        buckets.push_back(bucket.clone());
        Ok(bucket)
    }
}

impl Executable for Compiled {
    fn module(&self) -> &Module {
        &self.module
    }

    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Bound>> {
        let binding = Binding::new(self.shared.clone(), self.bucket(sizes)?, sizes)?;
        Ok(Box::new(binding))
    }

    fn bind_will_compile(&self, sizes: &Sizes) -> Result<bool> {
        Ok(self.find_bucket(&self.key(sizes)?).is_none())
    }
}
