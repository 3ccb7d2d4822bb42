//! Targets once they are open.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tachylite_cpu::Cpu;
use tachylite_ir::{Result, ensure};
use tachylite_passes::Pipeline;
use tachylite_ref::Reference;
use tachylite_target::{DeviceBuffer, Target as Backend};
use tachylite_vulkan::{Progress, VulkanOptions, VulkanTarget};

use crate::target::Kind;
use crate::{Buffer, Target};

/// An open target. Its position in a session's list is its id.
#[derive(Clone)]
pub(crate) struct Site {
    pub backend: Arc<dyn Backend>,
    /// The logical device, if the target has memory of its own.
    pub device: Option<Arc<VulkanTarget>>,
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
            Kind::Gpu(index) => {
                let earlier = targets[..id].iter();
                let repeats = earlier.filter(|other| other.kind == target.kind).count();
                let device = logical_device(index, repeats)?;
                let options = VulkanOptions {
                    pipeline,
                    cooperative_matrices: target.cooperative_matrices,
                    vector_width: target.vector_width,
                    tune: target.tune,
                    progress: progress.cloned(),
                    ..VulkanOptions::default()
                };
                on_device(device, target, targets.len() == 1, &options)
            }
        });
    }
    let lists = |kind| targets.iter().any(|target| target.kind == kind);
    if lists(Kind::Cpu) && !lists(Kind::Reference) {
        sites.push(Site::reference(Role::LastResort));
    }
    Ok(sites)
}

fn on_device(
    device: Arc<VulkanTarget>,
    target: &Target,
    is_alone: bool,
    options: &VulkanOptions,
) -> Site {
    // The last quarter is for activations, and for whatever else uses the GPU.
    let default_budget = match is_alone {
        true => u64::MAX,
        false => device.info().memory_bytes / 4 * 3,
    };
    Site {
        backend: Arc::new(device.share(options)),
        device: Some(device),
        role: Role::Listed,
        interprets: false,
        offload_copy: target.offload_copy,
        weight_budget: target.weight_budget.unwrap_or(default_budget),
    }
}

/// One of the logical devices on a GPU. It stays open while any session or buffer uses it. One that
/// is lost is replaced.
fn logical_device(index: usize, number: usize) -> Result<Arc<VulkanTarget>> {
    static OPEN: Mutex<BTreeMap<(usize, usize), Weak<VulkanTarget>>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock();
    if let Some(device) = open.get(&(index, number)).and_then(Weak::upgrade)
        && !device.is_lost()
    {
        return Ok(device);
    }
    // Sessions compile on targets that share this one, so it has no pipelines to keep.
    let options = VulkanOptions {
        cache_directory: None,
        ..VulkanOptions::default()
    };
    let device = Arc::new(VulkanTarget::new(index, &options)?);
    open.insert((index, number), Arc::downgrade(&device));
    Ok(device)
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
