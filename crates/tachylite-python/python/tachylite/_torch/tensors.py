"""PyTorch's tensors as arrays, through DLPack, and a way to tell that one has changed."""

from weakref import WeakKeyDictionary

import torch

from tachylite import _memory
from tachylite._arrays import Array, to_tensor
from tachylite._errors import Unsupported

DIGESTS = WeakKeyDictionary[torch.UntypedStorage, int]()
"""What each storage held when it was last marked as copy-on-write."""


def to_array(tensor: torch.Tensor) -> Array:
    """A view. Complex numbers get a last axis of two, as in PyTorch's ONNX."""
    if not tensor.is_cpu:
        raise Unsupported(f"tensors must be on the CPU, not {tensor.device}, whatever the targets")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return _memory.from_dlpack(torch.view_as_real(tensor) if tensor.is_complex() else tensor)


def from_array(array: Array, example: torch.Tensor) -> torch.Tensor:
    """A view of a result."""
    tensor = torch.from_dlpack(_memory.to_dlpack(array))
    return (torch.view_as_complex(tensor) if example.is_complex() else tensor).to(example.dtype)


def digest(tensor: torch.Tensor) -> int:
    return to_tensor(to_array(tensor)).digest()


def mark(tensor: torch.Tensor) -> bool:
    """Marks a storage as copy-on-write. With no other owner, a write then only clears the mark."""
    storage = tensor.untyped_storage()
    # NumPy and other processes write without PyTorch's knowing.
    if storage.resizable() and not storage.is_shared():
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            return False
        return True
    return False


def fingerprint(tensor: torch.Tensor) -> object:
    """Differs if the elements do. They are read only if they may have been written since last time.

    A version counter would miss writes through `tensor.data`.
    """
    storage = tensor.untyped_storage()
    if not (torch._C._is_cow_tensor(tensor) and storage in DIGESTS):
        if not mark(tensor):
            return digest(tensor), tensor.shape
        DIGESTS[storage] = digest(torch.empty(0, dtype=torch.uint8).set_(storage))
        # Sharing the memory has cleared the mark.
        mark(tensor)
    return DIGESTS[storage], tensor.storage_offset(), tensor.shape, tensor.stride()
