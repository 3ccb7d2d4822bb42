//! The plan cache: an engine's compiled plans, looked up by their guards and evicted least recently used
//! first.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;
use tachylite_ir::{Argument, Result, Sizes, Source};

use super::{CompiledPlan, Rewrite};

/// More than the families of shapes that a model meets, unless a guard is on an exact value.
pub(super) const PLANS_PER_SOURCE: usize = 16;

/// Bounds a model of many stages. Plans share their weights, so each costs little.
const PLANS_IN_ALL: usize = 256;

#[derive(Default)]
pub(super) struct PlanCache {
    entries: RwLock<Vec<Entry>>,
    clock: AtomicU64,
}

/// What plans are compiled from: a source, and how it is rewritten for its caller.
#[derive(Clone)]
pub(super) struct PlanKey {
    pub source: Arc<dyn Source>,
    pub rewrite: Rewrite,
}

impl PartialEq for PlanKey {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.source, &other.source) && self.rewrite == other.rewrite
    }
}

struct Entry {
    key: PlanKey,
    plan: Arc<CompiledPlan>,
    last_used: AtomicU64,
}

impl PlanCache {
    fn now(&self) -> u64 {
        self.clock.fetch_add(1, Ordering::Relaxed)
    }

    pub fn plans(&self) -> Vec<Arc<CompiledPlan>> {
        self.entries
            .read()
            .iter()
            .map(|entry| entry.plan.clone())
            .collect()
    }

    /// The oldest plan under the key that serves the arguments, and its sizes for them.
    pub fn find(
        &self,
        key: &PlanKey,
        arguments: &[impl Argument],
    ) -> Result<Option<(Arc<CompiledPlan>, Sizes)>> {
        let entries = self.entries.read();
        for entry in entries.iter().filter(|entry| entry.key == *key) {
            if let Some(sizes) = entry.plan.signature.bind(arguments)? {
                entry.last_used.store(self.now(), Ordering::Relaxed);
                return Ok(Some((entry.plan.clone(), sizes)));
            }
        }
        Ok(None)
    }

    pub fn insert(&self, key: &PlanKey, plan: Arc<CompiledPlan>) {
        let mut entries = self.entries.write();
        let is_sibling = |entry: &Entry| entry.key == *key;
        let is_crowded =
            entries.iter().filter(|entry| is_sibling(entry)).count() >= PLANS_PER_SOURCE;
        if is_crowded {
            tracing::warn!(
                "the model keeps being recompiled, since each plan serves few inputs; the last \
                 serves only {}",
                plan.signature
            );
        }
        if is_crowded || entries.len() >= PLANS_IN_ALL {
            let stalest = (0..entries.len())
                .filter(|&position| !is_crowded || is_sibling(&entries[position]))
                .min_by_key(|&position| entries[position].last_used.load(Ordering::Relaxed));
            if let Some(position) = stalest {
                entries.remove(position);
            }
        }
        entries.push(Entry {
            key: key.clone(),
            plan,
            last_used: self.now().into(),
        });
    }
}
