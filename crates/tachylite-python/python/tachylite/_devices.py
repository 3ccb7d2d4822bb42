"""onnxruntime's descriptions of providers, devices and their memory."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Self

from tachylite._errors import InvalidArgument
from tachylite._native import CPU_PROVIDER, GPU_PROVIDER, VERSION, get_available_providers

GPU_NAMES = ("gpu", "vulkan", "cuda", "rocm", "hip", "dml", "webgpu", "cann", "npu")


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtDeviceVendorId(IntEnum):
    """PCI's numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


@dataclass(frozen=True)
class OrtDevice:
    """Where a value is. Any name but `cpu` means the GPU, whoever made it."""

    _name: str
    _id: int

    @classmethod
    def make(cls, ort_device_name: str, device_id: int | None, vendor_id: int = -1) -> Self:
        name = ort_device_name.lower()
        if name != "cpu" and name not in GPU_NAMES:
            raise InvalidArgument(f"the device {name!r} is not 'cpu' or one of {GPU_NAMES}")
        return cls(name, device_id or 0)

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return OrtMemoryInfoDeviceType["CPU" if self._name == "cpu" else "GPU"]

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NONE

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    """A kind of memory. `Cpu` and pinned memory are the host's."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> Self:
        is_host = device_type == OrtMemoryInfoDeviceType.CPU
        mem_type = OrtMemType.CPU if is_host else OrtMemType.DEFAULT
        return cls(name, allocator_type, device_id, mem_type, device_mem_type, vendor_id)

    @property
    def _device(self) -> OrtDevice:
        is_host = self.name == "Cpu" or self.name.endswith("Pinned")
        is_host |= bool(self.mem_type or self.device_mem_type)
        return OrtDevice("cpu" if is_host else "gpu", self.device_id)


class OrtArenaCfg:
    """Tunes onnxruntime's allocator. It has no effect."""

    max_mem = 0
    arena_extend_strategy = initial_chunk_size_bytes = max_dead_bytes_per_chunk = -1
    initial_growth_chunk_size_bytes = max_power_of_two_extend_bytes = -1

    def __init__(self, settings: int | dict[str, int], *others: int) -> None:
        if not isinstance(settings, dict):
            names = "arena_extend_strategy", "initial_chunk_size_bytes", "max_dead_bytes_per_chunk"
            settings = dict(zip(names, others, strict=True), max_mem=settings)
        vars(self).update(settings)


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    device_id: int = 0
    vendor: str = ""
    vendor_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    """A provider, and the device that it uses."""

    ep_name: str
    device: OrtHardwareDevice
    ep_vendor: str = "Tachylite"
    ep_metadata: dict[str, str] = field(default_factory=lambda: {"version": VERSION})
    ep_options: dict[str, str] = field(default_factory=dict)

    def memory_info(self, memory_type: int = OrtDeviceMemoryType.DEFAULT) -> OrtMemoryInfo:
        is_host = self.ep_name == CPU_PROVIDER or memory_type != OrtDeviceMemoryType.DEFAULT
        allocator = OrtAllocatorType.ORT_ARENA_ALLOCATOR
        name = "Cpu" if is_host else "Vulkan"
        return OrtMemoryInfo(name, allocator, self.device.device_id, OrtMemType.DEFAULT)


def ep_device(provider: str, device_id: int = 0) -> OrtEpDevice:
    kind = OrtHardwareDeviceType["CPU" if provider == CPU_PROVIDER else "GPU"]
    return OrtEpDevice(provider, OrtHardwareDevice(kind, device_id))


def get_ep_devices() -> list[OrtEpDevice]:
    """A device for each available provider."""
    return [ep_device(provider) for provider in get_available_providers()]


def get_all_providers() -> list[str]:
    """The providers that Tachylite has, whether or not this machine has their devices."""
    return [GPU_PROVIDER, CPU_PROVIDER]


def get_device() -> str:
    """`"GPU"` if a session would use one by default, and else `"CPU"`."""
    return "GPU" if GPU_PROVIDER in get_available_providers() else "CPU"
