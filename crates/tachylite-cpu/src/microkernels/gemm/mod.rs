//! GEMM microkernels: their [interface](GemmMicrokernel), and the list of implementations.

#[cfg(target_arch = "aarch64")]
mod arm;
#[cfg(test)]
pub mod emulated;
mod interface;
mod outer_product;
mod pack;
mod registry;
mod spec;

pub use self::interface::GemmMicrokernel;
pub use self::registry::{GemmConfig, GemmRegistry};
pub use self::spec::GemmSpec;
use crate::simd::Simd;

/// The microkernels that go with an instruction set, best first. Each file has a function that
/// gives those of its own that the processor can run.
pub(super) fn detect<S: Simd>(simd: S) -> GemmRegistry {
    let files = [
        #[cfg(test)]
        emulated::detect(simd),
        #[cfg(target_arch = "aarch64")]
        arm::detect(simd),
        outer_product::detect(simd),
    ];
    GemmRegistry::new(files.into_iter().flatten().collect(), S::LANES)
}
