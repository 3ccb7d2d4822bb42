"""Compiles and runs ONNX models on CPUs and Vulkan GPUs, through onnxruntime's calls.

>>> import tachylite
>>> session = tachylite.InferenceSession("model.onnx")
>>> (scores,) = session.run(None, {"pixels": pixels})
"""

from tachylite._arrays import Buffer
from tachylite._decoder import Completion, Decoder, GenerationOptions, KernelProfile
from tachylite._native import VERSION as __version__
from tachylite._native import (
    Cancelled,
    DeviceError,
    Error,
    InvalidInput,
    InvalidModel,
    Unsupported,
    set_default_logger_severity,
)
from tachylite._session import InferenceSession, NodeArg
from tachylite._settings import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
)
from tachylite._state import State
from tachylite._text import Chat, Reply, Speech, TextModel

__all__ = [
    "Buffer",
    "Cancelled",
    "Chat",
    "Completion",
    "Decoder",
    "DeviceError",
    "Error",
    "ExecutionMode",
    "GenerationOptions",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidInput",
    "InvalidModel",
    "KernelProfile",
    "NodeArg",
    "Reply",
    "RunOptions",
    "SessionOptions",
    "Speech",
    "State",
    "TextModel",
    "Unsupported",
    "__version__",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
