//! The call of a host kernel, like XLA's `custom-call`.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use super::definition::{Access, Definition, Folding, HalfPrecision, OpKind, no_flops};
use crate::{HostKernel, TensorType, Type};

/// The attributes of [`HOST`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    /// What it runs.
    pub kernel: SharedKernel,
    /// The type of each result.
    pub results: Vec<TensorType>,
    /// Whether the results' shapes, and even their ranks, are known only once the kernel has run.
    /// Their types then have no axes, and they may be used only as outputs of a stage.
    pub is_unranked: bool,
}

/// A kernel that equals only its own clones.
#[derive(Clone)]
pub struct SharedKernel(pub Arc<dyn HostKernel>);

impl Deref for SharedKernel {
    type Target = dyn HostKernel;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl PartialEq for SharedKernel {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for SharedKernel {}

impl Hash for SharedKernel {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.name().hash(hasher);
    }
}

impl fmt::Debug for SharedKernel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(formatter)
    }
}

/// Runs a [`HostKernel`] on any inputs, and gives the tuple of its results. It is the only operator
/// that computes with strings. The text form names the kernel, and cannot be read back.
pub const HOST: Definition<Host> = Definition {
    name: "host",
    attributes: |visit| {
        Ok(Host {
            kernel: visit.positional(|host| &host.kernel)?,
            results: visit.named("results", |host| &host.results)?,
            is_unranked: visit.flag("unranked", |host| &host.is_unranked)?,
        })
    },
    infer: |host, _| {
        require!(!host.results.is_empty(), "gives no results");
        Ok(Type::Tuple(host.results.clone()))
    },
    kind: OpKind::Host,
    access: Access::General,
    folding: Folding::IfSmall,
    half_precision: |_| HalfPrecision::Never,
    flops: no_flops,
};
