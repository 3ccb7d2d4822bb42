"""Between NumPy's arrays and the engine's values."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tachylite import _native

Array = NDArray[Any]

TYPES: dict[str, tuple[Any, str]] = {
    "bool": (np.bool_, "bool"),
    "f16": (np.float16, "float16"),
    "f32": (np.float32, "float"),
    "f64": (np.float64, "double"),
    "bf16": (ml_dtypes.bfloat16, "bfloat16"),
    "f8e4m3fn": (ml_dtypes.float8_e4m3fn, "float8e4m3fn"),
    "f8e4m3fnuz": (ml_dtypes.float8_e4m3fnuz, "float8e4m3fnuz"),
    "f8e5m2": (ml_dtypes.float8_e5m2, "float8e5m2"),
    "f8e5m2fnuz": (ml_dtypes.float8_e5m2fnuz, "float8e5m2fnuz"),
    "f8e8m0": (ml_dtypes.float8_e8m0fnu, "float8e8m0"),
    "f6e2m3": (ml_dtypes.float6_e2m3fn, "float6e2m3"),
    "f6e3m2": (ml_dtypes.float6_e3m2fn, "float6e3m2"),
    "f4e2m1": (ml_dtypes.float4_e2m1fn, "float4e2m1"),
    "string": (object, "string"),
    **{
        f"{kind[0]}{bits}": (
            getattr(ml_dtypes if bits < 8 else np, f"{kind}{bits}"),
            f"{kind}{bits}",
        )
        for kind in ("int", "uint")
        for bits in (2, 4, 8, 16, 32, 64)
    },
}
"""For each of the engine's element types, NumPy's type and ONNX's name."""

NAMES = {np.dtype(dtype): name for name, (dtype, _) in TYPES.items()}

WIDENED = {"i2": np.int8, "i4": np.int8, "u2": np.uint8, "u4": np.uint8}
"""The engine keeps these as whole bytes."""


class Buffer:
    """A tensor that stays on a device. Any session on that device takes it as an input."""

    def __init__(self, native: _native.Tensor) -> None:
        self._native = native
        self.shape = tuple(native.shape)
        self.dtype: np.dtype[Any] = np.dtype(TYPES[native.dtype][0])

    def numpy(self) -> Array:
        """Copies it to the host."""
        return to_array(self._native.download())


def to_tensor(value: object, declared: str | None = None) -> _native.Tensor:
    """An array keeps its type. Plain numbers and lists get the `declared` one.

    A contiguous array is read where it is.
    """
    is_plain = not hasattr(value, "__array__")
    array = np.asarray(value, TYPES[declared][0] if declared and is_plain else None)
    if array.dtype.kind in "OSUT":
        texts = [text.decode() if isinstance(text, bytes) else text for text in array.flat]
        return _native.Tensor.from_strings(array.shape, texts)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype not in NAMES:
        raise _native.InvalidInput(f"arrays of {dtype} are not supported")
    elements = np.ascontiguousarray(array, WIDENED.get(NAMES[dtype], dtype)).reshape(-1)
    return _native.Tensor(NAMES[dtype], array.shape, elements.view(np.uint8).data)


class Memory:
    """Gives NumPy the bytes of a result, which lives as long as any array that views them."""

    def __init__(self, tensor: _native.Tensor, address: int, length: int) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (length,),
            "typestr": "|u1",
        }


def to_array(tensor: _native.Tensor) -> Array:
    dtype = TYPES[tensor.dtype][0]
    if tensor.dtype == "string":
        return np.array(tensor.strings(), dtype).reshape(tensor.shape)
    assert tensor.memory is not None
    elements = np.asarray(Memory(tensor, *tensor.memory)).view(WIDENED.get(tensor.dtype, dtype))
    return elements.astype(dtype, copy=False).reshape(tensor.shape)


def to_value(value: object, port: _native.Port) -> "_native.Value":
    def leaf(item: object) -> "_native.Value":
        return item._native if isinstance(item, Buffer) else to_tensor(item, port.dtype)

    if port.is_sequence and isinstance(value, list | tuple):
        return [leaf(item) for item in value]
    return None if value is None else leaf(value)


def from_value(value: "_native.Value") -> Array | Buffer | list[Any] | None:
    if isinstance(value, list):
        return [from_value(item) for item in value]
    if value is None:
        return None
    return Buffer(value) if value.memory is None else to_array(value)
