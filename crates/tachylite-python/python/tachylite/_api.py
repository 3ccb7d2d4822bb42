"""The public names of the package."""

from tachylite._arrays import Buffer
from tachylite._binding import IOBinding, SessionIOBinding
from tachylite._custom import register_operator
from tachylite._decoder import Completion, Decoder, GenerationOptions, KernelProfile
from tachylite._devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    get_all_providers,
    get_device,
    get_ep_devices,
)
from tachylite._environment import (
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
)
from tachylite._errors import Cancelled, DeviceError, Error, InvalidInput, InvalidModel, Unsupported
from tachylite._native import get_available_providers, set_default_logger_severity, set_seed
from tachylite._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from tachylite._ports import ModelMetadata, NodeArg
from tachylite._session import InferenceSession
from tachylite._stand_in import replace_onnxruntime
from tachylite._state import State
from tachylite._text import Chat, Reply, Speech, TextModel
from tachylite._values import OrtValue, SparseTensor, copy_tensors

__all__ = [
    "Buffer",
    "Cancelled",
    "Chat",
    "Completion",
    "Decoder",
    "DeviceError",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "GenerationOptions",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidInput",
    "InvalidModel",
    "KernelProfile",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "Reply",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "SparseTensor",
    "Speech",
    "State",
    "TextModel",
    "Unsupported",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "register_operator",
    "replace_onnxruntime",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
