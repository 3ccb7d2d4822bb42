"""Checks Tachylite's outputs on real models, then times it and its peers in turn.

Progress goes to standard error and the tables, in Markdown, to standard output. The exit status is
1 if a model could not be exported, or Tachylite failed or was wrong; a peer's failure is only
reported. docs/performance.md gives the method.
"""

import argparse
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import chart
import export
import heats
import results
from data_sets import DataSet, Oracle
from engines import Engine, EngineError, Tachylite, Timing
from heats import Heat, Machine, cpu_options, progress, usable_cores
from peers import MATCHES, Match, Subject
from processor import ProcessorError
from results import Check, Race
from zoo import GROUPS, MODELS, expand
from zoo.inputs import Tokens


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    export.add_arguments(parser, "named")
    heats.add_arguments(parser)
    add = parser.add_argument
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
    add("--pin", action="store_true", help="compile for fixed sizes instead of symbolic ones")
    add("--startup", action="store_true", help="also measure first results, new sizes and memory")
    add("--chart", type=Path, metavar="FILE", help="draw the races with PyTorch as an SVG file")
    return parser.parse_args()


class Bench:
    def __init__(self, arguments: argparse.Namespace, models: list[str]) -> None:
        self.arguments = arguments
        self.models = models
        self.machine = Machine(arguments)
        suited = ["onnxruntime", *(["pytorch", "webgpu"] if self.machine.has_gpu() else [])]
        self.matches = [MATCHES[name] for name in arguments.peers or suited]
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

    def tachylite(self, model: str, match: Match) -> Tachylite:
        given = self.arguments
        options = (*match.options(), *cpu_options(given))
        return Tachylite(
            given.tachylite, self.file(model), options, match.host_copies, given.pin, given.timeout
        )

    def check(
        self, model: str, title: str, match: Match, engine: Engine, data_set: DataSet
    ) -> Check:
        # One sum that rounds the other way moves a quantised value by a whole step.
        precision = "int8" if MODELS[model].quantise else match.precision
        return heats.check(model, title, precision, engine, data_set)

    def check_ours(self, model: str, match: Match, data_set: DataSet) -> Check:
        title = f"Tachylite {match.setting()}"
        return self.check(model, title, match, self.tachylite(model, match), data_set)

    def enter(self, model: str, matches: list[Match]) -> list[Check]:
        """Loads the peer of `matches`, and checks that it computes the same at every timed size."""
        given, (match, *_) = self.arguments, matches
        subject = Subject(model, self.file(model), given.seeded, match.precision, given.threads)
        peer = None if given.alone else heats.isolated(partial(match.load, subject), given)
        checks = []
        for batch in given.batches:
            heat = self.heats[model, batch]
            with self.entering:
                theirs = heat.side_of(peer)
                for each in matches:
                    ours = heat.side_of(self.tachylite(model, each))
                    heat.races.append(Race(model, batch, each.setting(), each.title, ours, theirs))
            if peer:
                checks.append(self.check(model, match.title, match, peer, heat.data_set))
                theirs.failure = checks[-1].objection()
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
        settings = {match.setting(): match for match in checked}.values()
        timed = list(filter(self.is_timed, self.models))

        with ThreadPoolExecutor(usable_cores()) as pool:
            data_sets = list(pool.map(self.checked_sets, self.models))
            for model, batch in product(timed, self.arguments.batches):
                self.heats[model, batch] = Heat(self.timed_set(model, batch))
            entering = [pool.submit(self.enter, *pair) for pair in product(timed, peers.values())]
            checking = [
                pool.submit(self.check_ours, model, match, data_set)
                for model, sets in zip(self.models, data_sets, strict=True)
                for match, data_set in product(settings, sets)
                if not match.tune
            ]
        ours = [job.result() for job in checking]
        # The first run with tuning times kernels, for which it needs the device to itself.
        for match in (match for match in settings if match.tune):
            for (model, batch), heat in self.heats.items():
                progress(f"tuning {model}, batch {batch}")
                ours.append(self.check_ours(model, match, heat.data_set))
        self.checks = ours + [check for job in entering for check in job.result()]
        return all(check.passed() for check in ours)

    def sweeps(self) -> dict[tuple[str, str], Timing]:
        """Each shorter text that shares the timed one's bucket, by model and setting."""
        found = {}
        settings = {match.setting(): match for match in self.matches if not match.tune}
        for model, (setting, match) in product(self.models, settings.items()):
            inputs, heat = MODELS[model].inputs, self.heats.get((model, 1))
            if heat and isinstance(inputs, Tokens) and not self.arguments.pin:
                engine = self.tachylite(model, match)
                sizes = engine.sizes(heat.data_set)
                dim = next(name for name, size in sizes.items() if size == inputs.length)
                sweep = f"--sweep={dim}={inputs.length // 2 + 1}..{inputs.length - 1}"
                found[model, setting] = engine.time(heat.data_set, 0, sweep)
        return found

    def races(self) -> list[Race]:
        races = (race for heat in self.heats.values() for race in heat.races)
        return sorted(races, key=lambda race: (race.setting, race.peer, race.batch))

    def save(self) -> None:
        self.machine.save(**results.record(self.checks, self.races()))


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
        for heat in bench.heats.values():
            heat.time_round(number, arguments.seconds)
        bench.save()

    races = bench.races()
    if arguments.startup:
        progress("starting each engine afresh")
        for heat in (heat for (_, batch), heat in bench.heats.items() if batch == 1):
            heat.time_starts(arguments.rounds)
        bench.save()
        print(results.startup(races))
        print(results.new_sizes(bench.sweeps()))
        print(results.gpu_memory(races))
    print(results.latency(races))
    print(results.means(races))
    if on_cpu := [race for race in races if race.setting.startswith("cpu")]:
        try:
            print(results.shares(on_cpu, bench.machine.limits()))
        except ProcessorError as error:
            progress(f"could not measure the limits: {error}")
    for note in (*bench.machine.notes(), *results.notes(bench.checks, races)):
        print(f"- {note}")
    if arguments.chart:
        chart.draw(races, arguments.chart)
    return 0 if right and not unexported and not any(race.ours.failure for race in races) else 1


if __name__ == "__main__":
    sys.exit(main())
