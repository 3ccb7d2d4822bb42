"""Tachylite and onnxruntime in turn, on files that onnxruntime's quantiser made."""

import argparse
import shutil
import tempfile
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

    checks, entered = [], []
    for batch in given.batches:
        heat = Heat(DataSet(file.with_name(f"batch_{batch}")))
        if not heat.data_set.files("output"):
            Oracle(file).record(heat.data_set, MODELS[name].inputs.timed(batch))
        ours, theirs = heat.side_of(engine), heat.side_of(peer)
        for title, entrant, side in (("Tachylite", engine, ours), (match.title, peer, theirs)):
            checks.append(heats.check(name, title, "int8", entrant, heat.data_set))
            side.failure = checks[-1].objection()
        heat.races.append(Race(name, batch, f"cpu int8, {form}", match.title, ours, theirs))
        entered.append(heat)
    return checks, entered


def verdict(race: Race) -> str:
    """Against the mark, which is to be no slower."""
    ratio = race.ratio()
    word = "not timed" if ratio is None else "no slower" if ratio <= 1 else "SLOWER"
    return f"{race.model}, batch {race.batch}: {word}"
