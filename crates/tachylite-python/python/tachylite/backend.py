"""Tachylite as an `onnx.backend`, for tools that take one. This needs the `onnx` package."""

import os
from typing import Any

import onnx
from onnx.backend import base

from tachylite import InferenceSession

Model = onnx.ModelProto | str | bytes | os.PathLike[str]

TARGETS = {"CPU": "cpu", "VULKAN": "gpu,cpu"}


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: object) -> tuple[Any, ...]:  # noqa: ANN401
        """Takes a dictionary, a list in the model's order, or the only input."""
        if not isinstance(inputs, dict):
            names = [port.name for port in self.session.get_inputs()]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = dict(zip(names, values, strict=True))
        return tuple(self.session.run(None, inputs))


def supports_device(device: str) -> bool:
    """Whether `device` is one that `prepare` knows."""
    return device in TARGETS


def is_compatible(model: Model, device: str = "CPU", **kwargs: object) -> bool:
    """Whether the device is known. Only `prepare` looks at the model."""
    return supports_device(device)


def prepare(model: Model, device: str = "CPU", **kwargs: object) -> BackendRep:
    """Opens a session on `CPU` or `VULKAN`."""
    if not supports_device(device):
        raise ValueError(f"the device {device!r} is not one of {list(TARGETS)}")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return BackendRep(InferenceSession(source, targets=TARGETS[device]))


def run_model(
    model: Model, inputs: object, device: str = "CPU", **kwargs: object
) -> tuple[Any, ...]:
    """Prepares a model and runs it once."""
    return prepare(model, device).run(inputs)
