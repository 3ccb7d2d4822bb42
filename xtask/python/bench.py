"""Checks Tachylite's outputs on real models, then times it and its peers in turn.

Progress goes to standard error and the tables, in Markdown, to standard output. The exit status is
1 if a model could not be exported, or Tachylite failed or was wrong; a peer's failure is only
reported. docs/performance.md gives the method.
"""

import argparse
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import export
import results
from data_sets import DataSet, Oracle
from engines import Engine, EngineError, Isolated, Tachylite, call
from peers import MATCHES, Match, Subject
from results import Check, Race, Side
from zoo import MODELS

STARTED = time.perf_counter()


def progress(message: str) -> None:
    print(f"[{time.perf_counter() - STARTED:4.0f} s] {message}", file=sys.stderr, flush=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    export.add_arguments(parser)
    add = parser.add_argument
    add("--tachylite", type=Path, required=True, help="the tachylite command, built for release")
    add("--peers", nargs="+", choices=list(MATCHES), help="default: those the hardware suits")
    add("--alone", action="store_true", help="time Tachylite in the peers' settings, without them")
    add("--time", nargs="*", choices=list(MODELS), help="time only these models; check them all")
    add("--batches", nargs="+", type=int, default=[1])
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=1.0, help="the length of one engine's turn")
    add("--threads", type=int, default=usable_cores(), help="for both sides on the CPU")
    add("--pin", action="store_true", help="compile for fixed sizes instead of symbolic ones")
    add("--timeout", type=float, default=300, help="seconds until a silent engine is given up")
    add("--json", type=Path, help="write every measurement here, times per kernel included")
    return parser.parse_args()


@dataclass(frozen=True)
class Entry:
    """A race with what it takes to run it."""

    race: Race
    data_set: DataSet
    ours: Engine
    theirs: Engine | None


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
        self.checks: list[Check] = []
        self.entries: list[Entry] = []

    def file(self, model: str) -> Path:
        return Path(self.arguments.folder, model, "model.onnx")

    def is_timed(self, model: str) -> bool:
        return self.arguments.time is None or model in self.arguments.time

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

    def tachylite(self, model: str, target: str, precision: str, copies: bool = True) -> Engine:
        given = self.arguments
        options = (f"--target={target}", f"--precision={precision}", f"--threads={given.threads}")
        return Tachylite(
            given.tachylite, self.file(model), options, copies, given.pin, given.timeout
        )

    def check(
        self, model: str, title: str, precision: str, engine: Engine, data_set: DataSet
    ) -> Check:
        first_input = next(iter(data_set.read("input").values()))
        check = Check(model, title, precision, "x".join(map(str, first_input.shape)))
        try:
            expected = list(data_set.read("output").values())
            check.deviation = results.deviation(engine.outputs(data_set), expected, precision)
        except EngineError as error:
            check.failure = str(error)
        if not check.passed():
            progress(f"{model}, {title}, {precision}: {check.failure or check.deviation}")
        return check

    def enter(self, model: str, match: Match) -> tuple[list[Entry], list[Check]]:
        """Loads a peer, and checks that it computes the same thing at every size that is timed."""
        given = self.arguments
        subject = Subject(model, self.file(model), given.seeded, match.precision, given.threads)
        peer = None if given.alone else Isolated(partial(match.load, subject), given.timeout)
        ours = self.tachylite(model, match.target, match.precision, match.host_copies)
        setting = f"{match.target} {match.precision}"
        if match.target == "gpu":
            setting += ", host copies" if match.host_copies else ", data on device"
        entries, checks = [], []
        for batch in given.batches:
            race, data_set = Race(model, batch, setting, match.title), self.timed_set(model, batch)
            if peer:
                checks.append(self.check(model, match.title, match.precision, peer, data_set))
                race.theirs.failure = checks[-1].failure
            entries.append(Entry(race, data_set, ours, peer))
        return entries, checks

    def check_all(self) -> bool:
        """Does all that is not timed, side by side. Returns whether Tachylite was always right."""
        targets = {match.target for match in self.matches}
        settings = [("cpu", "f32"), ("gpu", "f32"), ("gpu", "f16")]
        with ThreadPoolExecutor(usable_cores()) as pool:
            data_sets = list(pool.map(self.checked_sets, self.models))
            entering = [
                pool.submit(self.enter, model, match)
                for model in filter(self.is_timed, self.models)
                for match in self.matches
            ]
            checking = [
                pool.submit(
                    self.check,
                    model,
                    f"Tachylite {target}",
                    precision,
                    self.tachylite(model, target, precision),
                    data_set,
                )
                for model, sets in zip(self.models, data_sets, strict=True)
                for target, precision in settings
                if target in targets
                for data_set in sets
            ]
        self.checks = [job.result() for job in checking]
        right = all(check.passed() for check in self.checks)
        for job in entering:
            entries, checks = job.result()
            self.entries += entries
            self.checks += checks
        return right

    def take_turn(self, side: Side, engine: Engine | None, data_set: DataSet) -> None:
        if engine and not side.failure:
            try:
                side.rounds.append(engine.time(data_set, self.arguments.seconds))
            except EngineError as error:
                side.failure = str(error)

    def time_round(self, number: int) -> None:
        for entry in self.entries:
            race = entry.race
            turns = [(race.ours, entry.ours), (race.theirs, entry.theirs)]
            # Whoever goes second inherits warm clocks or a hot chip, so the order alternates.
            for side, engine in turns if number % 2 == 0 else reversed(turns):
                self.take_turn(side, engine, entry.data_set)
            progress(
                f"{race.model}, batch {race.batch}, {race.setting}: "
                f"{race.ours.cell()} against {race.theirs.cell()}"
            )

    def races(self) -> list[Race]:
        return [entry.race for entry in self.entries]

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
    unexported = export.prepare(arguments.models, arguments.folder, arguments.seeded)
    for name, reason in unexported.items():
        progress(f"could not export {name}: {reason}")
    try:
        bench = Bench(arguments, [name for name in arguments.models if name not in unexported])
    except EngineError as error:
        progress(f"could not run {arguments.tachylite}: {error}")
        return 1

    progress("checking outputs")
    right = bench.check_all()
    bench.save()
    print(results.accuracy(bench.checks), flush=True)
    for number in range(arguments.rounds if bench.entries else 0):
        progress(f"round {number + 1} of {arguments.rounds}")
        bench.time_round(number)
        bench.save()

    races = bench.races()
    print(results.latency(races))
    print(f"- Tachylite on {bench.devices['cpu']['name']}, {arguments.threads} threads")
    for gpu in bench.devices["gpus"]:
        print(f"- Vulkan device {gpu['index']}: {gpu['name']}")
    for note in results.notes(bench.checks, races):
        print(f"- {note}")
    return 0 if right and not unexported and not any(race.ours.failure for race in races) else 1


if __name__ == "__main__":
    sys.exit(main())
