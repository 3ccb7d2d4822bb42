"""`OrtValue`: a value on the host or on a GPU."""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tachylite import _errors, _memory
from tachylite._arrays import Array, Buffer, Holder, to_tensor
from tachylite._devices import OrtDevice, OrtMemoryInfo
from tachylite._errors import InvalidArgument
from tachylite._types import TypeLike
from tachylite._types import element_type as element_type_of

HOST = OrtDevice("cpu", 0)

BY_HANDLE = weakref.WeakValueDictionary[int, "OrtValue"]()
"""Vulkan's buffers have no addresses, so `data_ptr` gives handles, which only a binding takes."""

# These are outside any process's address space, and too far apart for an offset to reach another.
HANDLES = itertools.count(1 << 62, 1 << 36)


class OrtValue(Holder):
    """A tensor, a sequence, a map or nothing. A tensor on the host shares its memory with NumPy."""

    def __init__(self, held: object, numpy_obj: object = None, *, device: OrtDevice = HOST) -> None:
        # onnxruntime's class is made from the one in `capi`, which is this one here.
        if isinstance(held, OrtValue):
            held, device = held._held, held._device
        # A buffer is never written to, but replaced. So values may share one.
        self._held = held
        is_on_gpu = isinstance(held, Buffer)
        self._device: OrtDevice = (
            (OrtDevice("gpu", 0) if device == HOST else device) if is_on_gpu else HOST
        )
        self._handle = 0

    @classmethod
    def _on(cls, array: Array, device: OrtDevice) -> Self:
        if device._name == "cpu":
            element_type_of(array.dtype)
            return cls(np.require(array, requirements=["C", "E"]))
        return cls(Buffer(to_tensor(array).upload(device._id)), device=device)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Shares a contiguous array's memory on the CPU, and copies it to a GPU."""
        return cls._on(np.asarray(numpy_obj), OrtDevice.make(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> Self:
        """Reads an array's bits as another type of the same size."""
        kind = element_type_of(onnx_element_type)
        if data.dtype != kind.dtype:
            _memory.check_layout(kind)
        if data.itemsize != kind.dtype.itemsize:
            raise InvalidArgument(f"{data.dtype} and {kind.onnx_name} differ in size")
        return cls._on(data.view(kind.dtype), HOST)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: TypeLike,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        """A tensor of zeros. The type is NumPy's, or ONNX's number."""
        device = memory_info._device if memory_info else OrtDevice.make(device_type, device_id)
        return cls._on(np.zeros(shape, element_type_of(element_type).dtype), device)

    @classmethod
    def from_dlpack(cls, data: object, is_bool_tensor: bool = False) -> Self:
        """Shares the memory of a contiguous tensor on the CPU, or of a capsule."""
        array = _memory.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise InvalidArgument("only a contiguous tensor can be shared")
        return cls._on(array.view(np.bool_) if is_bool_tensor else array, HOST)

    def __dlpack__(self, **options: object) -> Any:  # noqa: ANN401
        if isinstance(self._held, Buffer):
            raise BufferError("a Vulkan buffer cannot be shared; numpy() copies it to the host")
        return _memory.to_dlpack(self.numpy(), **options)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        is_on_gpu = isinstance(self._held, Buffer)
        return _memory.DLPACK_VULKAN if is_on_gpu else _memory.DLPACK_CPU, self._device._id

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False and isinstance(self._held, Buffer):
            raise ValueError("a value on a GPU has to be copied")
        array = self.numpy()
        return np.asarray(array, dtype) if copy is None else np.array(array, dtype, copy=copy)

    @property
    def _ortvalue(self) -> Self:
        """onnxruntime wraps a compiled class, which some programs reach for."""
        return self

    @property
    def _tensor(self) -> Array | Buffer:
        if not isinstance(self._held, np.ndarray | Buffer):
            raise InvalidArgument("the value is not a tensor")
        return self._held

    def numpy(self) -> Array:
        """A view of a tensor on the host, or a copy of one on a GPU."""
        tensor = self._tensor
        return tensor.numpy() if isinstance(tensor, Buffer) else tensor.view()

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Replaces the elements with as many of the same type."""
        old, new = self._tensor, data._tensor if isinstance(data, OrtValue) else data
        if new.dtype != old.dtype or math.prod(new.shape) != math.prod(old.shape):
            raise InvalidArgument(f"{describe(new)} does not fit a value of {describe(old)}")
        if isinstance(old, Buffer) and isinstance(new, Buffer) and new.shape == old.shape:
            self._held = new
            return
        array = (new.numpy() if isinstance(new, Buffer) else new).reshape(old.shape)
        if isinstance(old, Buffer):
            self._held = self._on(array, self._device)._held
        else:
            old[...] = array

    def data_ptr(self) -> int:
        """The address of a tensor on the host. For one on a GPU, a handle that a binding takes."""
        tensor = self._tensor
        if not isinstance(tensor, Buffer):
            return tensor.ctypes.data
        if not self._handle:
            self._handle = next(HANDLES)
            BY_HANDLE[self._handle] = self
        return self._handle

    def device_name(self) -> str:
        """`cpu`, or the name under which the GPU was asked for."""
        return self._device._name

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        """Such as `tensor(float)`."""
        return type_text(self._held)

    def element_type(self) -> int:
        """ONNX's number for the type of a tensor, or of those in a sequence."""
        tensor = OrtValue(self._held[0]) if self.is_tensor_sequence() and self._held else self
        return element_type_of(tensor._tensor.dtype).onnx_number

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._tensor.shape) * self._tensor.dtype.itemsize

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return isinstance(self._held, np.ndarray | Buffer)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._held, list) and not any(type(it) is dict for it in self._held)


class SparseTensor:
    """No value is one. The class is for programs that name it in annotations or `isinstance`."""

    def __init__(self, *arguments: object) -> None:
        raise _errors.NotImplemented("sparse tensors are not supported as inputs or outputs")


def describe(tensor: Array | Buffer) -> str:
    return f"{tensor.dtype}{list(tensor.shape)}"


def type_text(held: object) -> str:
    match held:
        case np.ndarray() | Buffer():
            return f"tensor({element_type_of(held.dtype).onnx_name})"
        case [first, *_]:
            return f"seq({type_text(first)})"
        case dict() if held:
            names = {int: "int64", float: "float", str: "string"}
            key, value = (names[type(part)] for part in next(iter(held.items())))
            return f"map({key},tensor({value}))"
    raise InvalidArgument("the value is empty, and has no type")


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each tensor into its counterpart, on any device."""
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
