"""The `onnx.backend`, under onnxruntime's names."""

from tachylite.backend import is_compatible, prepare, supports_device
from tachylite.backend import run_model as run

__all__ = ["is_compatible", "prepare", "run", "supports_device"]
