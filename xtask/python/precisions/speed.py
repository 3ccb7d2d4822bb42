"""Tachylite and onnxruntime in turn, on files that onnxruntime's quantiser made."""

import argparse
import shutil
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import heats
from data_sets import DataSet, Oracle
from engines import Tachylite
from heats import Heat, cpu_options, progress
from peers import MATCHES, Subject
from results import Check, Race
from zoo import MODELS
from zoo.kinds import quantise_dynamically, quantise_statically

QUANTISERS = {
    "resnet50": ("Q/DQ", quantise_statically),
    "minilm": ("dynamic", quantise_dynamically),
}


@dataclass
class Controlled(Check):
    """A check that allows for how much a model amplifies one code that rounds the other way."""

    control: float | None = None
    """How far onnxruntime with its rewrites is from onnxruntime without them."""

    def passed(self) -> bool:
        if self.deviation is None or self.objection():
            return False
        return super().passed() or self.deviation <= 2 * (self.control or 0)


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
        control = heats.check(name, match.title, "int8", peer, heat.data_set)
        ours.failure, theirs.failure = own.objection(), control.objection()
        checks += [Controlled(**asdict(it), control=control.deviation) for it in (own, control)]
        heat.races.append(Race(name, batch, f"cpu int8, {form}", match.title, ours, theirs))
        entered.append(heat)
    return checks, entered


def verdict(race: Race) -> str:
    """Against the mark, which is to be no slower."""
    ratio = race.ratio()
    word = "not timed" if ratio is None else "no slower" if ratio <= 1 else "SLOWER"
    return f"{race.model}, batch {race.batch}: {word}"
