"""Tachylite and onnxruntime in turn, on files that onnxruntime's quantiser made."""

import argparse
import shutil
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import onnx

import heats
from data_sets import DataSet, Oracle
from engines import Tachylite
from heats import Heat, cpu_options, progress
from isolate import nudge
from peers import MATCHES, Subject
from results import GROSS_DEVIATION, TOLERANCE, Check, Race, deviation
from zoo import MODELS
from zoo.kinds import quantise_dynamically, quantise_statically

QUANTISERS = {
    "resnet50": ("Q/DQ", quantise_statically),
    "minilm": ("dynamic", quantise_dynamically),
}

NUDGES = 8

MARGIN = 1.5
"""A right engine is like one more nudge, which may go further than the few that were tried."""


@dataclass
class Controlled(Check):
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


def controlled(checks: list[Check], file: Path, data_set: DataSet) -> list[Check]:
    """The same checks, under the model's own limit if the usual one is too tight for any."""
    if all(check.passed() or check.objection() for check in checks):
        return checks
    limit = min(max(MARGIN * sensitivity(file, data_set), TOLERANCE["int8"]), GROSS_DEVIATION)
    progress(f"{checks[0].model}, {checks[0].shape}: the limit is {limit:.1e}")
    return [Controlled(**asdict(check), limit=limit) for check in checks]


def quantised(name: str, folder: Path) -> Path:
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


def enter(name: str, given: argparse.Namespace) -> tuple[list[Check], list[Heat]]:
    """Checks both engines on one model at each batch, and gives their heats."""
    file, match = quantised(name, given.folder), MATCHES["onnxruntime"]
    options = ("--target=cpu", *cpu_options(given))
    engine = Tachylite(given.tachylite, file, options, True, False, given.timeout)
    subject = Subject(name, file, given.seeded, "int8", given.threads)
    peer = heats.isolated(partial(match.load, subject), given)
    form, _ = QUANTISERS[name]

    checks: list[Check] = []
    entered = []
    for batch in given.batches:
        heat = Heat(DataSet(file.with_name(f"batch_{batch}")))
        if not heat.data_set.files("output"):
            Oracle(file).record(heat.data_set, MODELS[name].inputs.timed(batch))
        ours, theirs = heat.side_of(engine), heat.side_of(peer)
        own = heats.check(name, "Tachylite", "int8", engine, heat.data_set)
        peers = heats.check(name, match.title, "int8", peer, heat.data_set)
        ours.failure, theirs.failure = own.objection(), peers.objection()
        checks += controlled([own, peers], file, heat.data_set)
        heat.races.append(Race(name, batch, f"cpu int8, {form}", match.title, ours, theirs))
        entered.append(heat)
    return checks, entered


def verdict(race: Race) -> str:
    """Against the mark, which is to be no slower."""
    ratio = race.ratio()
    word = "not timed" if ratio is None else "no slower" if ratio <= 1 else "SLOWER"
    return f"{race.model}, batch {race.batch}: {word}"
