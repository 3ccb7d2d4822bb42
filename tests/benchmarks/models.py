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

from benchmarks.harness import chart, results, rounds
from benchmarks.harness.engines import Engine, EngineError, Tachylite, Timing
from benchmarks.harness.peers import SETUPS, Setup, Subject
from benchmarks.harness.processor import ProcessorError
from benchmarks.harness.results import Check, Comparison
from benchmarks.harness.rounds import Machine, Workload, cpu_options, progress, usable_cores
from testdata import export
from testdata.data_sets import DataSet, Oracle
from testdata.zoo import GROUPS, MODELS, expand
from testdata.zoo.inputs import Tokens


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    export.add_arguments(parser, "named")
    rounds.add_arguments(parser)
    add = parser.add_argument
    add("--peers", nargs="+", choices=list(SETUPS), help="default: those the hardware suits")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--alone", action="store_true", help="time Tachylite in the peers' settings, alone")
    instead("--baseline", type=Path, metavar="FILE", help="time another build in the peers' place")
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
    add(
        "--chart",
        type=Path,
        metavar="FILE",
        help="draw the comparisons with PyTorch as an SVG file",
    )
    return parser.parse_args()


class Bench:
    def __init__(self, arguments: argparse.Namespace, models: list[str]) -> None:
        self.arguments = arguments
        self.models = models
        self.machine = Machine(arguments)
        suited = ["onnxruntime", *(["pytorch", "webgpu"] if self.machine.has_gpu() else [])]
        self.setups = [SETUPS[name] for name in arguments.peers or suited]
        self.adding = threading.Lock()
        self.checks: list[Check] = []
        self.workloads: dict[tuple[str, int], Workload] = {}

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

    def tachylite(self, model: str, setup: Setup) -> Tachylite:
        given = self.arguments
        options = (*setup.options(), *cpu_options(given))
        return Tachylite(
            given.tachylite, self.file(model), options, setup.host_copies, given.pin, given.timeout
        )

    def check(
        self, model: str, title: str, setup: Setup, engine: Engine, data_set: DataSet
    ) -> Check:
        # One sum that rounds the other way moves a quantised value by a whole step.
        precision = "int8" if MODELS[model].quantise else setup.precision
        return rounds.check(model, title, precision, engine, data_set)

    def check_ours(self, model: str, setup: Setup, data_set: DataSet) -> Check:
        title = f"Tachylite {setup.setting()}"
        return self.check(model, title, setup, self.tachylite(model, setup), data_set)

    def add_peer(self, model: str, setups: list[Setup]) -> list[Check]:
        """Loads the peer of `setups`, and checks that it computes the same at every timed size."""
        given, (setup, *_) = self.arguments, setups
        subject = Subject(model, self.file(model), given.seeded, setup.precision, given.threads)
        peer = None if given.alone else rounds.isolated(partial(setup.load, subject), given)
        checks = []
        for batch in given.batches:
            workload = self.workloads[model, batch]
            with self.adding:
                theirs = workload.timings_of(peer)
                for each in setups:
                    ours = workload.timings_of(self.tachylite(model, each))
                    workload.comparisons.append(
                        Comparison(model, batch, each.setting(), each.title, ours, theirs)
                    )
            if peer:
                checks.append(self.check(model, setup.title, setup, peer, workload.data_set))
                theirs.failure = checks[-1].disqualification()
        return checks

    def add_baseline(self, model: str, setups: list[Setup]) -> list[Check]:
        """As `add_peer`, with another build of Tachylite in each setting."""
        checks = []
        for setup, batch in product(setups, self.arguments.batches):
            workload, engine = self.workloads[model, batch], self.tachylite(model, setup)
            baseline = replace(engine, binary=self.arguments.baseline)
            with self.adding:
                ours, theirs = map(workload.timings_of, (engine, baseline))
                comparison = Comparison(model, batch, setup.setting(), "baseline", ours, theirs)
                workload.comparisons.append(comparison)
            title = f"baseline {setup.setting()}"
            checks.append(self.check(model, title, setup, baseline, workload.data_set))
            theirs.failure = checks[-1].disqualification()
        return checks

    def check_all(self) -> bool:
        """Does all that is not timed, side by side. Returns whether Tachylite was always right."""
        peers: dict[tuple[str, str], list[Setup]] = {}
        for setup in self.setups:
            peers.setdefault((setup.title, setup.precision), []).append(setup)
        # Outputs are checked on the host, wherever they stay while they are timed.
        checked = [replace(setup, host_copies=True) for setup in self.setups]
        if any(setup.target == "gpu" for setup in checked):
            checked.append(SETUPS["webgpu-f32"])
        settings = {setup.setting(): setup for setup in checked}.values()
        timed = list(filter(self.is_timed, self.models))

        with ThreadPoolExecutor(usable_cores()) as pool:
            data_sets = list(pool.map(self.checked_sets, self.models))
            for model, batch in product(timed, self.arguments.batches):
                self.workloads[model, batch] = Workload(self.timed_set(model, batch))
            add = self.add_baseline if self.arguments.baseline else self.add_peer
            loading = [pool.submit(add, *pair) for pair in product(timed, peers.values())]
            checking = [
                pool.submit(self.check_ours, model, setup, data_set)
                for model, sets in zip(self.models, data_sets, strict=True)
                for setup, data_set in product(settings, sets)
                if not setup.tune
            ]
        ours = [job.result() for job in checking]
        # The first run with tuning times kernels, for which it needs the device to itself.
        for setup in (setup for setup in settings if setup.tune):
            for (model, batch), workload in self.workloads.items():
                progress(f"tuning {model}, batch {batch}")
                ours.append(self.check_ours(model, setup, workload.data_set))
        self.checks = ours + [check for job in loading for check in job.result()]
        return all(check.passed() for check in ours)

    def sweeps(self) -> dict[tuple[str, str], Timing]:
        """Each shorter text that shares the timed one's bucket, by model and setting."""
        found = {}
        settings = {setup.setting(): setup for setup in self.setups if not setup.tune}
        for model, (setting, setup) in product(self.models, settings.items()):
            inputs, workload = MODELS[model].inputs, self.workloads.get((model, 1))
            if workload and isinstance(inputs, Tokens) and not self.arguments.pin:
                engine = self.tachylite(model, setup)
                sizes = engine.sizes(workload.data_set)
                dim = next(name for name, size in sizes.items() if size == inputs.length)
                sweep = f"--sweep={dim}={inputs.length // 2 + 1}..{inputs.length - 1}"
                found[model, setting] = engine.time(workload.data_set, 0, sweep)
        return found

    def comparisons(self) -> list[Comparison]:
        comparisons = (
            comparison
            for workload in self.workloads.values()
            for comparison in workload.comparisons
        )
        return sorted(
            comparisons,
            key=lambda comparison: (comparison.setting, comparison.peer, comparison.batch),
        )

    def save(self) -> None:
        self.machine.save(**results.record(self.checks, self.comparisons()))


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
    for number in range(arguments.rounds if bench.workloads else 0):
        progress(f"round {number + 1} of {arguments.rounds}")
        for workload in bench.workloads.values():
            workload.time_round(number, arguments.seconds)
        bench.save()

    comparisons = bench.comparisons()
    if arguments.startup:
        progress("starting each engine afresh")
        for workload in (
            workload for (_, batch), workload in bench.workloads.items() if batch == 1
        ):
            workload.time_starts(arguments.rounds)
        bench.save()
        print(results.startup(comparisons))
        print(results.new_sizes(bench.sweeps()))
        print(results.gpu_memory(comparisons))
    print(results.latency(comparisons))
    print(results.means(comparisons))
    if on_cpu := [comparison for comparison in comparisons if comparison.setting.startswith("cpu")]:
        try:
            print(results.shares(on_cpu, bench.machine.limits()))
        except ProcessorError as error:
            progress(f"could not measure the limits: {error}")
    for note in (*bench.machine.notes(), *results.notes(bench.checks, comparisons)):
        print(f"- {note}")
    if arguments.chart:
        chart.draw(comparisons, arguments.chart)
    return (
        0
        if right
        and not unexported
        and not any(comparison.ours.failure for comparison in comparisons)
        else 1
    )


if __name__ == "__main__":
    sys.exit(main())
