//! Execution providers, as names for targets.

use std::collections::BTreeMap;

use tachylite_ir::{Result, ensure};

use crate::{Session, Target};

/// The provider of the host's targets.
pub const CPU_PROVIDER: &str = "CPUExecutionProvider";

/// The provider of GPUs.
pub const GPU_PROVIDER: &str = "VulkanExecutionProvider";

const SUFFIX: &str = "ExecutionProvider";

/// An execution provider. Any but the CPU's asks for a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provider {
    /// Such as `CUDAExecutionProvider`.
    pub name: String,
    /// `device_id` picks the GPU. The others tune onnxruntime's kernels, and have no effect.
    pub options: BTreeMap<String, String>,
}

impl Provider {
    /// A provider with no options.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            options: BTreeMap::new(),
        }
    }

    fn of(target: &Target) -> Self {
        if !target.is_device() {
            return Self::new(CPU_PROVIDER);
        }
        let (initial, rest) = target.name.backend.name().split_at(1);
        let name = match target.is_gpu() {
            true => GPU_PROVIDER.to_owned(),
            false => format!("{}{rest}{SUFFIX}", initial.to_uppercase()),
        };
        let options = [("device_id".to_owned(), target.name.device_index.to_string())].into();
        Self { name, options }
    }
}

/// The providers that a session uses by default, best first.
pub fn available_providers() -> Vec<String> {
    let targets = Target::auto().into_iter();
    targets.map(|target| Provider::of(&target).name).collect()
}

/// The providers that a session does use, best first.
pub fn providers_of(session: &Session) -> Vec<Provider> {
    let mut providers = Vec::from_iter(session.options().get_targets().iter().map(Provider::of));
    providers.dedup_by(|later, earlier| later.name == earlier.name);
    providers
}

/// The targets that a list of providers asks for, unless it is empty. As in onnxruntime, asking for a GPU
/// where there is none gets the CPU.
pub(super) fn targets(providers: &[Provider]) -> Result<Option<Vec<Target>>> {
    for Provider { name, .. } in providers {
        ensure!(
            name.ends_with(SUFFIX),
            InvalidInput,
            "{name:?} is not a provider, such as {CPU_PROVIDER:?}"
        );
    }
    let Some(first) = providers.first() else {
        return Ok(None);
    };
    if first.name == CPU_PROVIDER {
        return Ok(Some(vec![Target::cpu()]));
    }
    let auto = Target::auto();
    if !auto[0].is_device() {
        tracing::warn!("there is no GPU for {:?}, so the CPU is used", first.name);
        return Ok(Some(auto));
    }
    let text = first.options.get("device_id").map_or("0", String::as_str);
    Ok(Some(match text.parse() {
        Ok(0) => auto,
        Ok(device_id) => vec![Target::gpu_at(device_id), Target::cpu()],
        Err(_) => {
            tracing::warn!("no GPU has the device_id {text:?}, so the CPU is used");
            vec![Target::cpu()]
        }
    }))
}
