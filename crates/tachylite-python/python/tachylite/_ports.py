"""What a model says about its inputs, its outputs and itself."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tachylite import _native
from tachylite._types import TYPES

Shape = list[int | str | None]


class NodeArg:
    """An input or output. Its type is text, such as `tensor(float)`."""

    def __init__(self, name: str, type: str, shape: Shape | Callable[[], Shape]) -> None:
        self.name, self.type, self._shape = name, type, shape

    @property
    def shape(self) -> Shape:
        """Inferring the outputs' shapes takes time, and most programs only ask for their names."""
        if callable(self._shape):
            self._shape = self._shape()
        return list(self._shape)

    def __reduce__(self) -> tuple[object, ...]:
        return NodeArg, (self.name, self.type, self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeArg) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def shape_of(port: _native.Port) -> Shape:
    """Only a tensor has one."""
    return port.shape if all(word == "optional" for word, _ in port.containers) else []


def describe(port: _native.Port, infer: Callable[[], Shape] | None = None) -> NodeArg:
    text = f"tensor({TYPES[port.dtype].onnx_name if port.dtype else 'undefined'})"
    for word, keys in reversed(port.containers):
        text = f"{word}({TYPES[keys].onnx_name},{text})" if keys else f"{word}({text})"
    return NodeArg(port.name, text, infer or shape_of(port))


def describe_outputs(session: _native.Session) -> list[NodeArg]:
    inferred = functools.cache(session.inferred_outputs)

    def shape(position: int) -> Shape:
        return shape_of(inferred()[position])

    outputs = enumerate(session.outputs())
    return [describe(port, functools.partial(shape, position)) for position, port in outputs]


@dataclass
class ModelMetadata:
    """The descriptive fields of an ONNX file."""

    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]
