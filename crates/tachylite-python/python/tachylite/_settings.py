"""What a session is compiled with, and onnxruntime's ways of saying it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from tachylite import _native

CPU_PROVIDER = "CPUExecutionProvider"
GPU_PROVIDER = "VulkanExecutionProvider"

Provider = str | tuple[str, dict[str, object]]


@dataclass(frozen=True)
class Settings:
    """The native module reads these attributes."""

    targets: str
    precision: str
    threads: int | None
    optimize: bool
    offload_copy: bool
    weight_budget: int | None
    dims: dict[str, int]
    pin_nodes: dict[str, int]
    pin_operators: dict[str, int]


class GraphOptimizationLevel(IntEnum):
    """Every level but the first means all of Tachylite's passes."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


@dataclass
class SessionOptions:
    """Those of onnxruntime's options that mean something here. Others may be set, to no effect."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    dims: dict[str, int] = field(default_factory=dict)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Compiles for one size of a named dimension."""
        self.dims[name] = size


def provider_of(target: str) -> str:
    return GPU_PROVIDER if target.startswith("gpu") else CPU_PROVIDER


def get_available_providers() -> list[str]:
    """The providers that a session uses by default, best first."""
    return [provider_of(target) for target in _native.auto_targets()]


def targets_for(providers: Sequence[Provider] | None) -> str:
    """Any provider but the CPU's asks for a GPU. As in onnxruntime, there may be none."""
    names = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
    for name in names:
        if not name.endswith("ExecutionProvider"):
            raise _native.InvalidInput(f"{name!r} is not a provider; use targets= for a target")
    return "cpu" if names[:1] == [CPU_PROVIDER] else "auto"
