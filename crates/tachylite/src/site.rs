//! Targets once they are open.

use std::num::NonZeroUsize;
use std::sync::Arc;

use tachylite_cpu::Cpu;
use tachylite_ir::{Result, ensure};
use tachylite_passes::Pipeline;
use tachylite_ref::Reference;
use tachylite_target::{DeviceBuffer, Target as Backend};

use crate::gpu::{self, Device};
use crate::options::Progress;
use crate::target::Kind;
use crate::{Buffer, Target};

/// An open target. Its position in a session's list is its id.
#[derive(Clone)]
pub(crate) struct Site {
    pub backend: Arc<dyn Backend>,
    /// The logical device, if the target has memory of its own.
    pub device: Option<Arc<Device>>,
    pub role: Role,
    /// Whether it runs modules as they are written, and not as fused kernels.
    pub interprets: bool,
    pub offload_copy: bool,
    pub weight_budget: u64,
}

/// How a site comes by its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The user listed it.
    Listed,
    /// It stands for another entry of the list, and gets only work that names its id.
    Alias,
    /// It is the reference evaluator behind the CPU, and has no id that a user can name.
    LastResort,
}

impl Site {
    /// A listed target that computes in host memory.
    pub fn on_host(backend: impl Backend + 'static) -> Self {
        Self {
            backend: Arc::new(backend),
            device: None,
            role: Role::Listed,
            interprets: false,
            offload_copy: true,
            weight_budget: u64::MAX,
        }
    }

    pub fn reference(role: Role) -> Self {
        Self {
            role,
            interprets: true,
            ..Self::on_host(Reference)
        }
    }

    pub fn is_device(&self) -> bool {
        self.device.is_some()
    }

    /// Whether the two compute in the same memory, so that nothing is copied between them.
    pub fn shares_memory(&self, other: &Self) -> bool {
        self.device.as_ref().map(Arc::as_ptr) == other.device.as_ref().map(Arc::as_ptr)
    }

    /// The buffer as a user sees it, if it is this site's.
    pub fn adopt(&self, buffer: &DeviceBuffer) -> Option<Buffer> {
        let device = self.device.as_ref().filter(|_| self.backend.owns(buffer))?;
        Some(Buffer::new(buffer.clone(), device.clone()))
    }
}

/// Opens each target in turn.
pub(crate) fn open(
    targets: &[Target],
    pipeline: Pipeline,
    progress: Option<&Progress>,
) -> Result<Vec<Site>> {
    ensure!(
        !targets.is_empty(),
        InvalidInput,
        "the list of targets is empty"
    );
    let mut sites = Vec::new();
    for (id, target) in targets.iter().enumerate() {
        if let Some(width) = target.vector_width {
            ensure!(
                [1, 2, 4, 8, 16].contains(&width),
                InvalidInput,
                "a vector width is 1, 2, 4, 8 or 16, not {width}"
            );
        }
        sites.push(match target.kind {
            Kind::Reference => Site::reference(Role::Listed),
            Kind::Cpu => Site::on_host(Cpu::new(tachylite_cpu::Options {
                threads: NonZeroUsize::new(target.threads),
                isa: target.instruction_set,
                vector_width: target.vector_width,
                pipeline,
            })?),
            Kind::Gpu(index) => gpu::open(index, id, targets, pipeline, progress)?,
        });
    }
    let lists = |kind| targets.iter().any(|target| target.kind == kind);
    if lists(Kind::Cpu) && !lists(Kind::Reference) {
        sites.push(Site::reference(Role::LastResort));
    }
    Ok(sites)
}

/// The site with an id that a user gave.
pub(crate) fn by_id(sites: &[Site], id: usize) -> Result<&Site> {
    let named = sites.iter().filter(|site| site.role != Role::LastResort);
    let count = named.count();
    ensure!(
        id < count,
        InvalidInput,
        "the target id {id} is out of range: the ids are 0 to {}",
        count - 1
    );
    Ok(&sites[id])
}
