"""What a session is compiled with, as the native module reads it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tachylite import _native
from tachylite._custom import REGISTERED, Function
from tachylite._options import Provider

TARGETS_ENTRY = "tachylite.targets"
PRECISION_ENTRY = "tachylite.precision"

ProviderOptions = Sequence[Mapping[str, object]]


@dataclass(frozen=True)
class Config:
    """What onnxruntime's arguments and options say."""

    providers: list[tuple[str, dict[str, str]]]
    entries: dict[str, str]
    threads: int
    unoptimized: bool
    dims: dict[str, int]
    denoted_dims: dict[str, int]
    initializers: dict[str, _native.Tensor]
    external_files: dict[str, bytes]
    libraries: list[_native.Library]

    @property
    def functions(self) -> list[Function]:
        """A pickle holds none, and gets those of the process that opens it."""
        return list(REGISTERED.values())


@dataclass(frozen=True)
class Settings:
    """What is `None` stays as the model was saved."""

    config: Config
    keep_precision: Sequence[str]
    offload_copy: bool | None
    weight_budget: int | None
    pin_nodes: dict[str, int]
    pin_operators: dict[str, int]


def target_list(targets: str | Sequence[str] | None) -> str | None:
    return targets if targets is None or isinstance(targets, str) else ",".join(targets)


def provider_list(
    providers: Sequence[Provider] | None, options: ProviderOptions | None
) -> list[tuple[str, dict[str, str]]]:
    """Each provider with its options. As in onnxruntime, a malformed list means the CPU."""
    providers = [providers] if isinstance(providers, str) else list(providers or ())
    if not providers:
        return []
    try:
        pairs = zip(providers, options or [{}] * len(providers), strict=True)
        return [with_options(*pair) for pair in pairs]
    except (TypeError, ValueError) as cause:
        message = f"the CPU is used, since the providers {providers} are malformed: {cause}"
        warnings.warn(message, stacklevel=3)
        return [(_native.CPU_PROVIDER, {})]


def with_options(provider: Provider, more: Mapping[str, object]) -> tuple[str, dict[str, str]]:
    name, own = (provider, {}) if isinstance(provider, str) else provider
    if not str(name).endswith("ExecutionProvider"):
        raise ValueError(f"{name!r} is not a provider; targets= takes targets")
    return name, {str(key): str(value) for key, value in {**own, **more}.items()}
