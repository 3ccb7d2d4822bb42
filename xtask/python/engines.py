"""The engines that a benchmark runs, behind one interface.

Every engine runs in a process of its own, so that one that crashes or hangs costs its own results
and no others.
"""

import json
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import onnx

from data_sets import Array, Arrays, DataSet

WARM_UP_SECONDS = 0.4
"""A GPU that was idle runs at up to half speed until it has been busy for about this long."""

FEWEST_ITERATIONS = 5
"""As in `tachylite perf`."""

Timing = dict[str, Any]
"""What an engine reports about one round: at least `median_ms`."""


class EngineError(Exception):
    """An engine is missing, failed, or did not answer in time."""


class Engine(Protocol):
    def outputs(self, data_set: DataSet) -> list[Array]:
        """Runs the model once."""

    def time(self, data_set: DataSet, seconds: float) -> Timing:
        """Warms up, then runs the model again and again for about `seconds`."""


def call(command: list[str], timeout: float) -> str:
    """The standard output of a command that has to succeed."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise EngineError(str(error)) from error
    if result.returncode != 0:
        raise EngineError(f"exit {result.returncode}: {result.stderr.strip()[-600:]}")
    return result.stdout


@dataclass(frozen=True)
class Tachylite:
    """The `tachylite` command, with one choice of target and precision."""

    binary: Path
    model: Path
    options: tuple[str, ...]
    offload_copy: bool
    pin: bool
    timeout: float

    def outputs(self, data_set: DataSet) -> list[Array]:
        with tempfile.TemporaryDirectory() as folder:
            self._call("run", data_set, "--output-dir", folder, "--output-format", "pb")
            tensors = (onnx.load_tensor(file) for file in DataSet(Path(folder)).files("output"))
            return [onnx.numpy_helper.to_array(tensor) for tensor in tensors]

    def time(self, data_set: DataSet, seconds: float) -> Timing:
        copy = "on" if self.offload_copy else "off"
        pace = (f"--warm-up={WARM_UP_SECONDS}", f"--seconds={seconds}")
        timing: Timing = json.loads(
            self._call("perf", data_set, "--json", f"--offload-copy={copy}", *pace)
        )
        return timing

    def _call(self, verb: str, data_set: DataSet, *extra: str) -> str:
        inputs = [f"--input={file}" for file in data_set.files("input")]
        dims = self._dims(data_set) if self.pin else []
        command = [str(self.binary), verb, str(self.model), *self.options, *inputs, *dims, *extra]
        return call(command, self.timeout)

    def _dims(self, data_set: DataSet) -> list[str]:
        arrays = data_set.read("input")
        sizes = {
            dim.dim_param: size
            for entry in onnx.load(self.model, load_external_data=False).graph.input
            for dim, size in zip(
                entry.type.tensor_type.shape.dim, arrays[entry.name].shape, strict=True
            )
            if dim.dim_param
        }
        return [f"--dim={name}={size}" for name, size in sizes.items()]


@dataclass(frozen=True)
class Bound:
    """A peer with its inputs in place."""

    step: Callable[[], object]
    """What is timed: one run, waited for."""
    outputs: Callable[[], list[Array]]


class Peer(Protocol):
    """Another project's engine, with a model loaded."""

    @property
    def description(self) -> str: ...

    def bind(self, inputs: Arrays) -> Bound: ...


def latencies(step: Callable[[], object], seconds: float, fewest: int) -> list[float]:
    """The milliseconds that each call takes, over at least `seconds` and `fewest` calls."""
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(samples) < fewest:
        step()
        samples.append((time.perf_counter() - start) * 1e3)
    return samples


def serve(connection: Connection, load: Callable[[], Peer]) -> None:
    """Answers each `(data set, seconds or None)` with a timing, outputs or an `EngineError`."""
    peer: Peer | None = None
    bound: dict[DataSet, Bound] = {}
    while True:
        data_set, seconds = connection.recv()
        try:
            peer = peer or load()
            if data_set not in bound:
                bound[data_set] = peer.bind(data_set.read("input"))
            if seconds is None:
                connection.send(bound[data_set].outputs())
                continue
            latencies(bound[data_set].step, WARM_UP_SECONDS, 1)
            samples = latencies(bound[data_set].step, seconds, FEWEST_ITERATIONS)
            connection.send({"median_ms": statistics.median(samples), "engine": peer.description})
        except Exception as error:
            connection.send(EngineError(f"{type(error).__name__}: {str(error)[:600]}"))


class Isolated:
    """A peer in a child process that lives, idle between rounds, until this one ends."""

    def __init__(self, load: Callable[[], Peer], timeout: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.timeout = timeout
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, load), daemon=True)
        self.process.start()
        theirs.close()

    def outputs(self, data_set: DataSet) -> list[Array]:
        arrays: list[Array] = self._ask(data_set, None)
        return arrays

    def time(self, data_set: DataSet, seconds: float) -> Timing:
        timing: Timing = self._ask(data_set, seconds)
        return timing

    def _ask(self, data_set: DataSet, seconds: float | None) -> Any:  # noqa: ANN401
        try:
            self.connection.send((data_set, seconds))
            if not self.connection.poll(self.timeout):
                self.process.kill()
                raise EngineError(f"no answer in {self.timeout:.0f} s")
            answer = self.connection.recv()
        except (EOFError, OSError) as error:
            self.process.join(1)
            raise EngineError(f"its process ended with {self.process.exitcode}") from error
        if isinstance(answer, EngineError):
            raise answer
        return answer
