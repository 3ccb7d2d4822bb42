"""Arrays over memory that another library owns: by its address, or through DLPack."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tachylite._arrays import Array
from tachylite._errors import InvalidArgument
from tachylite._types import TYPES, ElementType

DLPACK_CPU, DLPACK_VULKAN = 1, 7
DLPACK_UINT, DLPACK_BFLOAT = 1, 4

PACKED = {"i2", "u2", "i4", "u4", "f4e2m1", "f6e2m3", "f6e3m2"}
"""onnxruntime keeps several of these in a byte, and NumPy one."""


class Memory:
    """Describes writable memory to NumPy, and keeps its owner as long as any array views it."""

    def __init__(self, interface: dict[str, Any], address: int, owner: object) -> None:
        self.__array_interface__ = {**interface, "version": 3, "data": (address, False)}
        self.owner = owner


def check_layout(kind: ElementType) -> None:
    if kind.name in PACKED or kind.name == "string":
        raise InvalidArgument(f"raw memory cannot hold {kind.onnx_name}; use a NumPy array of it")


def array_at(address: int, kind: ElementType, shape: Sequence[int]) -> Array:
    """The caller answers for the memory, as in onnxruntime."""
    check_layout(kind)
    shape = tuple(map(int, shape))
    if math.prod(shape) == 0:
        return np.empty(shape, kind.dtype)
    if not address:
        raise InvalidArgument(f"the pointer to a tensor of shape {list(shape)} is null")
    interface = {"shape": shape, "typestr": f"|V{kind.dtype.itemsize}"}
    return np.asarray(Memory(interface, int(address), None)).view(kind.dtype)


class TensorHead(ctypes.Structure):
    """The first fields of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def head_of(capsule: object) -> TensorHead:
    return TensorHead.from_address(capsule_pointer(capsule, b"dltensor"))


class Producer:
    """NumPy takes a capsule only from an object that makes it."""

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: object) -> Any:  # noqa: ANN401
        return self.capsule


def from_dlpack(source: object) -> Array:
    """A writable view of a tensor or a capsule. NumPy knows `bfloat16` only as its bits."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    head = head_of(capsule)
    if head.device_type != DLPACK_CPU:
        raise InvalidArgument("only the host's memory can be shared: copy the tensor to the CPU")
    is_bfloat16 = head.type_code == DLPACK_BFLOAT
    if is_bfloat16:
        head.type_code = DLPACK_UINT
    # NumPy makes this read-only, as such a capsule cannot say. But only writable memory gives one.
    array = np.from_dlpack(Producer(capsule))
    interface = array.__array_interface__
    array = np.asarray(Memory(interface, interface["data"][0], array))
    return array.view(TYPES["bf16"].dtype) if is_bfloat16 else array


def to_dlpack(array: Array, **options: Any) -> object:  # noqa: ANN401
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = (array.copy() if options.get("copy") else array).view(np.uint16).__dlpack__()
    head_of(capsule).type_code = DLPACK_BFLOAT
    return capsule
