"""Tachylite and onnxruntime in turn, on files that onnxruntime's quantiser made."""

import argparse
import shutil
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import onnx

from benchmarks.harness import rounds
from benchmarks.harness.engines import Tachylite
from benchmarks.harness.peers import SETUPS, Subject
from benchmarks.harness.results import GROSS_DEVIATION, TOLERANCE, Check, Comparison, deviation
from benchmarks.harness.rounds import Workload, cpu_options, progress
from testdata.data_sets import DataSet, Oracle
from testdata.perturb import nudge
from testdata.zoo import MODELS
from testdata.zoo.kinds import quantise_dynamically, quantise_statically

QUANTISERS = {
    "resnet50": ("Q/DQ", quantise_statically),
    "minilm": ("dynamic", quantise_dynamically),
}

NUDGES = 8

MARGIN = 1.5
"""A right engine is like one more nudge, which may go further than the few that were tried."""


@dataclass
class SensitiveCheck(Check):
    """A check that allows for how much a model amplifies one code that rounds the other way."""

    limit: float = TOLERANCE["int8"]

    def passed(self) -> bool:
        return self.deviation is not None and self.deviation <= self.limit


def sensitivity(file: Path, data_set: DataSet) -> float:
    """The furthest that the oracle's outputs move when the last bit of the `f32` weights changes.

    An engine that sums in another order rounds as differently. Neither timed engine has a say here.
    """
    inputs, expected = data_set.read("input"), list(data_set.read("output").values())

    def move(seed: int) -> float:
        model = onnx.load(file)
        nudge(model, seed)
        with tempfile.TemporaryDirectory() as scratch:
            nudged = Path(scratch, "model.onnx")
            onnx.save(model, nudged)
            return deviation(Oracle(nudged).session.run(None, inputs), expected, "int8")

    return max(map(move, range(NUDGES)))


def allowing_for_sensitivity(checks: list[Check], file: Path, data_set: DataSet) -> list[Check]:
    """The same checks, under the model's own limit if the usual one is too tight for any."""
    if all(check.passed() or check.disqualification() for check in checks):
        return checks
    limit = min(max(MARGIN * sensitivity(file, data_set), TOLERANCE["int8"]), GROSS_DEVIATION)
    progress(f"{checks[0].model}, {checks[0].shape}: the limit is {limit:.1e}")
    return [SensitiveCheck(**asdict(check), limit=limit) for check in checks]


def int8_file(name: str, folder: Path) -> Path:
    """An exported model in 8 bits. It is written if need be, and appears whole or not at all."""
    file = folder / name / "int8" / "model.onnx"
    if not file.exists():
        progress(f"quantising {name}")
        file.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            draft = Path(shutil.copy(folder / name / "model.onnx", scratch))
            _, quantise = QUANTISERS[name]
            quantise(draft, MODELS[name].inputs)
            draft.replace(file)
    return file


def prepare(name: str, given: argparse.Namespace) -> tuple[list[Check], list[Workload]]:
    """Checks both engines on one model at each batch, and gives their workloads."""
    file, setup = int8_file(name, given.folder), SETUPS["onnxruntime"]
    options = ("--target=cpu", *cpu_options(given))
    engine = Tachylite(given.tachylite, file, options, True, False, given.timeout)
    subject = Subject(name, file, given.seeded, "int8", given.threads)
    peer = rounds.isolated(partial(setup.load, subject), given)
    form, _ = QUANTISERS[name]

    checks: list[Check] = []
    workloads = []
    for batch in given.batches:
        workload = Workload(DataSet(file.with_name(f"batch_{batch}")))
        if not workload.data_set.files("output"):
            Oracle(file).record(workload.data_set, MODELS[name].inputs.timed(batch))
        ours, theirs = workload.timings_of(engine), workload.timings_of(peer)
        own = rounds.check(name, "Tachylite", "int8", engine, workload.data_set)
        peers = rounds.check(name, setup.title, "int8", peer, workload.data_set)
        ours.failure, theirs.failure = own.disqualification(), peers.disqualification()
        checks += allowing_for_sensitivity([own, peers], file, workload.data_set)
        workload.comparisons.append(
            Comparison(name, batch, f"cpu int8, {form}", setup.title, ours, theirs)
        )
        workloads.append(workload)
    return checks, workloads


def verdict(comparison: Comparison) -> str:
    """Against the mark, which is to be no slower."""
    ratio = comparison.ratio()
    word = "not timed" if ratio is None else "no slower" if ratio <= 1 else "SLOWER"
    return f"{comparison.model}, batch {comparison.batch}: {word}"
