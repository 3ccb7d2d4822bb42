"""Timing in rounds, in each of which every engine takes a turn on the same workload."""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.harness import processor, results
from benchmarks.harness.engines import Engine, EngineError, Isolated, Peer, call
from benchmarks.harness.results import Check, Comparison, Timings
from testdata.data_sets import DataSet

STARTED = time.perf_counter()


def progress(message: str) -> None:
    print(f"[{time.perf_counter() - STARTED:4.0f} s] {message}", file=sys.stderr, flush=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that say what is timed for how long."""
    add = parser.add_argument
    add("--tachylite", type=Path, required=True, help="the tachylite command, built for release")
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=1.0, help="the length of one engine's turn")
    add("--threads", type=int, default=usable_cores(), help="for both sides on the CPU")
    add("--avx2", action="store_true", help="hide AVX-512 from both sides")
    add("--timeout", type=float, default=300, help="seconds until a silent engine is given up")
    add("--json", type=Path, help="write every measurement here, times per kernel included")


def cpu_options(arguments: argparse.Namespace) -> tuple[str, ...]:
    """What tells the `tachylite` command of the CPU that a benchmark is to use."""
    return f"--threads={arguments.threads}", *["--instruction-set=avx2"] * arguments.avx2


def isolated(load: Callable[[], Peer], arguments: argparse.Namespace) -> Engine:
    return Isolated(load, arguments.timeout, arguments.avx2)


class Machine:
    """The devices that Tachylite finds."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.devices = json.loads(
            call([str(arguments.tachylite), "devices", "--json"], arguments.timeout)
        )

    def has_gpu(self) -> bool:
        return any(not gpu["software"] for gpu in self.devices["gpus"])

    def limits(self) -> processor.Limits:
        """Of the CPU, with the threads and instructions that the benchmark uses."""
        widest = self.devices["cpu"]["instruction_set"]
        return processor.limits("avx2" if self.arguments.avx2 else widest, self.arguments.threads)

    def notes(self) -> list[str]:
        cpu = f"Tachylite on {self.devices['cpu']['name']}, {' '.join(cpu_options(self.arguments))}"
        gpus = (f"Vulkan device {gpu['index']}: {gpu['name']}" for gpu in self.devices["gpus"])
        return [cpu, *gpus]

    def save(self, **findings: object) -> None:
        """Writes what is known so far, so that a run that is cut short still leaves it."""
        if self.arguments.json:
            record = {"arguments": vars(self.arguments), "devices": self.devices, **findings}
            self.arguments.json.write_text(json.dumps(finite(record), indent=1, default=str))


def finite(value: Any) -> Any:  # noqa: ANN401
    """The same data with null for infinity, which JSON lacks."""
    match value:
        case dict():
            return {key: finite(entry) for key, entry in value.items()}
        case list():
            return [finite(entry) for entry in value]
        case float() if math.isinf(value):
            return None
    return value


def check(subject: str, title: str, precision: str, engine: Engine, data_set: DataSet) -> Check:
    """Compares an engine's outputs with those of the data set."""
    first_input = next(iter(data_set.read("input").values()))
    found = Check(subject, title, precision, "x".join(map(str, first_input.shape)))
    try:
        expected = list(data_set.read("output").values())
        found.deviation = results.deviation(engine.outputs(data_set), expected, precision)
    except EngineError as error:
        found.failure = str(error)
    if not found.passed():
        progress(f"{subject}, {title}, {precision}: {found.failure or found.deviation}")
    return found


@contextmanager
def noting_failure(timings: Timings) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        timings.failure = str(error)


@dataclass
class Workload:
    """The engines that take turns on one set of inputs. One may be in several comparisons."""

    data_set: DataSet
    engines: list[tuple[Engine, Timings]] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)

    def timings_of(self, engine: Engine | None) -> Timings:
        if engine is None:
            return Timings()
        if all(known != engine for known, _ in self.engines):
            self.engines.append((engine, Timings()))
        return next(timings for known, timings in self.engines if known == engine)

    def time_round(self, number: int, seconds: float) -> None:
        # Whoever goes later inherits warm clocks or a hot chip, so the order alternates.
        for engine, timings in self.engines if number % 2 == 0 else reversed(self.engines):
            if not timings.failure:
                with noting_failure(timings):
                    timings.rounds.append(engine.time(self.data_set, seconds))
        for comparison in self.comparisons:
            progress(
                f"{comparison.model}, batch {comparison.batch}, {comparison.setting}: "
                f"{comparison.ours.cell()} against {comparison.theirs.cell()} of {comparison.peer}"
            )

    def time_starts(self, rounds: int) -> None:
        """Starts each engine with empty caches, then in turns with what that left in them."""
        with tempfile.TemporaryDirectory() as folder:
            turns = list(enumerate(self.engines))
            for _ in range(1 + rounds):
                for number, (engine, timings) in turns:
                    caches = Path(folder, str(number))
                    caches.mkdir(exist_ok=True)
                    if not timings.failure:
                        with noting_failure(timings):
                            timings.starts.append(engine.start(self.data_set, caches))
                turns.reverse()
