//! What a user can choose about a Vulkan target.

use std::env;
use std::num::NonZeroU32;
use std::path::PathBuf;

/// Options for [`VulkanTarget::new`](crate::VulkanTarget::new).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VulkanOptions {
    /// Whether f16 products use cooperative matrices where the device has them. On by default; turn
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
}

impl Default for VulkanOptions {
    fn default() -> Self {
        Self {
            cooperative_matrices: true,
            cache_directory: default_cache_directory(),
            validation: env::var_os("TACHYLITE_VALIDATION").is_some_and(|value| value == "1"),
            compute_units: None,
        }
    }
}

fn default_cache_directory() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("TACHYLITE_CACHE_DIR") {
        return (!chosen.is_empty()).then(|| chosen.into());
    }
    let variable = |name| Some(PathBuf::from(env::var_os(name)?)).filter(|path| path.is_absolute());
    let caches = if cfg!(windows) {
        variable("LOCALAPPDATA")
    } else if cfg!(target_os = "macos") {
        Some(env::home_dir()?.join("Library/Caches"))
    } else {
        variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
    };
    Some(caches?.join("tachylite"))
}
