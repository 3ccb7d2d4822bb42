//! Execution providers. Each that runs on a GPU asks for Vulkan, and each that runs on a CPU for the CPU.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use ort_sys::*;
use tachylite::compat::{self, CPU_PROVIDER, GPU_PROVIDER, Provider};

use crate::abi::{self, Argument, Array, Out, entry, handles};
use crate::allocator::Allocator;
use crate::options::SessionOptions;
use crate::pairs::{self, Texts};
use crate::status::{Result, require, status};
use crate::table::missing;

/// The names that `SessionOptionsAppendExecutionProvider` takes, with or without [`SUFFIX`], in any case.
const ON_CPU: [&str; 3] = ["CPU", "XNNPACK", "Dnnl"];
const ON_GPU: [&str; 11] = [
    "Vulkan",
    "CUDA",
    "Tensorrt",
    "NvTensorRtRtx",
    "ROCM",
    "MIGraphX",
    "DML",
    "WebGPU",
    "CoreML",
    "JS",
    "OpenVINO",
];
const SUFFIX: &str = "ExecutionProvider";

/// The settings of a provider. Only `device_id` has an effect.
#[derive(Clone, Default)]
pub struct ProviderOptions(BTreeMap<String, String>);

handles!(ProviderOptions: OrtCUDAProviderOptionsV2, OrtTensorRTProviderOptionsV2, OrtDnnlProviderOptions);

/// A client's own structure of settings, which starts with the `device_id`.
pub struct DeviceId(c_int);

macro_rules! start_with_device_id {
    ($($options:ty),+) => {$(
        impl Argument<*const $options> for DeviceId {
            type Bits = *const $options;

            unsafe fn read(options: Self::Bits) -> Result<Self> {
                require!(!options.is_null(), "the provider's options are null");
                // SAFETY: the caller's contract. Other fields differ between versions, and are not read.
                Ok(Self(unsafe { (*options).device_id }))
            }
        }
    )+};
}

start_with_device_id!(
    OrtCUDAProviderOptions,
    OrtROCMProviderOptions,
    OrtTensorRTProviderOptions,
    OrtMIGraphXProviderOptions
);

fn push(options: &mut SessionOptions, name: &str, settings: BTreeMap<String, String>) -> Result {
    options.config.providers.push(Provider {
        name: name.into(),
        options: settings,
    });
    Ok(())
}

pub fn append_cpu(options: &mut SessionOptions) -> Result {
    push(options, CPU_PROVIDER, BTreeMap::new())
}

pub fn append_gpu(options: &mut SessionOptions, device_id: c_int) -> Result {
    require!(device_id >= 0, "there is no device {device_id}");
    push(
        options,
        GPU_PROVIDER,
        [("device_id".into(), device_id.to_string())].into(),
    )
}

pub fn append_gpu_by_structure(options: &mut SessionOptions, device: DeviceId) -> Result {
    append_gpu(options, device.0)
}

pub fn append_gpu_by_handle(options: &mut SessionOptions, settings: &ProviderOptions) -> Result {
    push(options, GPU_PROVIDER, settings.0.clone())
}

pub fn append_by_name(
    options: &mut SessionOptions,
    name: &str,
    keys: Texts,
    values: Texts,
    count: usize,
) -> Result {
    let settings = pairs::read(keys, values, count)?;
    let short = name.strip_suffix(SUFFIX).unwrap_or(name);
    let is_among = |names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(short));
    if is_among(&["OpenVINO"]) {
        return append_openvino(options, settings.get("device_type").map(String::as_str));
    }
    require!(
        is_among(&ON_CPU) || is_among(&ON_GPU),
        "there is no provider {name:?}, only {}",
        [&ON_CPU[..], &ON_GPU].concat().join(", ")
    );
    push(
        options,
        if is_among(&ON_GPU) {
            GPU_PROVIDER
        } else {
            CPU_PROVIDER
        },
        settings,
    )
}

/// OpenVINO's provider runs on the CPU unless its device type, such as `AUTO:GPU,CPU`, has a GPU.
fn append_openvino(options: &mut SessionOptions, device_type: Option<&str>) -> Result {
    match device_type.is_some_and(|text| text.contains("GPU")) {
        true => append_gpu(options, 0),
        false => append_cpu(options),
    }
}

pub fn append_openvino_by_keys(
    options: &mut SessionOptions,
    keys: Texts,
    values: Texts,
    count: usize,
) -> Result {
    append_by_name(options, "OpenVINO", keys, values, count)
}

pub fn append_openvino_by_structure(
    options: &mut SessionOptions,
    settings: Array<*const OrtOpenVINOProviderOptions>,
) -> Result {
    // SAFETY: the caller's contract covers what its settings point to.
    let device_type = unsafe { Argument::read(settings.items(1)?[0].device_type) }?;
    append_openvino(options, device_type)
}

pub fn set_policy(options: &mut SessionOptions, policy: c_int) -> Result {
    use OrtExecutionProviderDevicePolicy::*;
    let on_gpu = [
        OrtExecutionProviderDevicePolicy_PREFER_GPU,
        OrtExecutionProviderDevicePolicy_MAX_PERFORMANCE,
    ];
    match on_gpu.iter().any(|&known| known as c_int == policy) {
        true => append_gpu(options, 0),
        false => Ok(()),
    }
}

pub fn update(settings: &mut ProviderOptions, keys: Texts, values: Texts, count: usize) -> Result {
    settings.0.extend(pairs::read(keys, values, count)?);
    Ok(())
}

pub fn as_text(settings: &ProviderOptions, allocator: Allocator) -> Result<*mut c_char> {
    let pairs = (settings.0.iter()).map(|(key, value)| format!("{key}={value}"));
    allocator.text(&Vec::from_iter(pairs).join(";"))
}

// ROCm's settings are a public structure, which a caller may also fill in itself.
handles!(OrtROCMProviderOptions: OrtROCMProviderOptions);

pub fn create_for_rocm() -> Result<Box<OrtROCMProviderOptions>> {
    // SAFETY: it holds only numbers and raw pointers.
    Ok(Box::new(unsafe { std::mem::zeroed() }))
}

pub fn update_for_rocm(
    settings: &mut OrtROCMProviderOptions,
    keys: Texts,
    values: Texts,
    count: usize,
) -> Result {
    if let Some(text) = pairs::read(keys, values, count)?.get("device_id") {
        let number = text.parse();
        settings.device_id = number.map_err(|_| {
            status!(
                ORT_INVALID_ARGUMENT,
                "the device_id {text:?} is not a number"
            )
        })?;
    }
    Ok(())
}

pub fn rocm_as_text(settings: DeviceId, allocator: Allocator) -> Result<*mut c_char> {
    allocator.text(&format!("device_id={}", settings.0))
}

/// A GPU is listed as CUDA's provider. Clients look for that name before they ask for a GPU, and
/// some bindings refuse a name that they do not know.
pub fn available(names: Out<*mut *mut c_char>) -> Result<c_int> {
    let providers = compat::available_providers();
    let known = |name| {
        if name == GPU_PROVIDER {
            "CUDAExecutionProvider"
        } else {
            name
        }
    };
    names.set(Allocator::host().texts(providers.iter().map(String::as_str).map(known))?);
    Ok(providers.len() as c_int)
}

pub fn release_available(names: Array<*mut *mut c_char>, count: c_int) -> Result {
    let texts = names.items(usize::try_from(count).unwrap_or(0))?.iter();
    for memory in texts
        .map(|text| text.cast())
        .chain([names.address().cast()])
    {
        // SAFETY: `available` allocated each, and the array comes last.
        unsafe { Allocator::host().free(memory) }
    }
    Ok(())
}

/// DirectML's provider has a table of its own.
pub fn table_of(provider: &CStr, _version: u32) -> Result<*const c_void> {
    static DIRECT_ML: LazyLock<OrtDmlApi> = LazyLock::new(|| OrtDmlApi {
        SessionOptionsAppendExecutionProvider_DML: entry(append_gpu),
        SessionOptionsAppendExecutionProvider_DML2: entry(|options, _: Array<_>| {
            append_gpu(options, 0)
        }),
        SessionOptionsAppendExecutionProvider_DML1: missing!(
            SessionOptionsAppendExecutionProvider_DML1
        ),
        CreateGPUAllocationFromD3DResource: missing!(CreateGPUAllocationFromD3DResource),
        FreeGPUAllocation: missing!(FreeGPUAllocation),
        GetD3D12ResourceFromAllocation: missing!(GetD3D12ResourceFromAllocation),
        GetDMLDevice: missing!(GetDMLDevice),
        GetDMLCommandQueue: missing!(GetDMLCommandQueue),
    });
    require!(
        provider == c"DML",
        "the provider {provider:?} has no functions of its own"
    );
    Ok((&raw const *DIRECT_ML).cast())
}

/// The functions that clients link to, beside the table.
macro_rules! exports {
    ($($name:ident($argument:ty): $function:expr;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "system" fn $name(options: *mut OrtSessionOptions, argument: $argument) -> OrtStatusPtr {
            let entry: unsafe extern "system" fn(*mut OrtSessionOptions, $argument) -> OrtStatusPtr = abi::entry($function);
            // SAFETY: the caller's contract.
            unsafe { entry(options, argument) }
        }
    )+};
}

exports! {
    OrtSessionOptionsAppendExecutionProvider_CPU(c_int): |options, _arena: c_int| append_cpu(options);
    OrtSessionOptionsAppendExecutionProvider_Dnnl(c_int): |options, _arena: c_int| append_cpu(options);
    OrtSessionOptionsAppendExecutionProvider_CUDA(c_int): append_gpu;
    OrtSessionOptionsAppendExecutionProvider_Tensorrt(c_int): append_gpu;
    OrtSessionOptionsAppendExecutionProvider_ROCM(c_int): append_gpu;
    OrtSessionOptionsAppendExecutionProvider_MIGraphX(c_int): append_gpu;
    OrtSessionOptionsAppendExecutionProvider_DML(c_int): append_gpu;
    OrtSessionOptionsAppendExecutionProvider_OpenVINO(*const c_char): append_openvino;
}
