//! A session's targets once they are open, with the settings that placement applies to each.

use std::ops::Deref;
use std::sync::Arc;

use tachylite_ir::{Result, ensure, error};
use tachylite_target::{Device, DeviceBuffer, DeviceId, OpenRequest, Target as Implementation};

use crate::{Options, Target};

/// An open target. Its id is its position in the session's list.
#[derive(Clone)]
pub(crate) struct OpenTarget {
    implementation: Arc<dyn Implementation>,
    /// `None` for host memory.
    device_id: Option<DeviceId>,
    pub role: Role,
    pub offload_copy: bool,
    pub weight_budget: u64,
}

/// Which instructions placement may give to a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Any, since the user listed it.
    Listed,
    /// Only those that name its id. It repeats another entry of the list.
    Alias,
    /// Only those that no listed target can run. Users cannot name its id.
    Fallback,
}

impl OpenTarget {
    /// A listed target with offload copy on and no weight budget.
    pub fn new(implementation: Arc<dyn Implementation>) -> Self {
        Self {
            device_id: implementation.device().map(|device| device.id()),
            implementation,
            role: Role::Listed,
            offload_copy: true,
            weight_budget: u64::MAX,
        }
    }

    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// Whether it computes outside host memory.
    pub fn is_device(&self) -> bool {
        self.device_id.is_some()
    }

    /// Whether the two compute in the same memory, so that nothing is copied between them.
    pub fn shares_memory(&self, other: &Self) -> bool {
        self.device_id == other.device_id
    }

    /// Whether its runs accept the buffer.
    pub fn owns(&self, buffer: &DeviceBuffer) -> bool {
        (self.allocator()).is_some_and(|allocator| allocator.owns(buffer))
    }
}

impl Deref for OpenTarget {
    type Target = dyn Implementation;

    fn deref(&self) -> &Self::Target {
        &*self.implementation
    }
}

/// Opens the targets that the options list. A list that uses the host also gets the reference
/// evaluator, as the fallback for operators that have no kernel.
pub(crate) fn open_all(options: &Options) -> Result<Vec<OpenTarget>> {
    let listed = options.get_targets();
    ensure!(
        !listed.is_empty(),
        InvalidInput,
        "the list of targets is empty"
    );
    let mut opened = Vec::new();
    for (id, target) in listed.iter().enumerate() {
        let earlier = listed[..id].iter();
        let occurrence = earlier.filter(|other| other.name == target.name).count();
        opened.push(open(target, occurrence, listed.len() == 1, options)?);
    }
    let mut on_host = opened.iter().filter(|open| !open.is_device()).peekable();
    if on_host.peek().is_some() && !on_host.any(|open| open.is_interpreter()) {
        opened.push(open(&Target::reference(), 0, false, options)?.with_role(Role::Fallback));
    }
    Ok(opened)
}

fn open(
    target: &Target,
    occurrence: usize,
    is_alone: bool,
    options: &Options,
) -> Result<OpenTarget> {
    if let Some(width) = target.settings.vector_width {
        ensure!(
            [1, 2, 4, 8, 16].contains(&width),
            InvalidInput,
            "a vector width is 1, 2, 4, 8 or 16, not {width}"
        );
    }
    let opened = OpenTarget::new(target.name.backend.open(&OpenRequest {
        device_index: target.name.device_index,
        occurrence,
        settings: &target.settings,
        disabled_passes: &options.skipped_passes(),
        autotune_progress: options.autotune_progress.as_ref(),
    })?);
    let Some(device) = opened.device() else {
        return Ok(opened);
    };
    // The last quarter is for activations, and for whatever else uses the device.
    let default_budget = match is_alone {
        true => u64::MAX,
        false => device.capacity_bytes() / 4 * 3,
    };
    Ok(OpenTarget {
        offload_copy: target.offload_copy,
        weight_budget: target.weight_budget.unwrap_or(default_budget),
        ..opened
    })
}

/// The device of the target with an id that a user gave.
pub(crate) fn device_by_id(targets: &[OpenTarget], id: usize) -> Result<&dyn Device> {
    let target = by_id(targets, id)?;
    (target.device()).ok_or_else(|| error!(Unsupported, "{} has no device memory", target.name()))
}

/// The target with an id that a user gave.
pub(crate) fn by_id(targets: &[OpenTarget], id: usize) -> Result<&OpenTarget> {
    let named = targets.iter().filter(|open| open.role != Role::Fallback);
    let count = named.count();
    ensure!(
        id < count,
        InvalidInput,
        "the target id {id} is out of range: the ids are 0 to {}",
        count - 1
    );
    Ok(&targets[id])
}
