"""Runs programs that were written for onnxruntime under it and under `python -m tachylite`,
compares their results, and times their whole processes.

A program's result is the JSON object on the last line that it prints. Floats may differ by
rounding. All else must be the same.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
ONNXRUNTIME, TACHYLITE = [sys.executable], [sys.executable, "-m", "tachylite"]

# Keeps the packages from reporting home, and from installing or downloading on their own.
PRIVATE = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_CONFIG_DIR": ".",
    "YOLO_OFFLINE": "1",
}


@dataclass(frozen=True)
class Program:
    command: str
    """A file in `programs` without its suffix, and its arguments."""
    models: int
    """How many it loads, in all of its processes."""
    tolerance: float = 1e-4
    """For an array's largest difference over its largest expected value."""

    def run(self, engine: list[str], folder: Path, **variables: str) -> tuple[str, str]:
        """What it writes to standard output and to standard error."""
        name, *arguments = self.command.split()
        finished = subprocess.run(
            [*engine, HERE / "programs" / f"{name}.py", *arguments],
            cwd=folder,
            env=os.environ | PRIVATE | {"HF_HUB_OFFLINE": "1"} | variables,
            capture_output=True,
            encoding="utf-8",
        )
        assert finished.returncode == 0, re.sub("(?m)^DEBUG.*\n", "", finished.stderr)
        return finished.stdout, finished.stderr

    def check(self, folder: Path) -> float:
        """The largest deviation from onnxruntime's floats, if all is as it should be."""
        theirs, _ = self.run(ONNXRUNTIME, folder)
        ours, log = self.run(TACHYLITE, folder, TACHYLITE_LOG="debug")
        loaded = log.count("tachylite::log: loaded ")
        assert loaded == self.models, f"Tachylite loaded {loaded} of {self.models} models"

        actual, expected = (json.loads(output.splitlines()[-1]) for output in (ours, theirs))
        assert list(actual) == list(expected), f"the results are {list(actual)}"
        worst = 0.0
        for name in expected:
            found, wanted = np.array(actual[name]), np.array(expected[name])
            assert wanted.size > 0, f"{name}: there is nothing to compare"
            if wanted.dtype == float:
                assert found.shape == wanted.shape, f"{name}: {found.shape}, not {wanted.shape}"
                deviation = np.abs(found - wanted).max() / np.abs(wanted).max()
                assert deviation <= self.tolerance, f"{name}: off by {deviation:.1e}"
                worst = max(worst, deviation)
            else:
                assert actual[name] == expected[name], f"{name}: {found}, not {wanted}"
        return worst

    def seconds(self, folder: Path, rounds: int) -> list[float]:
        """The median under onnxruntime and under Tachylite, which take turns."""

        def once(engine: list[str]) -> float:
            start = time.perf_counter()
            self.run(engine, folder)
            return time.perf_counter() - start

        pairs = [(once(ONNXRUNTIME), once(TACHYLITE)) for _ in range(rounds)]
        return [statistics.median(side) for side in zip(*pairs, strict=True)]


# These need only requirements-clients.txt, and no assets.
QUICK = [
    # onnxruntime's scores are up to 1.5e-4 from the reference evaluator's.
    Program("magika_files", models=1, tolerance=1e-3),
    Program("silero_speech", models=1),
    Program("skl2onnx_tables", models=3),
    Program("skl2onnx_text", models=1),
]

OTHERS = [
    Program("ddddocr_words", models=2),
    Program("fastembed_embeddings", models=3),
    Program("onnx_asr_whisper", models=9),
    Program("onnxmltools_boosting", models=6),
    Program("optimum_causal", models=1),
    Program("optimum_causal --io-binding", models=1),
    Program("optimum_whisper", models=2),
    Program("optimum_whisper --io-binding", models=2),
    # Rounding errors build up with the length of the speech, in either engine.
    Program("piper_speech", models=1, tolerance=1e-3),
    Program("rapidocr_page", models=3),
    Program("sentence_transformers_embeddings", models=1),
    Program("ultralytics_detection", models=1),
]


def install_package(library: Path, site: Path) -> None:
    """Puts the package in `site`, where the programs will look first."""
    shutil.copytree(HERE.parent.parent / "python/tachylite", site / "tachylite")
    module = "_native.pyd" if sys.platform == "win32" else "_native.abi3.so"
    shutil.copy(library, site / "tachylite" / module)
    os.environ["PYTHONPATH"] = f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="cargo xtask python-clients", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the programs to run")
    parser.add_argument("--library", type=Path, required=True, help="tachylite-python's")
    parser.add_argument("--folder", type=Path, required=True, help="where the assets are kept")
    parser.add_argument("--rounds", type=int, default=0, help="timed runs after the checked one")
    given = parser.parse_args()
    names = given.names or [""]
    programs = [each for each in QUICK + OTHERS if any(name in each.command for name in names)]
    if not programs:
        parser.error("no program has such a name")

    given.folder.mkdir(parents=True, exist_ok=True)
    assets = [sys.executable, str(HERE / "assets.py")]
    subprocess.run(assets, cwd=given.folder, env=os.environ | PRIVATE, check=True)

    failures = 0
    times = ["onnxruntime, s", "Tachylite, s"] if given.rounds else []
    print("program", "deviation", *times, sep=" | ")
    with tempfile.TemporaryDirectory() as site:
        install_package(given.library, Path(site))
        for program in programs:
            try:
                cells = [f"{program.check(given.folder):.1e}"]
                cells += [f"{side:.2f}" for side in program.seconds(given.folder, given.rounds)]
            except AssertionError as error:
                print(error, file=sys.stderr)
                cells = ["FAILED"]
                failures += 1
            print(program.command, *cells, sep=" | ", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
