"""The whole API, with the names that onnxruntime has only in `capi`."""

from collections.abc import Callable

from tachylite import _stand_in
from tachylite._api import *  # noqa: F403
from tachylite._errors import *  # noqa: F403

Session = InferenceSession  # noqa: F405
get_default_session_options = SessionOptions  # noqa: F405

TOOL_FUNCTIONS = ("quantize_", "pack_", "get_all_op")
"""How the names begin of the compiled functions that only onnxruntime's tools call."""


def __getattr__(name: str) -> Callable[..., object]:
    if not name.startswith(TOOL_FUNCTIONS):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Many programs import the tools and never use them, so the library is loaded by the first call.
    return lambda *arguments: getattr(_stand_in.real_library(), name)(*arguments)
