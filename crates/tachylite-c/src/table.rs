//! The table of functions. `ort-sys` gives its layout, so the compiler checks that every slot is filled,
//! and with the right signature.

use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::LazyLock;

use ort_sys::{OrtApi, OrtApiBase, OrtCompileApi, OrtStatusPtr};
use tachylite::{Metadata, compat};

use crate::abi::{c_string, entry, inert, release};
use crate::adapter::{self, Adapter};
use crate::allocator::{self, Allocator};
use crate::binding::{self, Binding};
use crate::custom::context::{self, Context};
use crate::custom::info::{self, KernelInfo};
use crate::custom::{self, Domain};
use crate::devices::{self, Device};
use crate::environment::{self, ThreadingOptions, Unused};
use crate::logging::{self, Logger};
use crate::memory_info::{self, MemoryInfo};
use crate::options::{self, SessionOptions};
use crate::pairs::{self, Pairs};
use crate::providers::{self, ProviderOptions};
use crate::run_options::{self, RunOptions};
use crate::session::{self, Defaults, Inputs, Outputs, Session};
use crate::status::{self, Result, Status};
use crate::type_info::{self, TensorInfo, TypeInfo};
use crate::value::{self, Value};
use crate::{containers, metadata, run, strings, tensor};

/// The API version of [`compat::VERSION`]. Each version only adds to the end of the table.
const NEWEST: u32 = 32;

/// The library's entry point.
#[unsafe(no_mangle)]
pub extern "system" fn OrtGetApiBase() -> *const OrtApiBase {
    static BASE: OrtApiBase = OrtApiBase {
        GetApi: get_api,
        GetVersionString: version,
    };
    #[cfg(windows)]
    crate::windows::pin_this_library();
    &raw const BASE
}

extern "system" fn get_api(version: u32) -> *const OrtApi {
    #[repr(C)]
    struct Table {
        known: OrtApi,
        /// The one function that the newest version has, and `ort-sys` does not yet.
        newer: unsafe extern "system" fn() -> OrtStatusPtr,
    }
    static TABLE: LazyLock<Table> = LazyLock::new(|| Table {
        known: functions(),
        newer: missing!(the function of version 32),
    });
    match version {
        1..=NEWEST => ptr::from_ref(&*TABLE).cast(),
        _ => ptr::null(),
    }
}

pub fn api() -> *const OrtApi {
    get_api(NEWEST)
}

extern "system" fn version() -> *const c_char {
    static VERSION: LazyLock<CString> = LazyLock::new(|| c_string(compat::VERSION));
    VERSION.as_ptr()
}

static BUILD: LazyLock<CString> = LazyLock::new(|| {
    let (ours, theirs) = (env!("CARGO_PKG_VERSION"), compat::VERSION);
    c_string(format!(
        "Tachylite {ours}, an independent implementation of onnxruntime {theirs}'s C API"
    ))
});

fn create<T: Default>() -> Result<Box<T>> {
    Ok(Box::default())
}

/// An entry that answers `ORT_NOT_IMPLEMENTED` with its name.
macro_rules! missing {
    ($($name:tt)+) => {
        $crate::abi::failing(|| {
            let name = stringify!($($name)+);
            $crate::status::status!(ORT_NOT_IMPLEMENTED, "Tachylite does not implement {name}")
        })
    };
}

pub(crate) use missing;

macro_rules! all_missing {
    ($table:ident { $($name:ident)+ }) => {
        $table { $($name: missing!($name)),+ }
    };
}

/// C#'s binding reads this table as it starts, so there must be one.
static COMPILE_API: LazyLock<OrtCompileApi> = LazyLock::new(|| {
    all_missing!(OrtCompileApi {
        ReleaseModelCompilationOptions CreateModelCompilationOptionsFromSessionOptions
        ModelCompilationOptions_SetInputModelPath ModelCompilationOptions_SetInputModelFromBuffer
        ModelCompilationOptions_SetOutputModelPath
        ModelCompilationOptions_SetOutputModelExternalInitializersFile
        ModelCompilationOptions_SetOutputModelBuffer ModelCompilationOptions_SetEpContextEmbedMode
        CompileModel
    })
});

macro_rules! table {
    (
        $($family:literal { $($name:ident: $function:expr,)+ })+
        without effect { $($inert:ident)+ }
        missing { $($missing:ident)+ }
    ) => {
        fn functions() -> OrtApi {
            OrtApi {
                $($($name: entry($function),)+)+
                $($inert: inert(),)+
                $($missing: missing!($missing),)+
            }
        }

        /// The names of the functions that are implemented, by family.
        pub const FAMILIES: &[(&str, &[&str])] = &[$(($family, &[$(stringify!($name)),+])),+];

        /// The functions that succeed, and have nothing to do or to tune.
        pub const WITHOUT_EFFECT: &[&str] = &[$(stringify!($inert)),+];

        /// The functions that answer `ORT_NOT_IMPLEMENTED`.
        pub const MISSING: &[&str] = &[$(stringify!($missing)),+];
    };
}

table! {
    "Statuses and the library" {
        CreateStatus: status::create,
        GetErrorCode: status::code,
        GetErrorMessage: status::message,
        ReleaseStatus: release::<Status>,
        GetBuildInfoString: || Ok(BUILD.as_c_str()),
        GetCompileApi: || Ok(&raw const *COMPILE_API),
        CreateKeyValuePairs: pairs::create,
        AddKeyValuePair: pairs::add,
        GetKeyValue: pairs::get,
        GetKeyValuePairs: pairs::get_all,
        RemoveKeyValuePair: pairs::remove,
        ReleaseKeyValuePairs: release::<Pairs>,
    }

    "The environment and logging" {
        CreateEnv: environment::create,
        CreateEnvWithCustomLogger: environment::create_with_logger,
        CreateEnvWithGlobalThreadPools: environment::create_with_threads,
        CreateEnvWithCustomLoggerAndGlobalThreadPools: environment::create_with_all,
        CreateEnvWithOptions: environment::create_with_options,
        UpdateEnvWithCustomLogLevel: environment::set_severity,
        ReleaseEnv: environment::release,
        CreateThreadingOptions: create::<ThreadingOptions>,
        SetGlobalIntraOpNumThreads: environment::set_threads,
        ReleaseThreadingOptions: release::<ThreadingOptions>,
        Logger_LogMessage: logging::log_message,
        Logger_GetLoggingSeverityLevel: |logger: &Logger| Ok(logger.severity as c_int),
    }

    "Session options" {
        CreateSessionOptions: create::<SessionOptions>,
        CloneSessionOptions: |options: &SessionOptions| Ok(Box::new(options.clone())),
        ReleaseSessionOptions: release::<SessionOptions>,
        SetSessionGraphOptimizationLevel: options::set_optimization_level,
        SetOptimizedModelFilePath: options::set_optimized_model,
        SetIntraOpNumThreads: options::set_threads,
        DisablePerSessionThreads: options::share_threads,
        SetSessionExecutionMode: options::set_execution_mode,
        GetSessionExecutionMode: |options: &SessionOptions| Ok(options.execution_mode),
        EnableMemPattern: options::set_memory_pattern::<true>,
        DisableMemPattern: options::set_memory_pattern::<false>,
        GetMemPatternEnabled: |options: &SessionOptions| Ok(!options.without_memory_pattern),
        EnableProfiling: options::enable_profiling,
        DisableProfiling: options::disable_profiling,
        SetSessionLogId: options::set_log_id,
        SetSessionLogSeverityLevel: options::set_log_severity,
        SetUserLoggingFunction: options::set_log_function,
        SessionOptionsSetLoadCancellationFlag: options::cancel_load,
        AddFreeDimensionOverride: options::fix_dim::<true>,
        AddFreeDimensionOverrideByName: options::fix_dim::<false>,
        AddSessionConfigEntry: options::add_entry,
        HasSessionConfigEntry: options::has_entry,
        GetSessionConfigEntry: options::entry,
        GetSessionOptionsConfigEntries: options::entries,
        AddInitializer: options::add_initializer,
        AddExternalInitializers: options::add_initializers,
        AddExternalInitializersFromMemory: options::add_external_files,
    }

    "Providers" {
        GetAvailableProviders: providers::available,
        ReleaseAvailableProviders: providers::release_available,
        GetExecutionProviderApi: providers::table_of,
        SessionOptionsAppendExecutionProvider: providers::append_by_name,
        SessionOptionsAppendExecutionProvider_CUDA: providers::append_gpu_by_structure,
        SessionOptionsAppendExecutionProvider_TensorRT: providers::append_gpu_by_structure,
        SessionOptionsAppendExecutionProvider_ROCM: providers::append_gpu_by_structure,
        SessionOptionsAppendExecutionProvider_MIGraphX: providers::append_gpu_by_structure,
        SessionOptionsAppendExecutionProvider_CUDA_V2: providers::append_gpu_by_handle,
        SessionOptionsAppendExecutionProvider_TensorRT_V2: providers::append_gpu_by_handle,
        SessionOptionsAppendExecutionProvider_OpenVINO: providers::append_openvino_by_structure,
        SessionOptionsAppendExecutionProvider_OpenVINO_V2: providers::append_openvino_by_keys,
        SessionOptionsAppendExecutionProvider_Dnnl: |options, _: &ProviderOptions| providers::append_cpu(options),
        SessionOptionsSetEpSelectionPolicy: providers::set_policy,
        CreateCUDAProviderOptions: create::<ProviderOptions>,
        UpdateCUDAProviderOptions: providers::update,
        GetCUDAProviderOptionsAsString: providers::as_text,
        ReleaseCUDAProviderOptions: release::<ProviderOptions>,
        CreateTensorRTProviderOptions: create::<ProviderOptions>,
        UpdateTensorRTProviderOptions: providers::update,
        GetTensorRTProviderOptionsAsString: providers::as_text,
        ReleaseTensorRTProviderOptions: release::<ProviderOptions>,
        CreateROCMProviderOptions: providers::create_for_rocm,
        UpdateROCMProviderOptions: providers::update_for_rocm,
        GetROCMProviderOptionsAsString: providers::rocm_as_text,
        ReleaseROCMProviderOptions: release::<ort_sys::OrtROCMProviderOptions>,
        CreateDnnlProviderOptions: create::<ProviderOptions>,
        UpdateDnnlProviderOptions: providers::update,
        GetDnnlProviderOptionsAsString: providers::as_text,
        ReleaseDnnlProviderOptions: release::<ProviderOptions>,
    }

    "Devices" {
        GetEpDevices: devices::all,
        GetNumHardwareDevices: devices::count,
        GetHardwareDevices: devices::hardware,
        SessionOptionsAppendExecutionProvider_V2: devices::append,
        EpDevice_EpName: devices::provider,
        EpDevice_EpVendor: |_: &Device| Ok(c"Tachylite"),
        EpDevice_EpMetadata: devices::no_pairs,
        EpDevice_EpOptions: devices::no_pairs,
        EpDevice_Device: devices::itself,
        EpDevice_MemoryInfo: devices::memory_info,
        HardwareDevice_Type: devices::kind,
        HardwareDevice_DeviceId: devices::id,
        HardwareDevice_VendorId: |_: &Device| Ok(0_u32),
        HardwareDevice_Vendor: |_: &Device| Ok(c""),
        HardwareDevice_Metadata: devices::metadata,
    }

    "Sessions" {
        CreateSession: session::load,
        CreateSessionFromArray: session::read,
        CreateSessionWithPrepackedWeightsContainer: session::load_sharing_weights,
        CreateSessionFromArrayWithPrepackedWeightsContainer: session::read_sharing_weights,
        CreatePrepackedWeightsContainer: create::<Unused>,
        ReleasePrepackedWeightsContainer: release::<Unused>,
        ReleaseSession: release::<Session>,
        SessionGetInputCount: session::count::<Inputs>,
        SessionGetInputName: session::name::<Inputs>,
        SessionGetInputTypeInfo: session::type_info::<Inputs>,
        SessionGetOutputCount: session::count::<Outputs>,
        SessionGetOutputName: session::name::<Outputs>,
        SessionGetOutputTypeInfo: session::type_info::<Outputs>,
        SessionGetOverridableInitializerCount: session::count::<Defaults>,
        SessionGetOverridableInitializerName: session::name::<Defaults>,
        SessionGetOverridableInitializerTypeInfo: session::type_info::<Defaults>,
        SessionGetMemoryInfoForInputs: session::memory_infos::<Inputs>,
        SessionGetMemoryInfoForOutputs: session::memory_infos::<Outputs>,
        SessionGetEpDeviceForInputs: devices::of_ports::<Inputs>,
        SessionGetEpDeviceForOutputs: devices::of_ports::<Outputs>,
        SessionGetProfilingStartTimeNs: session::profiling_start,
        SessionEndProfiling: session::end_profiling,
    }

    "Metadata" {
        SessionGetModelMetadata: session::metadata,
        ModelMetadataGetProducerName: metadata::producer_name,
        ModelMetadataGetGraphName: metadata::graph_name,
        ModelMetadataGetGraphDescription: metadata::graph_description,
        ModelMetadataGetDomain: metadata::domain,
        ModelMetadataGetDescription: metadata::description,
        ModelMetadataGetVersion: metadata::version,
        ModelMetadataLookupCustomMetadataMap: metadata::property,
        ModelMetadataGetCustomMetadataMapKeys: metadata::property_keys,
        ReleaseModelMetadata: release::<Metadata>,
    }

    "Runs" {
        Run: run::run,
        RunAsync: run::run_async,
        CreateRunOptions: run_options::create,
        ReleaseRunOptions: release::<RunOptions>,
        RunOptionsSetTerminate: run_options::terminate,
        RunOptionsUnsetTerminate: run_options::unset_termination,
        RunOptionsSetRunLogSeverityLevel: run_options::set_severity,
        RunOptionsGetRunLogSeverityLevel: |options: &RunOptions| Ok(options.severity),
        RunOptionsSetRunLogVerbosityLevel: run_options::set_verbosity,
        RunOptionsGetRunLogVerbosityLevel: |options: &RunOptions| Ok(options.verbosity),
        RunOptionsSetRunTag: run_options::set_tag,
        RunOptionsGetRunTag: run_options::tag,
        AddRunConfigEntry: run_options::add_entry,
        GetRunConfigEntry: run_options::entry,
        CreateLoraAdapter: adapter::load,
        CreateLoraAdapterFromArray: adapter::read,
        ReleaseLoraAdapter: release::<Adapter>,
        RunOptionsAddActiveLoraAdapter: run_options::add_adapter,
    }

    "IO binding" {
        CreateIoBinding: |_: &Session| create::<Binding>(),
        ReleaseIoBinding: release::<Binding>,
        BindInput: binding::bind_input,
        BindOutput: binding::bind_output,
        BindOutputToDevice: binding::bind_output_to_device,
        ClearBoundInputs: binding::clear_inputs,
        ClearBoundOutputs: binding::clear_outputs,
        RunWithBinding: binding::run,
        GetBoundOutputNames: binding::output_names,
        GetBoundOutputValues: binding::output_values,
    }

    "Values and tensors" {
        ReleaseValue: release::<Value>,
        GetValueType: value::kind,
        IsTensor: |value: &Value| Ok(matches!(value, Value::Tensor(_))),
        IsSparseTensor: |_: &Value| Ok(false),
        HasValue: |value: &Value| Ok(!matches!(value, Value::Nothing)),
        CreateTensorAsOrtValue: tensor::create,
        CreateTensorWithDataAsOrtValue: tensor::create_over,
        CreateTensorWithDataAndDeleterAsOrtValue: tensor::create_owning,
        GetTensorMutableData: tensor::data,
        GetTensorData: |value| tensor::data(value).map(<*mut _>::cast_const),
        TensorAt: tensor::element_at,
        GetTensorSizeInBytes: tensor::size_in_bytes,
        GetTensorMemoryInfo: tensor::memory_info,
        GetTensorElementTypeAndShapeDataReference: tensor::type_and_dims,
        CopyTensors: tensor::copy_all,
    }

    "Strings, sequences and maps" {
        FillStringTensor: strings::fill,
        FillStringTensorElement: strings::fill_element,
        GetResizedStringTensorElementBuffer: strings::resize_element,
        GetStringTensorDataLength: strings::total_length,
        GetStringTensorContent: strings::read_all,
        GetStringTensorElementLength: strings::element_length,
        GetStringTensorElement: strings::read_element,
        CreateValue: containers::create,
        GetValueCount: containers::count,
        GetValue: containers::part,
    }

    "Type information" {
        GetTypeInfo: type_info::of_value,
        GetTensorTypeAndShape: type_info::of_tensor,
        GetOnnxTypeFromTypeInfo: type_info::kind,
        GetDenotationFromTypeInfo: type_info::denotation,
        CastTypeInfoToTensorInfo: type_info::as_tensor,
        CastTypeInfoToSequenceTypeInfo: type_info::as_sequence,
        CastTypeInfoToOptionalTypeInfo: type_info::as_optional,
        CastTypeInfoToMapTypeInfo: type_info::as_map,
        GetSequenceElementType: type_info::contained,
        GetOptionalContainedTypeInfo: type_info::contained,
        GetMapValueType: type_info::contained,
        GetMapKeyType: type_info::key_type,
        ReleaseTypeInfo: release::<TypeInfo>,
        CreateTensorTypeAndShapeInfo: create::<TensorInfo>,
        GetTensorElementType: |info: &TensorInfo| Ok(info.element),
        TensorTypeAndShape_HasShape: |info: &TensorInfo| Ok(info.dims.is_some()),
        GetDimensionsCount: type_info::rank,
        GetDimensions: type_info::read_dims,
        GetSymbolicDimensions: type_info::read_names,
        GetTensorShapeElementCount: type_info::element_count,
        SetTensorElementType: type_info::set_element,
        SetDimensions: type_info::set_dims,
        SetSymbolicDimensions: type_info::set_names,
        ReleaseTensorTypeAndShapeInfo: release::<TensorInfo>,
    }

    "Memory and allocators" {
        CreateMemoryInfo: memory_info::create,
        CreateMemoryInfo_V2: memory_info::create_for_device,
        CreateCpuMemoryInfo: memory_info::create_for_cpu,
        CompareMemoryInfo: memory_info::compare,
        MemoryInfoGetName: memory_info::name,
        MemoryInfoGetId: |info: &MemoryInfo| Ok(info.device_id),
        MemoryInfoGetType: |info: &MemoryInfo| Ok(info.allocator_type),
        MemoryInfoGetMemType: |info: &MemoryInfo| Ok(info.memory_type),
        MemoryInfoGetDeviceType: memory_info::device_type,
        MemoryInfoGetDeviceMemType: |info: &MemoryInfo| Ok(info.device_memory_type),
        MemoryInfoGetVendorId: |info: &MemoryInfo| Ok(info.vendor_id),
        ReleaseMemoryInfo: release::<MemoryInfo>,
        GetAllocatorWithDefaultOptions: || Ok(Allocator::host()),
        CreateAllocator: allocator::create,
        ReleaseAllocator: allocator::release,
        AllocatorAlloc: Allocator::allocate,
        AllocatorFree: allocator::free,
        AllocatorGetInfo: Allocator::info,
        AllocatorGetStats: allocator::statistics,
        RegisterAllocator: environment::register_allocator,
        CreateAndRegisterAllocator: environment::register_arena,
        CreateAndRegisterAllocatorV2: environment::register_providers_arena,
        UnregisterAllocator: environment::unregister_allocator,
        GetSharedAllocator: environment::shared_allocator,
        CreateArenaCfg: environment::create_arena,
        CreateArenaCfgV2: environment::create_arena_by_keys,
        ReleaseArenaCfg: release::<Unused>,
    }

    "Custom operators" {
        CreateCustomOpDomain: custom::create_domain,
        CustomOpDomain_Add: custom::add_operator,
        AddCustomOpDomain: custom::add_domain,
        ReleaseCustomOpDomain: release::<Domain>,
        RegisterCustomOpsLibrary: custom::register_library,
        RegisterCustomOpsLibrary_V2: custom::register_library_for_good,
        RegisterCustomOpsUsingFunction: custom::register_by_name,
        KernelInfoGetAttribute_int64: info::int,
        KernelInfoGetAttribute_float: info::float,
        KernelInfoGetAttribute_string: info::text,
        KernelInfoGetAttribute_tensor: info::tensor,
        KernelInfoGetAttributeArray_int64: info::ints,
        KernelInfoGetAttributeArray_float: info::floats,
        KernelInfoGetAttributeArray_string: info::texts,
        KernelInfo_GetInputCount: |info: &KernelInfo| Ok(info.inputs.len()),
        KernelInfo_GetOutputCount: |info: &KernelInfo| Ok(info.outputs.len()),
        KernelInfo_GetInputName: info::input_name,
        KernelInfo_GetOutputName: info::output_name,
        KernelInfo_GetInputTypeInfo: info::input_type,
        KernelInfo_GetOutputTypeInfo: info::output_type,
        KernelInfoGetConstantInput_tensor: info::constant_input,
        KernelInfo_GetNodeName: info::node_name,
        KernelInfo_GetOperatorType: info::operator_name,
        KernelInfo_GetOperatorDomain: info::operator_domain,
        KernelInfo_GetOperatorSinceVersion: |info: &KernelInfo| Ok(*info.operator.versions.start() as c_int),
        KernelInfo_GetLogger: info::logger,
        KernelInfoGetAllocator: |_: &KernelInfo, _: c_int| Ok(Allocator::host()),
        CopyKernelInfo: |info: &KernelInfo| Ok(Box::new(info.clone())),
        ReleaseKernelInfo: release::<KernelInfo>,
        KernelContext_GetInputCount: |context: &Context| Ok(context.info.inputs.len()),
        KernelContext_GetOutputCount: |context: &Context| Ok(context.info.outputs.len()),
        KernelContext_GetInput: context::input,
        KernelContext_GetOutput: context::output,
        KernelContext_GetLogger: context::logger,
        KernelContext_GetAllocator: |_: &Context, _: &MemoryInfo| Ok(Allocator::host()),
        KernelContext_GetScratchBuffer: |_: &Context, _: &MemoryInfo, bytes: usize| Allocator::host().allocate(bytes),
        KernelContext_GetGPUComputeStream: |_: &Context| Ok(ptr::null_mut()),
        KernelContext_ParallelFor: context::for_each,
    }
    without effect {
        EnableTelemetryEvents DisableTelemetryEvents SetLanguageProjection EnableCpuMemArena
        DisableCpuMemArena SetInterOpNumThreads SetSessionLogVerbosityLevel SetDeterministicCompute
        SetGlobalInterOpNumThreads SetGlobalSpinControl
        SetGlobalDenormalAsZero SetGlobalIntraOpThreadAffinity SessionOptionsSetCustomCreateThreadFn
        SessionOptionsSetCustomThreadCreationOptions SessionOptionsSetCustomJoinThreadFn
        SetGlobalCustomCreateThreadFn SetGlobalCustomThreadCreationOptions
        SetGlobalCustomJoinThreadFn SynchronizeBoundInputs SynchronizeBoundOutputs
        SetEpDynamicOptions UpdateCUDAProviderOptionsWithValue
        UpdateTensorRTProviderOptionsWithValue ReleaseMapTypeInfo ReleaseSequenceTypeInfo
    }

    missing {
        CreateOpaqueValue GetOpaqueValue SetCurrentGpuDeviceId
        GetCurrentGpuDeviceId EnableOrtCustomOps CreateSparseTensorAsOrtValue FillSparseTensorCoo
        FillSparseTensorCsr FillSparseTensorBlockSparse CreateSparseTensorWithValuesAsOrtValue
        UseCooIndices UseCsrIndices UseBlockSparseIndices GetSparseTensorFormat
        GetSparseTensorValuesTypeAndShape GetSparseTensorValues GetSparseTensorIndicesTypeShape
        GetSparseTensorIndices CreateOpAttr ReleaseOpAttr CreateOp InvokeOp ReleaseOp GetTrainingApi
        SessionOptionsAppendExecutionProvider_CANN CreateCANNProviderOptions
        UpdateCANNProviderOptions GetCANNProviderOptionsAsString ReleaseCANNProviderOptions
        GetTensorRTProviderOptionsByName GetCUDAProviderOptionsByName KernelContext_GetResource
        ShapeInferContext_GetInputCount ShapeInferContext_GetInputTypeShape
        ShapeInferContext_GetAttribute ShapeInferContext_SetOutputTypeShape ReadOpAttr
        SessionOptionsAppendExecutionProvider_VitisAI ReleaseValueInfo ReleaseNode ReleaseGraph
        ReleaseModel GetValueInfoName GetValueInfoTypeInfo GetModelEditorApi
        RegisterExecutionProviderLibrary UnregisterExecutionProviderLibrary
        SessionOptionsSetEpSelectionPolicyDelegate GetEpApi ValueInfo_GetValueProducer
        ValueInfo_GetValueNumConsumers ValueInfo_GetValueConsumers ValueInfo_GetInitializerValue
        ValueInfo_GetExternalInitializerInfo ValueInfo_IsRequiredGraphInput
        ValueInfo_IsOptionalGraphInput ValueInfo_IsGraphOutput ValueInfo_IsConstantInitializer
        ValueInfo_IsFromOuterScope Graph_GetName Graph_GetModelPath Graph_GetOnnxIRVersion
        Graph_GetNumOperatorSets Graph_GetOperatorSets Graph_GetNumInputs Graph_GetInputs
        Graph_GetNumOutputs Graph_GetOutputs Graph_GetNumInitializers Graph_GetInitializers
        Graph_GetNumNodes Graph_GetNodes Graph_GetParentNode Graph_GetGraphView Node_GetId
        Node_GetName Node_GetOperatorType Node_GetDomain Node_GetSinceVersion Node_GetNumInputs
        Node_GetInputs Node_GetNumOutputs Node_GetOutputs Node_GetNumImplicitInputs
        Node_GetImplicitInputs Node_GetNumAttributes Node_GetAttributes Node_GetAttributeByName
        OpAttr_GetTensorAttributeAsOrtValue OpAttr_GetType OpAttr_GetName Node_GetNumSubgraphs
        Node_GetSubgraphs Node_GetGraph Node_GetEpName ReleaseExternalInitializerInfo
        ExternalInitializerInfo_GetFilePath ExternalInitializerInfo_GetFileOffset
        ExternalInitializerInfo_GetByteSize CreateSharedAllocator ReleaseSharedAllocator
        CreateSyncStreamForEpDevice SyncStream_GetHandle ReleaseSyncStream Graph_GetModelMetadata
        GetModelCompatibilityForEpDevices CreateExternalInitializerInfo KernelInfo_GetConfigEntries
        GetInteropApi GetHardwareDeviceEpIncompatibilityDetails
        DeviceEpIncompatibilityDetails_GetReasonsBitmask DeviceEpIncompatibilityDetails_GetNotes
        DeviceEpIncompatibilityDetails_GetErrorCode ReleaseDeviceEpIncompatibilityDetails
        GetCompatibilityInfoFromModel GetCompatibilityInfoFromModelBytes
        Session_GetEpGraphAssignmentInfo EpAssignedSubgraph_GetEpName EpAssignedSubgraph_GetNodes
        EpAssignedNode_GetName EpAssignedNode_GetDomain EpAssignedNode_GetOperatorType
        RunOptionsSetSyncStream RunOptionsEnableProfiling RunOptionsDisableProfiling
        SetPerSessionThreadPoolCallbacks SessionReleaseCapturedGraph GetExperimentalFunction
        KernelContext_GetSyncStream SessionOptionsSetWeightlessSourceModelBuffer
        KernelContext_GetPreallocatedOutput SessionOptionsSetEpContextDataReadFunc
        GetModelPackageApi
    }
}
