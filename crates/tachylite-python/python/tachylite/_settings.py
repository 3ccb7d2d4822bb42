"""What a session is compiled with, and onnxruntime's ways of saying it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from tachylite import _native

CPU_PROVIDER = "CPUExecutionProvider"
GPU_PROVIDER = "VulkanExecutionProvider"

PROVIDERS = {"cpu": CPU_PROVIDER, "ref": CPU_PROVIDER, "gpu": GPU_PROVIDER}
"""Any other backend's provider is named after it."""

Provider = str | tuple[str, Mapping[str, object]]


@dataclass(frozen=True)
class Settings:
    """The native module reads these attributes. What is `None` stays as the model was saved."""

    targets: str | None
    precision: str | None
    keep_precision: Sequence[str]
    threads: int
    optimize: bool
    offload_copy: bool | None
    weight_budget: int | None
    dims: dict[str, int]
    pin_nodes: dict[str, int]
    pin_operators: dict[str, int]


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


@dataclass
class SessionOptions:
    """Those of onnxruntime's options that mean something here. Others may be set, to no effect."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    _dims: dict[str, int] = field(default_factory=dict, init=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Compiles for one size of a named dimension."""
        self._dims[name] = size


class RunOptions:
    """Lets another thread stop the runs that are given it."""

    def __init__(self) -> None:
        self._cancellation = _native.Cancellation()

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


def cancellation_of(options: RunOptions | None) -> _native.Cancellation | None:
    return options._cancellation if options else None


def provider_of(target: str) -> str:
    backend = target.partition(":")[0]
    return PROVIDERS.get(backend, f"{backend.title()}ExecutionProvider")


def get_available_providers() -> list[str]:
    """The providers that a session uses by default, best first."""
    return [provider_of(target) for target in _native.auto_targets()]


def get_device() -> str:
    """`"GPU"` if a session would use one by default, and else `"CPU"`."""
    return "GPU" if GPU_PROVIDER in get_available_providers() else "CPU"


def targets_for(providers: Sequence[Provider] | None) -> str | None:
    """Any provider but the CPU's asks for a GPU. As in onnxruntime, there may be none."""
    if not providers:
        return None
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers]
    for name in names:
        if not name.endswith("ExecutionProvider"):
            raise _native.InvalidInput(f"{name!r} is not a provider; use targets= for a target")
    if names[0] == CPU_PROVIDER:
        return "cpu"
    if get_device() == "CPU":
        warnings.warn(f"there is no GPU for {names[0]}, so the CPU is used", stacklevel=3)
    return "auto"
