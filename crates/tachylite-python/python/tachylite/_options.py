"""onnxruntime's options for sessions and runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from tachylite import _native
from tachylite._arrays import Array
from tachylite._devices import OrtEpDevice, get_ep_devices
from tachylite._errors import InvalidArgument
from tachylite._values import OrtValue

Provider = str | tuple[str, Mapping[str, object]]

Delegate = Callable[[list[OrtEpDevice], dict[str, str], dict[str, str], int], Sequence[OrtEpDevice]]


class GraphOptimizationLevel(IntEnum):
    """Every level but the first means all of Tachylite's passes."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Either may be set. Regions on different targets always run at the same time if they can."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Any may be set, to no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    """The first two mean the CPU, and the others the best device."""

    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


def entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidArgument(f"there is no config entry {key!r}")
    return entries[key]


@dataclass(eq=False)
class SessionOptions:
    """How a session is made. The attributes after `optimized_model_filepath` have no effect."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _dims: dict[str, int] = field(default_factory=dict, init=False)
    _denoted_dims: dict[str, int] = field(default_factory=dict, init=False)
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _providers: list[Provider] = field(default_factory=list, init=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _external_files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _libraries: list[_native.Library] = field(default_factory=list, init=False, repr=False)
    _is_load_cancelled: bool = field(default=False, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Compiles for one size of a named dimension."""
        self._dims[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """The same for the named dimensions that stand for something, such as `DATA_BATCH`."""
        self._denoted_dims[denotation] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return entry(self._entries, key)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces one of the model's initializers. A session copies it when it is made."""
        self._initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Replaces initializers, whose files of external data then need not exist."""
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of files of external data."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_files[name] = bytes(memoryview(buffer).cast("B")[:length])

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Loads a library of custom operators that was written for onnxruntime."""
        self._libraries.append(_native.Library(os.fspath(path)))

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        """Adds a provider for sessions that are given none."""
        self._providers.append((name, dict(options)))

    def add_provider_for_devices(
        self, devices: Sequence[OrtEpDevice], options: Mapping[str, str]
    ) -> None:
        for device in devices:
            self.add_provider(device.ep_name, options)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        wants_cpu = policy <= OrtExecutionProviderDevicePolicy.PREFER_CPU
        names = [_native.CPU_PROVIDER] if wants_cpu else _native.get_available_providers()
        self._providers = list(names)

    def set_provider_selection_policy_delegate(self, delegate: Delegate) -> None:
        """Has a function choose among the devices. It is called at once, without any metadata."""
        devices = get_ep_devices()
        self._providers = [device.ep_name for device in delegate(devices, {}, {}, len(devices))]

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_load_cancellation_flag(self, is_cancelled: bool) -> None:
        """While this is set, making a session with these options ends in `Cancelled`."""
        self._is_load_cancelled = is_cancelled


class RunOptions:
    """Lets another thread stop the runs that are given it. Nothing else in it has any effect."""

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""
    only_execute_path_to_fetches = False

    def __init__(self) -> None:
        self._cancellation = _native.Cancellation()
        self._entries: dict[str, str] = {}

    @property
    def terminate(self) -> bool:
        """Once this is set, runs raise `Cancelled`. Clearing it lets later runs go ahead."""
        return self._cancellation.is_cancelled()

    @terminate.setter
    def terminate(self, terminate: bool) -> None:
        if terminate:
            self._cancellation.cancel()
        elif self.terminate:
            self._cancellation = _native.Cancellation()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return entry(self._entries, key)


def cancellation_of(options: RunOptions | None) -> _native.Cancellation | None:
    return options._cancellation if options else None
