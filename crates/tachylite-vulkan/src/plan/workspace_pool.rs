//! The workspaces that no run is using, for all the modules of one target.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tachylite_target::ShrinkPolicy;

use super::workspace::Workspace;

/// The idle workspaces of one module.
pub(super) type IdleWorkspaces = Mutex<Vec<Workspace>>;

/// Knows every module's idle workspaces. A large input often has a plan of its own, whose memory
/// must go although only other plans run afterwards.
#[derive(Default)]
pub(crate) struct WorkspacePool {
    modules: Mutex<Vec<Weak<IdleWorkspaces>>>,
    shrink_policy: Mutex<ShrinkPolicy>,
}

impl WorkspacePool {
    /// An empty list for a new module.
    pub(super) fn register(&self) -> Arc<IdleWorkspaces> {
        let (idle, mut modules) = (Arc::default(), self.modules.lock());
        modules.retain(|module| module.strong_count() > 0);
        modules.push(Arc::downgrade(&idle));
        idle
    }

    /// Takes a workspace back from a run, and frees what only much larger runs have needed.
    pub(super) fn give_back(&self, workspace: Workspace, idle: &IdleWorkspaces) {
        let (needed, held) = (workspace.needed_bytes, workspace.memory.bytes());
        idle.lock().push(workspace);
        let Some(limit) = self.shrink_policy.lock().record_run(needed, held) else {
            return;
        };
        for idle in self.modules.lock().iter().filter_map(Weak::upgrade) {
            (idle.lock()).retain(|workspace| workspace.memory.bytes() <= limit);
        }
    }
}
