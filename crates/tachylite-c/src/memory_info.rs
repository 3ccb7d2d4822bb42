//! `OrtMemoryInfo`: a description of where memory is.

use std::borrow::Cow;
use std::ffi::{CStr, c_int};

use ort_sys::{OrtMemoryInfo, OrtMemoryInfoDeviceType};

use crate::abi::{Out, handles};
use crate::status::{Result, require, status};

const CPU: c_int = OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_CPU as c_int;
const GPU: c_int = OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_GPU as c_int;
const HOST_ACCESSIBLE: c_int =
    ort_sys::OrtDeviceMemoryType::OrtDeviceMemoryType_HOST_ACCESSIBLE as c_int;

/// The names that `CreateMemoryInfo` takes, each with its device type and its memory type there.
const NAMES: [(&CStr, c_int, c_int); 10] = [
    (c"Cpu", CPU, 0),
    (c"CpuAligned4K", CPU, 0),
    (c"Cuda", GPU, 0),
    (c"CudaPinned", GPU, HOST_ACCESSIBLE),
    (c"Hip", GPU, 0),
    (c"HipPinned", GPU, HOST_ACCESSIBLE),
    (c"DML", GPU, 0),
    (c"OpenVINO_GPU", GPU, 0),
    (c"WebGPU_Buf", GPU, 0),
    (c"WebGPU_Buffer", GPU, 0),
];

#[derive(Clone, PartialEq)]
pub struct MemoryInfo {
    pub name: Cow<'static, CStr>,
    pub allocator_type: c_int,
    pub device_id: c_int,
    pub memory_type: c_int,
    pub device_type: c_int,
    pub device_memory_type: c_int,
    pub vendor_id: u32,
}

handles!(MemoryInfo: OrtMemoryInfo);

pub static HOST: MemoryInfo = MemoryInfo::host();

impl MemoryInfo {
    const fn new(kind: (&'static CStr, c_int, c_int), device_id: c_int) -> Self {
        Self {
            name: Cow::Borrowed(kind.0),
            allocator_type: 0,
            device_id,
            memory_type: 0,
            device_type: kind.1,
            device_memory_type: kind.2,
            vendor_id: 0,
        }
    }

    pub const fn host() -> Self {
        Self::new(NAMES[0], 0)
    }

    pub fn is_host_accessible(&self) -> bool {
        self.device_type == CPU || self.device_memory_type == HOST_ACCESSIBLE
    }

    /// Whether both describe the same memory, however it is allocated.
    pub fn is_same_memory(&self, other: &Self) -> bool {
        let key = |info: &Self| (info.device_type, info.device_id, info.device_memory_type);
        key(self) == key(other)
    }
}

pub fn create(
    name: &CStr,
    allocator_type: c_int,
    device_id: c_int,
    memory_type: c_int,
) -> Result<Box<MemoryInfo>> {
    let kind = NAMES.into_iter().find(|kind| kind.0 == name);
    let kind = kind.ok_or_else(|| status!(ORT_INVALID_ARGUMENT, "there is no device {name:?}"))?;
    Ok(Box::new(MemoryInfo {
        allocator_type,
        memory_type,
        ..MemoryInfo::new(kind, if kind.1 == CPU { 0 } else { device_id })
    }))
}

pub fn create_for_cpu(allocator_type: c_int, memory_type: c_int) -> Result<Box<MemoryInfo>> {
    create(&HOST.name, allocator_type, 0, memory_type)
}

pub fn create_for_device(
    name: &CStr,
    device_type: c_int,
    vendor_id: u32,
    device_id: c_int,
    device_memory_type: c_int,
    _alignment: usize,
    allocator_type: c_int,
) -> Result<Box<MemoryInfo>> {
    require!(
        (0..=3).contains(&device_type),
        "there is no device type {device_type}"
    );
    Ok(Box::new(MemoryInfo {
        name: name.to_owned().into(),
        allocator_type,
        device_id,
        memory_type: 0,
        device_type,
        device_memory_type,
        vendor_id,
    }))
}

pub fn compare(first: &MemoryInfo, second: &MemoryInfo) -> Result<c_int> {
    Ok(if first == second { 0 } else { -1 })
}

pub fn name(info: &MemoryInfo) -> Result<&CStr> {
    Ok(&info.name)
}

pub fn device_type(info: &MemoryInfo, out: Out<OrtMemoryInfoDeviceType>) -> Result {
    out.set(info.device_type);
    Ok(())
}
