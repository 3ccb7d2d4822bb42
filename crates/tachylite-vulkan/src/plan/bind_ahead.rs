//! Binding ahead: binding and recording for the next sizes while the device runs the present ones.
//!
//! A decoder's KV cache is one position longer with every token, so no decode step finds a binding
//! or a recording. Making them takes the host nearly as long as the run takes a large GPU.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tachylite_ir::{Result, Sizes};

use super::workspace::Workspace;
use super::{Binding, BucketKey};

/// What a module has been bound to lately, and the binding that it is expected to need next.
#[derive(Default)]
pub(super) struct BindAhead {
    latest: Sizes,
    expected: Sizes,
    ready: Option<Binding>,
}

/// The binding that is to be made during a run.
pub(super) struct BindAheadTask {
    sizes: Sizes,
    /// Where to leave it, unless the module has been dropped.
    bind_ahead: Weak<Mutex<BindAhead>>,
}

impl BindAhead {
    pub fn is_ready_for(&self, sizes: &Sizes) -> bool {
        (self.ready.as_ref()).is_some_and(|ready| ready.sizes == *sizes)
    }

    /// The binding that was made ahead, or else a new one. If the sizes have twice moved by the same
    /// step, its first run prepares for a third.
    pub fn bind(
        shared: &Arc<Mutex<Self>>,
        sizes: &Sizes,
        bind_now: impl FnOnce() -> Result<Binding>,
    ) -> Result<Binding> {
        let mut this = shared.lock();
        let ready = this.ready.take().filter(|ready| ready.sizes == *sizes);
        let is_steady = this.expected == *sizes;
        let extrapolate =
            |(now, before): (&i64, &i64)| now.saturating_add(now.abs_diff(*before) as i64);
        this.expected = Sizes(
            sizes
                .0
                .iter()
                .zip(&this.latest.0)
                .map(extrapolate)
                .collect(),
        );
        this.latest.clone_from(sizes);
        let task = (is_steady && this.expected != *sizes).then(|| BindAheadTask {
            sizes: this.expected.clone(),
            bind_ahead: Arc::downgrade(shared),
        });
        drop(this);
        let mut binding = ready.map_or_else(bind_now, Ok)?;
        *binding.task.get_mut() = task;
        Ok(binding)
    }
}

impl Binding {
    /// Does as much of its task as needs no new pipeline or memory, since it may be in vain.
    pub fn bind_next(&self, workspace: &mut Workspace, on_host: &[bool]) -> Result<()> {
        let Some(BindAheadTask { sizes, bind_ahead }) = self.task.lock().take() else {
            return Ok(());
        };
        if let Some(bind_ahead) = bind_ahead.upgrade()
            && BucketKey::new(&self.shared, &sizes)? == self.bucket.key
        {
            let next = Self::new(self.shared.clone(), self.bucket.clone(), &sizes)?;
            workspace.record_ahead(&next, on_host)?;
            bind_ahead.lock().ready = Some(next);
        }
        Ok(())
    }
}
