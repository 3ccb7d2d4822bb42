//! What a user can choose about a Vulkan target.

use std::env;
use std::num::NonZeroU32;
use std::path::PathBuf;

use tachylite_passes::Pipeline;
use tachylite_target::AutotuneProgress;

/// Options for [`VulkanTarget::new`](crate::VulkanTarget::new).
#[derive(Debug, Clone)]
pub struct VulkanOptions {
    /// The passes that lower a module.
    pub pipeline: Pipeline,
    /// Whether matmuls use cooperative matrices where the device has them. On by default; turn
    /// it off for a driver that only emulates them.
    pub cooperative_matrices: bool,
    /// Where compiled pipelines are kept between processes, or `None` to keep none. The default is
    /// `$TACHYLITE_CACHE_DIR` (none if that is empty), else `tachylite` in the user's cache directory.
    pub cache_directory: Option<PathBuf>,
    /// Whether to load the Khronos validation layer and turn its messages into errors. On by default
    /// if `TACHYLITE_VALIDATION=1`.
    pub validation: bool,
    /// How many multiprocessors to size tiles for. By default, what the driver reports, or a typical
    /// figure for the kind of device if it reports none.
    pub compute_units: Option<NonZeroU32>,
    /// The elements that an invocation loads and stores at a time: 1, 2, 4, 8 or 16, and at most 2 of a
    /// 64-bit type. By default, as many as fill 16 bytes. It never changes a result.
    pub vector_width: Option<usize>,
    /// Whether to time several tilings of each kernel on the device and use the fastest. The winners
    /// are kept in the cache directory, and are used only while this is on.
    pub autotune: bool,
    /// Where to report the progress of autotuning.
    pub progress: Option<AutotuneProgress>,
    /// A limit on one allocation below the device's own, for testing what happens beyond it: tensors
    /// are bound from several allocations, and kernels reach them with 64-bit offsets.
    pub allocation_limit: Option<u64>,
    /// Without autotuning, how many of the tilings that are expected to be fastest to pass over. Any
    /// number gives right results; tests use it to reach tilings that small inputs would not get.
    pub tiling_rank: usize,
}

impl Default for VulkanOptions {
    fn default() -> Self {
        Self {
            pipeline: Pipeline::default(),
            cooperative_matrices: true,
            cache_directory: tachylite_ir::cache_directory(),
            validation: env::var_os("TACHYLITE_VALIDATION").is_some_and(|value| value == "1"),
            compute_units: None,
            vector_width: None,
            autotune: false,
            progress: None,
            allocation_limit: None,
            tiling_rank: 0,
        }
    }
}
