"""Element types as onnxruntime, ONNX, NumPy and PyTorch name them, for binding tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from tachylite import InferenceSession, NodeArg
from tachylite._types import TYPES, ElementType


def element_type(ort_type: str) -> ElementType:
    for known in TYPES.values():
        if ort_type == f"tensor({known.onnx_name})":
            return known
    raise ValueError(f"{ort_type} is not a type of tensor")


def type_of(ports: list[NodeArg], name: str) -> str:
    for port in ports:
        if port.name == name:
            return port.type
    raise ValueError(f"there is no {name!r} among {[port.name for port in ports]}")


def port_types(session: InferenceSession) -> list[tuple[str, ElementType]]:
    ports = session.get_inputs() + session.get_outputs()
    return [(port.name, element_type(port.type)) for port in ports]


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return type_of(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return element_type(ort_type).dtype.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> torch.dtype:
        return TypeHelper.numpy_type_to_torch_type(element_type(ort_type).dtype)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return element_type(ort_type).onnx_number

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: DTypeLike) -> torch.dtype:
        found = getattr(torch, np.dtype(numpy_type).name, None)
        if not isinstance(found, torch.dtype):
            raise ValueError(f"PyTorch has no {np.dtype(numpy_type)}")
        return found

    @staticmethod
    def torch_type_to_numpy_type(torch_type: torch.dtype) -> type:
        for known in TYPES.values():
            if str(torch_type) == f"torch.{known.numpy_name}":
                return known.dtype.type
        raise ValueError(f"NumPy has no {torch_type}")

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {name: kind.onnx_number for name, kind in port_types(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {name: kind.dtype.type for name, kind in port_types(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, torch.dtype]:
        convert = TypeHelper.numpy_type_to_torch_type
        return {name: convert(kind.dtype) for name, kind in port_types(ort_session)}
