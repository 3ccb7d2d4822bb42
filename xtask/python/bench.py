"""Checks Tachylite's outputs on real models, then times it and its peers in turn.

Progress goes to standard error and the tables, in Markdown, to standard output. The exit status is
1 if a model could not be exported, or Tachylite failed or was wrong; a peer's failure is only
reported. docs/performance.md gives the method.
"""

import argparse
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

import export
import results
from data_sets import DataSet, Oracle
from engines import Engine, EngineError, Isolated, Tachylite, call
from peers import MATCHES, Match, Subject
from results import Check, Race, Side
from zoo import GROUPS, MODELS, expand

STARTED = time.perf_counter()


def progress(message: str) -> None:
    print(f"[{time.perf_counter() - STARTED:4.0f} s] {message}", file=sys.stderr, flush=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    export.add_arguments(parser, "named")
    add = parser.add_argument
    add("--tachylite", type=Path, required=True, help="the tachylite command, built for release")
    add("--peers", nargs="+", choices=list(MATCHES), help="default: those the hardware suits")
    add("--alone", action="store_true", help="time Tachylite in the peers' settings, without them")
    add(
        "--time",
        nargs="*",
        choices=[*GROUPS, *MODELS],
        metavar="NAME",
        help="time only these models; check them all",
    )
    add("--batches", nargs="+", type=int, default=[1])
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=1.0, help="the length of one engine's turn")
    add("--threads", type=int, default=usable_cores(), help="for both sides on the CPU")
    add("--pin", action="store_true", help="compile for fixed sizes instead of symbolic ones")
    add("--startup", action="store_true", help="also measure time to a first result, and memory")
    add("--timeout", type=float, default=300, help="seconds until a silent engine is given up")
    add("--json", type=Path, help="write every measurement here, times per kernel included")
    return parser.parse_args()


@dataclass
class Heat:
    """The engines that take turns on one model and batch. One may be in several races."""

    data_set: DataSet
    engines: list[tuple[Engine, Side]] = field(default_factory=list)
    races: list[Race] = field(default_factory=list)

    def side_of(self, engine: Engine | None) -> Side:
        if engine is None:
            return Side()
        if all(known != engine for known, _ in self.engines):
            self.engines.append((engine, Side()))
        return next(side for known, side in self.engines if known == engine)


@contextmanager
def noting_failure(side: Side) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        side.failure = str(error)


class Bench:
    def __init__(self, arguments: argparse.Namespace, models: list[str]) -> None:
        self.arguments = arguments
        self.models = models
        self.devices = json.loads(
            call([str(arguments.tachylite), "devices", "--json"], arguments.timeout)
        )
        has_gpu = any(not gpu["software"] for gpu in self.devices["gpus"])
        names = arguments.peers or ["onnxruntime", *(["pytorch", "webgpu"] if has_gpu else [])]
        self.matches = [MATCHES[name] for name in names]
        self.entering = threading.Lock()
        self.checks: list[Check] = []
        self.heats: dict[tuple[str, int], Heat] = {}

    def file(self, model: str) -> Path:
        return Path(self.arguments.folder, model, "model.onnx")

    def is_timed(self, model: str) -> bool:
        return self.arguments.time is None or model in expand(self.arguments.time)

    def timed_set(self, model: str, batch: int) -> DataSet:
        name = "test_data_set_0" if batch == 1 else f"batch_{batch}"
        data_set = DataSet(self.file(model).with_name(name))
        if not data_set.files("output"):
            Oracle(self.file(model)).record(data_set, MODELS[model].inputs.timed(batch))
        return data_set

    def checked_sets(self, model: str) -> list[DataSet]:
        """The model's two data sets, and every other one that is timed."""
        batches = {1, *self.arguments.batches} if self.is_timed(model) else {1}
        irregular = DataSet(self.file(model).with_name("test_data_set_1"))
        return [*(self.timed_set(model, batch) for batch in sorted(batches)), irregular]

    def tachylite(self, model: str, match: Match) -> Engine:
        given = self.arguments
        options = (
            f"--target={match.target}",
            f"--precision={match.precision}",
            f"--threads={given.threads}",
            f"--cooperative-matrices={'on' if match.cooperative_matrices else 'off'}",
        )
        return Tachylite(
            given.tachylite, self.file(model), options, match.host_copies, given.pin, given.timeout
        )

    def check(
        self, model: str, title: str, precision: str, engine: Engine, data_set: DataSet
    ) -> Check:
        first_input = next(iter(data_set.read("input").values()))
        # One sum that rounds the other way moves a quantised value by a whole step.
        precision = "int8" if MODELS[model].quantise else precision
        check = Check(model, title, precision, "x".join(map(str, first_input.shape)))
        try:
            expected = list(data_set.read("output").values())
            check.deviation = results.deviation(engine.outputs(data_set), expected, precision)
        except EngineError as error:
            check.failure = str(error)
        if not check.passed():
            progress(f"{model}, {title}, {precision}: {check.failure or check.deviation}")
        return check

    def enter(self, model: str, matches: list[Match]) -> list[Check]:
        """Loads the peer of `matches`, and checks that it computes the same at every timed size."""
        given, (match, *_) = self.arguments, matches
        subject = Subject(model, self.file(model), given.seeded, match.precision, given.threads)
        peer = None if given.alone else Isolated(partial(match.load, subject), given.timeout)
        checks = []
        for batch in given.batches:
            heat = self.heats[model, batch]
            with self.entering:
                theirs = heat.side_of(peer)
                for each in matches:
                    ours = heat.side_of(self.tachylite(model, each))
                    heat.races.append(Race(model, batch, each.setting(), each.title, ours, theirs))
            if peer:
                checks.append(self.check(model, match.title, match.precision, peer, heat.data_set))
                theirs.failure = checks[-1].failure
        return checks

    def check_all(self) -> bool:
        """Does all that is not timed, side by side. Returns whether Tachylite was always right."""
        peers: dict[tuple[str, str], list[Match]] = {}
        for match in self.matches:
            peers.setdefault((match.title, match.precision), []).append(match)
        # Outputs are checked on the host, wherever they stay while they are timed.
        checked = [replace(match, host_copies=True) for match in self.matches]
        if any(match.target == "gpu" for match in checked):
            checked.append(MATCHES["webgpu-f32"])
        settings = {match.setting().replace(", host copies", ""): match for match in checked}
        timed = list(filter(self.is_timed, self.models))

        with ThreadPoolExecutor(usable_cores()) as pool:
            data_sets = list(pool.map(self.checked_sets, self.models))
            for model, batch in product(timed, self.arguments.batches):
                self.heats[model, batch] = Heat(self.timed_set(model, batch))
            entering = [pool.submit(self.enter, *pair) for pair in product(timed, peers.values())]
            checking = [
                pool.submit(
                    self.check,
                    model,
                    f"Tachylite {setting}",
                    match.precision,
                    self.tachylite(model, match),
                    data_set,
                )
                for model, sets in zip(self.models, data_sets, strict=True)
                for (setting, match), data_set in product(settings.items(), sets)
            ]
        ours = [job.result() for job in checking]
        self.checks = ours + [check for job in entering for check in job.result()]
        return all(check.passed() for check in ours)

    def time_round(self, number: int) -> None:
        for heat in self.heats.values():
            # Whoever goes later inherits warm clocks or a hot chip, so the order alternates.
            for engine, side in heat.engines if number % 2 == 0 else reversed(heat.engines):
                if not side.failure:
                    with noting_failure(side):
                        side.rounds.append(engine.time(heat.data_set, self.arguments.seconds))
            for race in heat.races:
                progress(
                    f"{race.model}, batch {race.batch}, {race.setting}: "
                    f"{race.ours.cell()} against {race.theirs.cell()} of {race.peer}"
                )

    def time_starts(self) -> None:
        for heat in (heat for (_, batch), heat in self.heats.items() if batch == 1):
            for engine, side in heat.engines:
                if not side.failure:
                    with noting_failure(side), tempfile.TemporaryDirectory() as caches:
                        side.starts = [engine.start(heat.data_set, Path(caches)) for _ in range(2)]

    def races(self) -> list[Race]:
        races = (race for heat in self.heats.values() for race in heat.races)
        return sorted(races, key=lambda race: (race.setting, race.peer, race.batch))

    def save(self) -> None:
        """Writes what is known so far, so that a run that is cut short still leaves it."""
        if self.arguments.json:
            record = {
                "arguments": vars(self.arguments),
                "devices": self.devices,
                "checks": [asdict(check) | {"passed": check.passed()} for check in self.checks],
                "races": [asdict(race) | {"ratio": race.ratio()} for race in self.races()],
            }
            text = json.dumps(record, indent=1, default=str)
            # JSON has no infinity.
            text = text.replace('"deviation": Infinity', '"deviation": null')
            self.arguments.json.write_text(text)


def main() -> int:
    arguments = parse_arguments()
    models = expand(arguments.models)
    unexported = export.prepare(models, arguments.folder, arguments.seeded)
    for name, reason in unexported.items():
        progress(f"could not export {name}: {reason}")
    try:
        bench = Bench(arguments, [name for name in models if name not in unexported])
    except EngineError as error:
        progress(f"could not run {arguments.tachylite}: {error}")
        return 1

    progress("checking outputs")
    right = bench.check_all()
    bench.save()
    print(results.accuracy(bench.checks), flush=True)
    for number in range(arguments.rounds if bench.heats else 0):
        progress(f"round {number + 1} of {arguments.rounds}")
        bench.time_round(number)
        bench.save()

    races = bench.races()
    if arguments.startup:
        progress("starting each engine afresh")
        bench.time_starts()
        bench.save()
        print(results.startup(races))
    print(results.latency(races))
    print(results.means(races))
    print(f"- Tachylite on {bench.devices['cpu']['name']}, {arguments.threads} threads")
    for gpu in bench.devices["gpus"]:
        print(f"- Vulkan device {gpu['index']}: {gpu['name']}")
    for note in results.notes(bench.checks, races):
        print(f"- {note}")
    return 0 if right and not unexported and not any(race.ours.failure for race in races) else 1


if __name__ == "__main__":
    sys.exit(main())
