"""Custom operators that are functions over NumPy's arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tachylite import _native
from tachylite._arrays import from_value, to_tensor
from tachylite._types import TYPES, TypeLike, element_type


@dataclass(frozen=True)
class Function:
    """What the native module calls for each node."""

    key: tuple[str, str]
    function: Callable[..., Any]
    output_types: list[str] | None

    def __call__(
        self,
        inputs: Sequence[_native.Tensor | None],
        attributes: Mapping[str, Any],
        output_types: Sequence[str],
    ) -> list[_native.Tensor]:
        keywords = {name: from_value(value) for name, value in attributes.items()}
        results = self.function(*map(from_value, inputs), **keywords)
        outputs = results if isinstance(results, tuple) else (results,)
        if len(outputs) != len(output_types):
            raise ValueError(f"{len(outputs)} outputs were returned, not {len(output_types)}")
        return list(map(converted, outputs, output_types))


def converted(output: ArrayLike | None, type_name: str) -> _native.Tensor:
    """A number may change its width, as NumPy's arithmetic widens it, but not its kind."""
    array, wanted = np.asarray(output), TYPES[type_name].dtype
    if output is None or (array.size and kind_of(array.dtype) != kind_of(wanted)):
        given = output if output is None else array.dtype
        raise TypeError(f"an output is {given}, not {type_name}; output_types can say otherwise")
    return to_tensor(array.astype(wanted, copy=False))


def kind_of(dtype: np.dtype[Any]) -> str:
    return {"u": "i", "V": "f", "S": "O", "U": "O", "T": "O"}.get(dtype.kind, dtype.kind)


REGISTERED: dict[tuple[str, str], Function] = {}


def register_operator(
    domain: str,
    name: str,
    function: Callable[..., Any],
    output_types: Sequence[TypeLike] | None = None,
) -> None:
    """Has a function compute an operator, in every session that is made from now on.

    Args:
        domain: the operator's domain.
        name: the operator's name.
        function: takes a node's inputs as read-only arrays, with `None` for one that is left out,
            and its attributes as keywords. It returns an array of any shape, or a tuple of them.
        output_types: the type of each output. By default it is the one that the model declares, or
            else that of the first input.
    """
    names = None if output_types is None else [element_type(it).name for it in output_types]
    REGISTERED[domain, name] = Function((domain, name), function, names)
