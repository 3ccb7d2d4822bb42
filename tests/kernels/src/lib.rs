//! The harness of the kernel suite: it runs a module on a target and on the reference evaluator, and
//! compares the results.
//!
//! A test is a function that builds [`Case`]s and gives them to a [`Runner`]. [`on_every_target!`] makes
//! it into one `#[test]` for each [`TestTarget`]. The tests are in `suite/`.

mod case;
#[cfg(feature = "cpu")]
pub mod cpu;
mod inputs;
mod runner;
mod tolerance;
#[cfg(feature = "vulkan")]
pub mod vulkan;

use std::sync::Arc;

use tachylite_target::Target;

pub use case::{Case, module, operator};
pub use inputs::{literal, random, tensor, with_elements};
pub use runner::{Runner, run_on_host};
pub use tolerance::Tolerance;

/// The name by which a case says what holds for the CPU alone.
pub const CPU: &str = "cpu";
/// The name by which a case says what holds for Vulkan alone.
pub const VULKAN: &str = "vulkan";

/// Makes each of the named functions into the tests `NAME::on_cpu`, `NAME::on_vulkan` and so on.
#[macro_export]
macro_rules! on_every_target {
    ($($(#[$attribute:meta])* $test:ident),+ $(,)?) => {$(
        mod $test {
            $crate::on_every_target!(@ $(#[$attribute])* $test, on_cpu, "cpu", cpu::TestCpu);
            $crate::on_every_target!(@ $(#[$attribute])* $test, on_vulkan, "vulkan", vulkan::TestVulkan);
        }
    )+};
    (@ $(#[$attribute:meta])* $test:ident, $name:ident, $feature:literal, $($target:ident)::+) => {
        #[test]
        #[cfg(feature = $feature)]
        $(#[$attribute])*
        fn $name() {
            let name = concat!(module_path!(), "::", stringify!($name));
            $crate::Runner::test(name, &$crate::$($target)::+, super::$test);
        }
    };
}

/// A kind of target, as the suite sees it.
pub trait TestTarget {
    /// The name by which cases refer to it.
    fn name(&self) -> &'static str;

    /// Whether this machine has it.
    fn is_present(&self) -> bool {
        true
    }

    /// Whether it is a GPU that the CPU emulates, which compiles and runs kernels slowly.
    fn is_software_gpu(&self) -> bool {
        false
    }

    /// Whether it is a real GPU, which needs large inputs to reach all of its kernels.
    fn is_hardware_gpu(&self) -> bool {
        false
    }

    /// Whether it has an optional feature, by the name that `tachylite devices` prints.
    fn has_feature(&self, _name: &str) -> bool {
        false
    }

    /// Whether it may take a subnormal float for zero.
    fn may_flush_subnormals(&self) -> bool {
        false
    }

    /// An instance as users have it, for a test that drives the target by hand.
    fn instance(&self) -> Arc<dyn Target>;

    /// The instances that run a case under these tunings.
    fn configurations(&self, tunings: &[Tuning]) -> Vec<Configuration>;
}

/// One instance of a target.
#[derive(Clone)]
pub struct Configuration {
    /// The instance.
    pub target: Arc<dyn Target>,
    /// Tells it from the others in the report of a failure.
    pub label: String,
    /// Whether it must run the kernels that a case names, as a narrower instruction set need not. It
    /// also runs each case twice.
    pub is_typical: bool,
}

/// Steers a target to kernels that a small case would not get. A target ignores what it has no use for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tuning {
    /// The number of multiprocessors to size tiles for. With 1, small inputs get the kernels of large
    /// ones; with many, their work is split.
    pub compute_units: Option<u32>,
    /// How many of the tilings that are expected to be fastest to pass over.
    pub tiling_rank: usize,
    /// The elements that a GPU's invocation loads at a time.
    pub vector_width: Option<usize>,
    /// Leaves cooperative matrices unused.
    pub without_cooperative_matrices: bool,
    /// The most bytes in one allocation, beyond which a tensor takes several and 64-bit offsets.
    pub allocation_limit: Option<u64>,
}

impl Tuning {
    /// The defaults, on a device of so many multiprocessors.
    pub fn units(count: u32) -> Self {
        Self {
            compute_units: Some(count),
            ..Self::default()
        }
    }

    /// The same, with the tiling of this rank.
    pub fn ranked(self, tiling_rank: usize) -> Self {
        Self {
            tiling_rank,
            ..self
        }
    }
}
