//! Ensembles of decision trees, by predicated traversal: several descents go down a level at a time
//! in lockstep, with no branch that depends on the data, as in Asadi, Lin and de Vries's VPred.
//!
//! A batch interleaves rows, so that one tree stays in the cache. A lone row interleaves trees. Either
//! way a row's votes are combined in the order of the trees, so its scores do not depend on the batch.

mod layout;
mod real;
#[cfg(test)]
mod tests;
mod traversal;

use std::sync::Arc;

use tachylite_ir::{DType, HostKernel, Reduction, Result};

use layout::Ensemble;
use real::Real;

/// Trees as a model describes them. Branches may share children.
#[derive(Default)]
pub struct Forest {
    /// The first node of each tree.
    pub roots: Vec<usize>,
    /// Each is a branch, or else a leaf.
    pub nodes: Vec<Option<Branch>>,
    /// The sets that [`Test::Member`] refers to.
    pub sets: Vec<Vec<f64>>,
    /// What the leaves give to the targets.
    pub votes: Vec<Vote>,
    /// What is added to the first targets' scores, once the votes have been combined.
    pub bias: Vec<f64>,
}

impl Forest {
    /// A kernel from samples, `[rows, features]`, to scores, `[rows, targets]`. Both are of `f64` if
    /// `dtype` is, and else of `f32`. A target that gets no vote has its bias as its score.
    ///
    /// Fails if the nodes do not form trees, or a vote is for none of the targets.
    pub fn kernel(
        &self,
        dtype: DType,
        targets: usize,
        reduction: Reduction,
    ) -> Result<Arc<dyn HostKernel>> {
        Ok(match dtype {
            DType::F64 => Arc::new(Ensemble::<f64>::new(self, targets, reduction)?),
            _ => Arc::new(Ensemble::<f32>::new(self, targets, reduction)?),
        })
    }

    /// How many features a sample must have.
    pub fn features(&self) -> usize {
        let branches = self.nodes.iter().flatten();
        branches
            .map(|branch| branch.feature as usize + 1)
            .max()
            .unwrap_or(0)
    }
}

/// A node that tests a feature.
#[derive(Clone, Copy)]
pub struct Branch {
    /// The column of the samples that is tested.
    pub feature: u32,
    /// What is asked of it.
    pub test: Test,
    /// Whether NaN passes, whatever the test.
    pub passes_missing: bool,
    /// Where to go if the test fails, and if it holds.
    pub children: [usize; 2],
}

/// What a feature must be. The comparison is exact, even if the feature's type is narrower.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub enum Test {
    LessEqual(f64),
    Less(f64),
    GreaterEqual(f64),
    Greater(f64),
    Equal(f64),
    NotEqual(f64),
    /// One of the set at this position.
    Member(usize),
}

/// A weight that a leaf gives to a target.
#[derive(Clone, Copy)]
#[expect(missing_docs)]
pub struct Vote {
    pub leaf: usize,
    pub target: usize,
    pub weight: f64,
}
