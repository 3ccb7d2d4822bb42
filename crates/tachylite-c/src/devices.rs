//! `OrtEpDevice` and `OrtHardwareDevice`: the CPU, and each GPU that a session can use.

use std::ffi::{CStr, CString, c_int};
use std::sync::LazyLock;

use ort_sys::{OrtEpDevice, OrtHardwareDevice, OrtHardwareDeviceType};
use tachylite::compat::{CPU_PROVIDER, GPU_PROVIDER};

use crate::abi::{Array, Out, c_string, handles};
use crate::environment::Environment;
use crate::memory_info::MemoryInfo;
use crate::options::SessionOptions;
use crate::pairs::{Pairs, Texts};
use crate::providers;
use crate::session::{self, Ports, Session};
use crate::status::{Result, require};

pub struct Device {
    /// The `device_id` of a GPU.
    gpu: Option<c_int>,
    provider: CString,
    /// Its name, under `Description`.
    metadata: Pairs,
}

handles!(Device: OrtEpDevice, OrtHardwareDevice);

static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let device = |gpu, provider: &str, name: &str| Device {
        gpu,
        provider: c_string(provider),
        metadata: Pairs::from_iter([("Description", name)]),
    };
    let gpus = tachylite::gpus().unwrap_or_default().into_iter();
    let gpus = (gpus.filter(|gpu| gpu.unusable.is_none() && !gpu.is_software))
        .map(|gpu| device(Some(gpu.index as c_int), GPU_PROVIDER, &gpu.name));
    [device(None, CPU_PROVIDER, "CPU")]
        .into_iter()
        .chain(gpus)
        .collect()
});

pub fn all(_: &Environment, devices: Out<*const *const OrtEpDevice>) -> Result<usize> {
    static HANDLES: LazyLock<Vec<&Device>> = LazyLock::new(|| DEVICES.iter().collect());
    devices.set(HANDLES.as_ptr().cast::<*const OrtEpDevice>());
    Ok(HANDLES.len())
}

pub fn count(_: &Environment) -> Result<usize> {
    Ok(DEVICES.len())
}

pub fn hardware(
    _: &Environment,
    devices: Array<*mut *const OrtHardwareDevice>,
    room: usize,
) -> Result {
    require!(
        room >= DEVICES.len(),
        "there are {} devices, but room for {room}",
        DEVICES.len()
    );
    devices.fill(room, DEVICES.iter())
}

pub fn append(
    options: &mut SessionOptions,
    _: &Environment,
    devices: Array<*const *const OrtEpDevice>,
    count: usize,
    _keys: Texts,
    _values: Texts,
    _: usize,
) -> Result {
    require!(count > 0, "no device is given");
    match devices.read::<&Device>(count)?[0].gpu {
        Some(device_id) => providers::append_gpu(options, device_id),
        None => providers::append_cpu(options),
    }
}

pub fn kind(device: &Device) -> Result<c_int> {
    Ok(match device.gpu {
        Some(_) => OrtHardwareDeviceType::OrtHardwareDeviceType_GPU,
        None => OrtHardwareDeviceType::OrtHardwareDeviceType_CPU,
    } as c_int)
}

pub fn id(device: &Device) -> Result<u32> {
    Ok(device.gpu.unwrap_or(0).cast_unsigned())
}

pub fn provider(device: &Device) -> Result<&CStr> {
    Ok(&device.provider)
}

pub fn metadata(device: &Device) -> Result<&Pairs> {
    Ok(&device.metadata)
}

pub fn no_pairs(_: &Device) -> Result<&'static Pairs> {
    static NONE: LazyLock<Pairs> = LazyLock::new(Pairs::default);
    Ok(&NONE)
}

/// A provider's device is its hardware device too.
pub fn itself(device: &Device) -> Result<&Device> {
    Ok(device)
}

/// Null says that values for the device are in the host's memory, unless they are bound elsewhere.
pub fn memory_info(_: &Device, _kind: c_int) -> Result<Option<&'static MemoryInfo>> {
    Ok(None)
}

pub fn of_ports<List: Ports>(
    session: &Session,
    devices: Array<*mut *const OrtEpDevice>,
    room: usize,
) -> Result {
    let count = session::count::<List>(session)?;
    require!(room == count, "the session has {count} of them, not {room}");
    devices.fill(count, std::iter::repeat(&DEVICES[0]))
}
