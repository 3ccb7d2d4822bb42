"""Between Python's arrays, lists and dictionaries and the engine's values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tachylite import _native
from tachylite._errors import InvalidArgument
from tachylite._types import ORDINARY, TYPES, element_type

Array = NDArray[Any]

WIDENED = {"i2": np.int8, "i4": np.int8, "u2": np.uint8, "u4": np.uint8}
"""The engine keeps these as whole bytes."""

DTYPES = {name: dtype for dtype, name in ORDINARY.items()}


class Buffer:
    """A tensor that stays on a device. Any session on that device takes it as an input."""

    def __init__(self, native: _native.Tensor) -> None:
        self._native = native
        self.shape = native.shape
        self.dtype = TYPES[native.dtype].dtype

    def numpy(self) -> Array:
        """Copies it to the host."""
        return to_array(self._native.download())


class Holder:
    """Stands for the value that it holds, wherever a session takes one."""

    _held: Any


def to_tensor(value: object, declared: str | None = None) -> _native.Tensor:
    """An array keeps its type. Plain numbers and lists get the `declared` one.

    A contiguous array is read where it is.
    """
    if type(value) is np.ndarray and (name := ORDINARY.get(value.dtype)):
        return _native.Tensor(name, value.shape, value.ravel())
    if isinstance(value, Holder):
        return to_tensor(value._held, declared)
    if isinstance(value, Buffer):
        return value._native
    if value is None:
        raise InvalidArgument("None is not a tensor")
    is_plain = not hasattr(value, "__array__")
    array = np.asarray(value, TYPES[declared].dtype if declared and is_plain else None)
    kind = element_type(array.dtype)
    if kind.name == "string":
        return _native.Tensor.from_strings(array.shape, list(map(to_text, array.ravel().tolist())))
    elements = np.ascontiguousarray(array, WIDENED.get(kind.name, kind.dtype)).reshape(-1)
    return _native.Tensor(kind.name, array.shape, elements.view(np.uint8))


def to_text(element: object) -> str:
    return element.decode() if isinstance(element, bytes) else str(element)


def to_array(tensor: _native.Tensor) -> Array:
    """A view of a result, which lives as long as any array that views it."""
    name = tensor.dtype
    if name in DTYPES:
        return np.ndarray(tensor.shape, DTYPES[name], tensor)
    if name == "string":
        return np.array(tensor.strings(), object).reshape(tensor.shape)
    dtype = TYPES[name].dtype
    return np.ndarray(tensor.shape, WIDENED.get(name, dtype), tensor).astype(dtype, copy=False)


def to_value(
    value: object, dtype: str | None, containers: Sequence[tuple[str, str | None]]
) -> "_native.Input":
    """The value for a port. What does not fit the containers is left for the engine to refuse."""
    if isinstance(value, Holder):
        value = value._held
    if value is None:
        return None
    (container, key_type), *inner = containers or [("tensor", None)]
    if container == "optional":
        return to_value(value, dtype, inner)
    if container == "seq" and isinstance(value, list | tuple):
        return [to_value(item, dtype, inner) for item in value]
    if container == "map" and isinstance(value, list) and len(value) == 1:
        (value,) = value
    if container == "map" and isinstance(value, Mapping):
        if any(isinstance(key, str) != (key_type == "string") for key in value):
            raise InvalidArgument(f"the keys of a map should be of type {key_type}")
        return to_tensor(list(value), key_type), to_tensor(list(value.values()), dtype)
    return to_tensor(value, dtype)


def from_value(value: "_native.Output") -> Any:  # noqa: ANN401
    if type(value) is _native.Tensor:
        return Buffer(value) if value.is_on_device else to_array(value)
    if isinstance(value, list) and value and not isinstance(value[0], dict):
        return [from_value(item) for item in value]
    return value
