//! The registry of backends: the only file of the facade that names a target's crate. The reference
//! evaluator is also called elsewhere, as a library, to compute on the host.

#[cfg(test)]
mod tests;

pub use tachylite_cpu::Isa as InstructionSet;
use tachylite_target::Backend;

/// Every backend. `auto` prefers the devices of earlier ones.
pub(crate) const BACKENDS: &[&dyn Backend] = &[
    CPU,
    GPU,
    REFERENCE,
    #[cfg(test)]
    &tachylite_mock::MockBackend,
];

// These have constructors of their own in `Target`.
pub(crate) const CPU: &dyn Backend = &tachylite_cpu::CpuBackend;
pub(crate) const REFERENCE: &dyn Backend = &tachylite_ref::ReferenceBackend;
#[cfg(feature = "vulkan")]
pub(crate) const GPU: &dyn Backend = &tachylite_vulkan::VulkanBackend;
#[cfg(not(feature = "vulkan"))]
pub(crate) const GPU: &dyn Backend = &tachylite_target::DisabledBackend {
    name: "gpu",
    reason: "using a GPU needs Tachylite's cargo feature `vulkan`",
};
