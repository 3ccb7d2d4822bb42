"""What it costs to call a session on the CPU: once, from many threads, or on one core."""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.harness import rounds
from benchmarks.harness.engines import Tachylite, Timing
from benchmarks.harness.results import figure, table
from testdata.data_sets import DataSet

CALLERS = 8

TINY = """
<ir_version: 9, opset_import: ["" : 17]>
tiny (float[4] x) => (float[4] y) { y = Relu(x) }
"""


def timed(given: argparse.Namespace, folder: Path, *options: str) -> Timing:
    """One turn of the model in a folder, on its first data set."""
    options = ("--target=cpu", *options)
    engine = Tachylite(given.tachylite, folder / "model.onnx", options, True, False, given.timeout)
    return engine.time(DataSet(folder / "test_data_set_0"), given.seconds)


def tiny_rows(given: argparse.Namespace, folder: Path) -> list[list[str]]:
    onnx.save(onnx.parser.parse_model(TINY), folder / "model.onnx")
    DataSet(folder / "test_data_set_0").write("input", {"x": np.arange(4, dtype=np.float32)})
    turns = [timed(given, folder, *rounds.cpu_options(given)) for _ in range(given.rounds)]
    microseconds = 1e3 * statistics.median(turn["median_ms"] for turn in turns)
    rows = [["one Relu of four numbers", f"{figure(microseconds)} µs"]]
    if sys.platform == "linux":
        cores = os.sched_getaffinity(0)
        rows.append([f"the default target on {len(cores)} cores", timed(given, folder)["targets"]])
        os.sched_setaffinity(0, {min(cores)})
        rows.append(["the same with an affinity of one", timed(given, folder)["targets"]])
        os.sched_setaffinity(0, cores)
    return rows


def callers_row(given: argparse.Namespace, name: str) -> list[str]:
    def turn(callers: int) -> Timing:
        return timed(given, given.folder / name, *rounds.cpu_options(given), f"--callers={callers}")

    pairs = [(turn(1), turn(CALLERS)) for _ in range(given.rounds)]
    sides = list(zip(*pairs, strict=True))

    def medians(field: str, unit: float) -> list[str]:
        values = ([(turn[field] or 0) / unit for turn in side] for side in sides)
        return [figure(statistics.median(side)) for side in values]

    gains = (many["runs_per_second"] / one["runs_per_second"] for one, many in pairs)
    gain = figure(statistics.median(gains))
    return [name, *medians("runs_per_second", 1), gain, *medians("final_memory_bytes", 2**20)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask bench calls", description=__doc__)
    rounds.add_arguments(parser)
    parser.add_argument("--folder", type=Path, required=True, help="where the models are")
    parser.add_argument("--models", nargs="+", default=["mobilenet_v2", "minilm", "resnet50"])
    given = parser.parse_args()
    if missing := [name for name in given.models if not (given.folder / name).exists()]:
        parser.error(f"first run `cargo xtask models --models {' '.join(missing)}`")

    with tempfile.TemporaryDirectory() as scratch:
        print(table(["call", "result"], tiny_rows(given, Path(scratch))))
    many = f"{CALLERS} callers"
    header = ["model", "runs/s, 1 caller", many, "ratio", "MiB, 1 caller", many]
    print(table(header, [callers_row(given, name) for name in given.models]))


if __name__ == "__main__":
    main()
