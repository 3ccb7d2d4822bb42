//! The cache of optimised IR, before placement. A saved model keeps it, and so spares a later process the
//! importing and optimising.

use std::sync::Arc;

use tachylite_ir::{Argument, Result, Sizes, Source, Stage};

use super::plan_cache::PLANS_PER_SOURCE;
use super::{Engine, compile_pool, specialize};

/// A stage in the cache.
#[derive(Clone)]
pub(super) struct Optimized {
    stage: Arc<Stage>,
    /// Whether any targets would have been given the same.
    is_portable: bool,
}

impl Engine {
    /// Takes stages that were optimised for this engine's source and options.
    #[must_use]
    pub fn with_optimized(self, stages: &[Arc<Stage>]) -> Self {
        let suited = stages
            .iter()
            .filter(|stage| !self.compiler.decomposes(&stage.module));
        let entry = |stage: &Arc<Stage>| Optimized {
            stage: stage.clone(),
            is_portable: true,
        };
        *self.optimized.lock() = suited.map(entry).collect();
        self
    }

    /// The latest stages that are the whole model, and suit other targets. One that ends at a graph break
    /// cannot be saved.
    pub fn optimized(&self) -> Vec<Arc<Stage>> {
        let portable = |entry: &Optimized| entry.is_portable.then(|| entry.stage.clone());
        self.optimized.lock().iter().filter_map(portable).collect()
    }

    pub(super) fn find_optimized(
        &self,
        arguments: &[impl Argument],
    ) -> Result<Option<(Arc<Stage>, Sizes)>> {
        let entries = self.optimized.lock().clone();
        for Optimized { stage, .. } in entries {
            if let Some(sizes) = stage.signature.bind(arguments)? {
                return Ok(Some((stage, sizes)));
            }
        }
        Ok(None)
    }

    /// The optimised stage of a source that serves the arguments, and its sizes for them.
    pub(super) fn optimize(
        &self,
        source: &Arc<dyn Source>,
        arguments: &[impl Argument],
    ) -> Result<(Arc<Stage>, Sizes)> {
        let is_first = Arc::ptr_eq(source, &self.source);
        if is_first && let Some((stage, sizes)) = self.find_optimized(arguments)? {
            tracing::debug!("optimised IR cache hit: {}", stage.signature);
            return Ok((stage, sizes));
        }
        let (stage, sizes) = specialize(&**source, arguments)?;
        let is_portable = !self.compiler.decomposes(&stage.module);
        let stage = Arc::new(compile_pool::install(|| self.compiler.optimize(stage))?);
        if is_first && stage.rest.is_none() {
            let mut optimized = self.optimized.lock();
            if optimized.len() >= PLANS_PER_SOURCE {
                optimized.remove(0);
            }
            let stage = stage.clone();
            optimized.push(Optimized { stage, is_portable });
        }
        Ok((stage, sizes))
    }
}
