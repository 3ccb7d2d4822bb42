"""Sessions."""

import copy
import os
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from tachylite import _native
from tachylite._arrays import TYPES, Buffer, from_value, to_tensor, to_value
from tachylite._settings import (
    GraphOptimizationLevel,
    Provider,
    RunOptions,
    SessionOptions,
    Settings,
    cancellation_of,
    provider_of,
    targets_for,
)
from tachylite._state import State, named_tensors

Feed = Mapping[str, object]

Source = bytes | str | tuple[str, int]
"""A model's contents, its path, or its path and the digest of what its files must hold."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output as the model declares it."""

    name: str
    type: str
    """Such as `tensor(float)`."""
    shape: list[int | str | None]


def describe(port: _native.Port) -> NodeArg:
    kind = f"tensor({TYPES[port.dtype][1] if port.dtype else 'undefined'})"
    kind = f"seq({kind})" if port.is_sequence else kind
    return NodeArg(port.name, f"optional({kind})" if port.is_optional else kind, port.shape)


def in_order(feed: Feed, session: _native.Session) -> list["_native.Value"]:
    ports = session.inputs()
    missing = [port.name for port in ports if port.name not in feed and not port.is_optional]
    if missing:
        raise _native.InvalidInput(f"the inputs {missing} are missing")
    return [to_value(feed.get(port.name), port) for port in ports]


class InferenceSession:
    """A model, compiled for its targets as shapes come. Threads may share it; it can be pickled.

    A saved model brings its own settings, and those that are given here replace them.

    Args:
        path_or_bytes: an ONNX file or a saved model, or its contents.
        sess_options: threads, optimisation and fixed dimensions, as onnxruntime takes them.
        providers: the CPU if `CPUExecutionProvider` comes first, or else the best device.
        provider_options: ignored.
        targets: instead of providers, `"gpu,cpu"` or `["gpu", "cpu"]`, say. Each must be there.
        precision: `"f32"`, `"f16"`, `"bf16"`, `"int8"` or `"int4"`, instead of the model's own.
        keep_precision: the names of nodes that stay in the model's own types.
        calibration: typical feeds, with which `"int8"` quantises activations as well as weights.
        offload_copy: with `False`, a GPU takes and gives `Buffer`s instead of arrays.
        weight_budget: the most bytes of weights that each GPU may hold.
        pin_nodes: for names of nodes, the position in `targets` to run them on.
        pin_operators: the same for types of operators.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
        *,
        targets: str | Sequence[str] | None = None,
        precision: str | None = None,
        keep_precision: Sequence[str] = (),
        calibration: Iterable[Feed] | None = None,
        offload_copy: bool | None = None,
        weight_budget: int | None = None,
        pin_nodes: Mapping[str, int] | None = None,
        pin_operators: Mapping[str, int] | None = None,
    ) -> None:
        if targets is not None and providers:
            raise _native.InvalidInput("give providers or targets, not both")
        if targets is None:
            targets = targets_for(providers)
        elif not isinstance(targets, str):
            targets = ",".join(targets)
        options = sess_options or SessionOptions()
        settings = Settings(
            targets=targets,
            precision=precision,
            keep_precision=copy.copy(keep_precision),
            threads=options.intra_op_num_threads,
            optimize=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            offload_copy=offload_copy,
            weight_budget=weight_budget,
            dims=dict(options._dims),
            pin_nodes=dict(pin_nodes or {}),
            pin_operators=dict(pin_operators or {}),
        )
        # A pickle may be opened in another folder.
        source = path_or_bytes
        self._source: Source = source if isinstance(source, bytes) else str(Path(source).absolute())
        self._settings = settings
        session = _native.Session(self._source, settings)
        if calibration is not None:
            session = session.calibrated([in_order(feed, session) for feed in calibration])
        self._adopt(session, is_calibrated=calibration is not None)

    def __getstate__(self) -> tuple[Source, Settings]:
        if self._is_calibrated or self._session.files_have_changed():
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder) / "model.tachy"
                self.save(file)
                return file.read_bytes(), self._settings
        if isinstance(self._source, str) and (digest := self._session.digest()) is not None:
            self._source = self._source, digest
        return self._source, self._settings

    def __setstate__(self, state: tuple[Source, Settings]) -> None:
        self._source, self._settings = state
        self._adopt(_native.Session(*state), is_calibrated=False)

    def _adopt(self, session: _native.Session, *, is_calibrated: bool) -> None:
        self._session = session
        # Then the source alone does not give the same session again.
        self._is_calibrated = is_calibrated
        self._inputs = {port.name for port in self._session.inputs()}
        self._outputs = [port.name for port in self._session.outputs()]
        # One for each set of initializers that runs have overridden.
        self._variants = {frozenset[str](): self._session}
        self._process = os.getpid()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all. Sequences are lists, and empty optionals are `None`.

        Inputs are read where they are, so they must not be written until this returns.
        Ctrl-C stops the run, and the session can be used again.
        """
        self._survive_fork()
        for name in output_names or ():
            if name not in self._outputs:
                raise _native.InvalidInput(f"no output {name!r}: the model has {self._outputs}")
        session = self._variant(frozenset(input_feed.keys() - self._inputs))
        inputs = in_order(input_feed, session)
        is_main_thread = threading.get_ident() == threading.main_thread().ident
        values = session.run(inputs, cancellation_of(run_options), is_main_thread)
        outputs = dict(zip(self._outputs, values, strict=True))
        return [from_value(outputs[name]) for name in output_names or self._outputs]

    def cache_pairs(self) -> list[tuple[str, str]]:
        """The names of each output and input that make up a language model's KV cache."""
        return self._session.cache_pairs()

    def new_state(self, pairs: Iterable[tuple[str, str]] | None = None) -> State:
        """An empty state, from (output, input) pairs of names. The default is `cache_pairs()`."""
        self._survive_fork()
        return State(self._session, self.cache_pairs() if pairs is None else list(pairs))

    def run_with_state(self, state: State, input_feed: Feed) -> dict[str, Any]:
        """Runs on a state and the other inputs. Returns the outputs that the state does not keep.

        A run that fails leaves the state as it was. Ctrl-C waits for the run to end.
        """
        outputs = state._checked.run(self._session, named_tensors(input_feed, self._session))
        return {name: from_value(value) for name, value in outputs}

    def _survive_fork(self) -> None:
        """A forked process has none of its parent's threads, so it compiles the model again."""
        if self._process != os.getpid():
            self._adopt(self._session.reopened(), is_calibrated=self._is_calibrated)

    def _variant(self, overridden: frozenset[str]) -> _native.Session:
        if overridden not in self._variants:
            unknown = sorted(overridden - {port.name for port in self._session.defaults()})
            if unknown:
                raise _native.InvalidInput(
                    f"no inputs {unknown}: the model has {sorted(self._inputs)}"
                )
            self._variants[overridden] = self._session.without_defaults(sorted(overridden))
        return self._variants[overridden]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no initializer."""
        return [describe(port) for port in self._session.inputs()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a run may leave out."""
        return [describe(port) for port in self._session.defaults()]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order that `run` gives them."""
        return [describe(port) for port in self._session.outputs()]

    def get_providers(self) -> list[str]:
        """The kinds of device that are in use."""
        return list(dict.fromkeys(map(provider_of, self.targets)))

    @property
    def targets(self) -> list[str]:
        """The targets that are in use, such as `["gpu:0", "cpu"]`."""
        return self._session.targets()

    def plans(self) -> list[str]:
        """Each plan compiled so far: its regions, why each is on its target, and its IR."""
        return [plan for session in list(self._variants.values()) for plan in session.plans()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model with its settings and plans as one file, which opens on any machine."""
        self._session.save(os.fspath(path))

    def upload(self, array: ArrayLike, target_id: int = 0) -> Buffer:
        """Copies an array to the device of one of the targets."""
        self._survive_fork()
        return Buffer(self._session.upload(target_id, to_tensor(array)))
