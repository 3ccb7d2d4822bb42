"""Element types, under their names in the engine, NumPy and ONNX."""

import functools
import importlib
from typing import Any

import numpy as np

from tachylite._errors import InvalidArgument

TypeLike = np.dtype[Any] | type | str | int
"""A type as NumPy takes it, or ONNX's number for one."""


class ElementType:
    def __init__(self, name: str, numpy_name: str, onnx_name: str, onnx_number: int) -> None:
        self.name, self.numpy_name = name, numpy_name
        self.onnx_name, self.onnx_number = onnx_name, onnx_number

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.numpy_name in np.sctypeDict:
            return np.dtype(self.numpy_name)
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), self.numpy_name)
        return np.dtype(scalar)


TYPES = {
    row[0]: ElementType(*row)
    for row in [
        ("f32", "float32", "float", 1),
        ("u8", "uint8", "uint8", 2),
        ("i8", "int8", "int8", 3),
        ("u16", "uint16", "uint16", 4),
        ("i16", "int16", "int16", 5),
        ("i32", "int32", "int32", 6),
        ("i64", "int64", "int64", 7),
        ("string", "object", "string", 8),
        ("bool", "bool", "bool", 9),
        ("f16", "float16", "float16", 10),
        ("f64", "float64", "double", 11),
        ("u32", "uint32", "uint32", 12),
        ("u64", "uint64", "uint64", 13),
        ("bf16", "bfloat16", "bfloat16", 16),
        ("f8e4m3fn", "float8_e4m3fn", "float8e4m3fn", 17),
        ("f8e4m3fnuz", "float8_e4m3fnuz", "float8e4m3fnuz", 18),
        ("f8e5m2", "float8_e5m2", "float8e5m2", 19),
        ("f8e5m2fnuz", "float8_e5m2fnuz", "float8e5m2fnuz", 20),
        ("u4", "uint4", "uint4", 21),
        ("i4", "int4", "int4", 22),
        ("f4e2m1", "float4_e2m1fn", "float4e2m1", 23),
        ("f8e8m0", "float8_e8m0fnu", "float8e8m0", 24),
        ("u2", "uint2", "uint2", 25),
        ("i2", "int2", "int2", 26),
        ("f6e2m3", "float6_e2m3fn", "float6e2m3", 27),
        ("f6e3m2", "float6_e3m2fn", "float6e3m2", 28),
    ]
}
"""By the engine's names."""

BY_NUMPY_NAME = {known.numpy_name: known for known in TYPES.values()}
BY_ONNX_NUMBER = {known.onnx_number: known for known in TYPES.values()}

ORDINARY = {
    np.dtype(known.numpy_name): known.name
    for known in TYPES.values()
    if known.onnx_number < TYPES["bf16"].onnx_number and known.name != "string"
}
"""The numbers that NumPy has without `ml_dtypes`, which takes a while to import."""


@functools.lru_cache
def element_type(given: TypeLike) -> ElementType:
    if isinstance(given, int):
        found = BY_ONNX_NUMBER.get(given)
    else:
        dtype = np.dtype(given)
        found = TYPES["string"] if dtype.kind in "SUT" else BY_NUMPY_NAME.get(dtype.name)
    if found is None:
        raise InvalidArgument(f"elements of type {given} are not supported")
    return found
