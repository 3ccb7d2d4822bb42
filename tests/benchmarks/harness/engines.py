"""The engines that a benchmark runs, behind one interface.

Every engine runs in a process of its own, so that one that crashes or hangs costs its own results
and no others.
"""

import json
import multiprocessing
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerContext, SpawnContext
from pathlib import Path
from typing import Any, Protocol, TypeVar

import onnx

from benchmarks.harness import processor
from testdata.data_sets import Array, Arrays, DataSet

WARM_UP_SECONDS = 0.4
"""A GPU that was idle runs at up to half speed until it has been busy for about this long."""

FEWEST_ITERATIONS = 5
"""As in `tachylite perf`."""

Answer = TypeVar("Answer")

Timing = dict[str, Any]
"""What an engine reports about one round: at least `median_ms`."""


@dataclass(frozen=True)
class Startup:
    """What it takes a new process to get from a file to a first result."""

    seconds: float
    peak_bytes: int | None
    """Resident memory. A peer's is counted from where Python and its imports had left it."""


class EngineError(Exception):
    """An engine is missing, failed, or did not answer in time."""


class Engine(Protocol):
    def outputs(self, data_set: DataSet) -> list[Array]:
        """Runs the model once."""

    def time(self, data_set: DataSet, seconds: float) -> Timing:
        """Warms up, then runs the model again and again for about `seconds`."""

    def start(self, data_set: DataSet, caches: Path) -> Startup:
        """Runs the model once in a new process, with its and its driver's caches in `caches`."""


def cache_variables(folder: Path) -> dict[str, str]:
    names = ("XDG_CACHE_HOME", "MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH")
    return dict.fromkeys(names, str(folder))


def call(command: list[str], timeout: float, variables: dict[str, str] | None = None) -> str:
    """The standard output of a command that has to succeed."""
    env = os.environ | (variables or {})
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout, env=env
        )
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

    def time(self, data_set: DataSet, seconds: float, *extra: str) -> Timing:
        copy = "on" if self.offload_copy else "off"
        pace = (f"--warm-up={min(WARM_UP_SECONDS, seconds)}", f"--seconds={seconds}")
        timing: Timing = json.loads(
            self._call("perf", data_set, "--json", f"--offload-copy={copy}", *pace, *extra)
        )
        return timing

    def start(self, data_set: DataSet, caches: Path) -> Startup:
        once = ("--json", "--warm-up=0", "--iterations=1")
        report = json.loads(self._call("perf", data_set, *once, caches=caches))
        milliseconds = report["load_ms"] + report["compile_ms"] + report["first_run_ms"]
        return Startup(milliseconds / 1e3, report["peak_memory_bytes"])

    def _call(self, verb: str, data_set: DataSet, *extra: str, caches: Path | None = None) -> str:
        inputs = [f"--input={file}" for file in data_set.files("input")]
        pinned = self.sizes(data_set) if self.pin else {}
        dims = [f"--dim={name}={size}" for name, size in pinned.items()]
        command = [str(self.binary), verb, str(self.model), *self.options, *inputs, *dims, *extra]
        return call(command, self.timeout, cache_variables(caches) if caches else None)

    def sizes(self, data_set: DataSet) -> dict[str, int]:
        """What a data set makes of the model's named dimensions."""
        arrays = data_set.read("input")
        return {
            dim.dim_param: size
            for entry in onnx.load(self.model, load_external_data=False).graph.input
            for dim, size in zip(
                entry.type.tensor_type.shape.dim, arrays[entry.name].shape, strict=True
            )
            if dim.dim_param
        }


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


def memory(field: str) -> int | None:
    """A figure that Linux keeps of this process, in bytes."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


class Host:
    """A peer as an `Engine`, in the process that it runs in."""

    def __init__(self, load: Callable[[], Peer]) -> None:
        self.peer = cache(load)
        self.bound = cache(lambda data_set: self.peer().bind(data_set.read("input")))

    def outputs(self, data_set: DataSet) -> list[Array]:
        return self.bound(data_set).outputs()

    def time(self, data_set: DataSet, seconds: float) -> Timing:
        step = self.bound(data_set).step
        latencies(step, WARM_UP_SECONDS, 1)
        samples = latencies(step, seconds, FEWEST_ITERATIONS)
        return {"median_ms": statistics.median(samples), "engine": self.peer().description}

    def start(self, data_set: DataSet, caches: Path) -> Startup:
        os.environ.update(cache_variables(caches))
        before, started = memory("VmRSS"), time.perf_counter()
        self.bound(data_set).step()
        seconds, peak = time.perf_counter() - started, memory("VmHWM")
        return Startup(seconds, peak - before if peak and before else None)


def load_without_avx512(load: Callable[[], Peer]) -> Peer:
    processor.require_avx2()
    return load()


def serve(connection: Connection, load: Callable[[], Peer]) -> None:
    """Answers each call of a `Host`'s method with its result or an `EngineError`."""
    host = Host(load)
    with suppress(EOFError):
        while True:
            method, *arguments = connection.recv()
            try:
                connection.send(method(host, *arguments))
            except Exception as error:
                connection.send(EngineError(f"{type(error).__name__}: {str(error)[:600]}"))


class Isolated:
    """A peer in a child process, which is idle between turns."""

    def __init__(self, load: Callable[[], Peer], timeout: float, avx2: bool = False) -> None:
        """With `avx2`, the peer sees a processor that has nothing wider."""
        context: SpawnContext | ForkServerContext = multiprocessing.get_context("spawn")
        if avx2:
            # A fork server runs this before the script's imports look at the processor.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["benchmarks.harness.avx2_only"])
        self.load = load
        self.timeout = timeout
        self.avx2 = avx2
        self.connection, theirs = context.Pipe()
        loading = partial(load_without_avx512, load) if avx2 else load
        self.process = context.Process(target=serve, args=(theirs, loading), daemon=True)
        self.process.start()
        theirs.close()

    def outputs(self, data_set: DataSet) -> list[Array]:
        return self._ask(Host.outputs, data_set)

    def time(self, data_set: DataSet, seconds: float) -> Timing:
        return self._ask(Host.time, data_set, seconds)

    def start(self, data_set: DataSet, caches: Path) -> Startup:
        fresh = Isolated(self.load, self.timeout, self.avx2)
        try:
            startup = fresh._ask(Host.start, data_set, caches)
            # A driver writes its cache when the process ends in good order.
            fresh.connection.close()
            fresh.process.join(10)
            return startup
        finally:
            fresh.process.kill()

    def _ask(self, method: Callable[..., Answer], *arguments: object) -> Answer:
        try:
            self.connection.send((method, *arguments))
            if not self.connection.poll(self.timeout):
                self.process.kill()
                raise EngineError(f"no answer in {self.timeout:.0f} s")
            answer: Answer | EngineError = self.connection.recv()
        except (EOFError, OSError) as error:
            self.process.join(1)
            raise EngineError(f"its process ended with {self.process.exitcode}") from error
        if isinstance(answer, EngineError):
            raise answer
        return answer
