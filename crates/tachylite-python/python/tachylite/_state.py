"""State that is carried from one run to the next."""

import os
from collections.abc import Mapping

from tachylite import _native
from tachylite._arrays import Array, to_array, to_tensor
from tachylite._errors import Error


def check_process(owner: int) -> None:
    """A forked process has none of the threads and devices that its parent's sessions run on."""
    if owner != os.getpid():
        raise Error("this belongs to the process that made it; make another after a fork")


def named_tensors(
    feed: Mapping[str, object], session: _native.Session
) -> dict[str, _native.Tensor]:
    declared = {port.name: port.dtype for port in session.inputs()}
    return {name: to_tensor(value, declared.get(name)) for name, value in feed.items()}


class State:
    """Outputs of a model that are inputs of its next run, such as a KV cache.

    `InferenceSession.new_state` makes one, and `run_with_state` advances it. Its tensors stay on
    their devices. One thread may use it at a time.
    """

    def __init__(self, session: _native.Session, pairs: list[tuple[str, str]]) -> None:
        self._session, self._process = session, os.getpid()
        self._state = _native.State(session, pairs)

    @property
    def _checked(self) -> _native.State:
        check_process(self._process)
        return self._state

    @property
    def names(self) -> list[str]:
        """The inputs that the state supplies."""
        return self._checked.names()

    def reset(self) -> None:
        """Empties the state, but keeps the memory of the tensors that grow."""
        self._checked.reset()

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` positions. Every tensor must have a growing axis."""
        self._checked.truncate(length)

    def get(self, name: str) -> Array | None:
        """A copy of what the next run will get for an input, or `None` before any run."""
        tensor = self._checked.get(name)
        return None if tensor is None else to_array(tensor)

    def set(self, name: str, value: object) -> None:
        """Replaces what the next run will get for an input with a copy of `value`."""
        self._checked.set(name, named_tensors({name: value}, self._session)[name])
