"""Compiles and runs ONNX models on CPUs and Vulkan GPUs, through onnxruntime's calls.

>>> import tachylite
>>> session = tachylite.InferenceSession("model.onnx")
>>> (scores,) = session.run(None, {"pixels": pixels})
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tachylite._native import VERSION as __version__  # noqa: F401

if TYPE_CHECKING:
    from tachylite import capi as capi
    from tachylite._api import *  # noqa: F403
else:
    # Importing the API imports NumPy, which `python -m tachylite` must not have to wait for.
    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            api = import_module("tachylite._api")
            globals().update({public: getattr(api, public) for public in api.__all__})
            globals()["__all__"] = [*api.__all__, "__version__"]
            import_module("tachylite.capi")
        if name not in globals():
            raise AttributeError(f"module 'tachylite' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
