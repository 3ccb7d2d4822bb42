//! What stands for `gpu.rs` in a build that leaves Vulkan out.

use tachylite_ir::{Error, Result, error};
use tachylite_passes::Pipeline;

use crate::options::Progress;
use crate::site::Site;
use crate::{GpuInfo, GpuMemory, Target};

pub(crate) enum Device {}

pub(crate) fn list() -> Result<Vec<GpuInfo>> {
    Err(left_out())
}

pub(crate) fn open(
    _: usize,
    _: usize,
    _: &[Target],
    _: Pipeline,
    _: Option<&Progress>,
) -> Result<Site> {
    Err(left_out())
}

pub(crate) fn memory(device: &Device) -> GpuMemory {
    match *device {}
}

fn left_out() -> Error {
    error!(
        Device,
        "using a GPU needs Tachylite's cargo feature `vulkan`"
    )
}
