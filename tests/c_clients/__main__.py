"""Runs each client under onnxruntime's library and Tachylite's, and compares what it prints.

Words must be equal, and numbers close. A line `time SECONDS WHAT` goes into the table instead.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

import numpy as np

from benchmarks.harness.results import figure, table
from c_clients import models
from c_clients.clients import CLIENTS, Client, Places, compiled

VALGRIND = ["valgrind", "--quiet", "--error-exitcode=1", "--leak-check=full", "--fair-sched=yes"]
LEAKS = ["--show-leak-kinds=definite,indirect", "--errors-for-leak-kinds=definite,indirect"]


def run(client: Client, library: Path, **variables: str) -> subprocess.CompletedProcess[str]:
    client.slot.unlink(missing_ok=True)
    client.slot.symlink_to(library)
    environment = {**os.environ, **client.environment, **variables}
    done = subprocess.run(client.command, env=environment, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stdout[-500:]}{done.stderr[-5000:]}\n{client.command} failed on {library}")
    return done


def split(line: str) -> tuple[list[str], list[float]]:
    """The words, with a gap for each number, and the numbers."""
    words, numbers = [], []
    for word in line.split():
        try:
            numbers.append(float(word))
            words.append("")
        except ValueError:
            words.append(word)
    return words, numbers


def differences(expected: str, actual: str, tolerance: float) -> list[str]:
    def results(text: str) -> list[str]:
        return [line for line in text.splitlines() if not line.startswith("time ")]

    def agree(theirs: str, ours: str) -> bool:
        (words, numbers), (our_words, our_numbers) = split(theirs), split(ours)
        fractions = [abs(number) for number in numbers if not number.is_integer()]
        limit = tolerance * max(fractions, default=0)
        return words == our_words and np.allclose(our_numbers, numbers, rtol=0, atol=limit)

    pairs = zip_longest(results(expected), results(actual), fillvalue="nothing")
    wrong = (pair for pair in pairs if not agree(*pair))
    return [f"  onnxruntime: {theirs[:300]}\n  Tachylite:   {ours[:300]}" for theirs, ours in wrong]


def check(name: str, client: Client, library: Path) -> bool:
    expected = run(client, client.original).stdout
    actual = run(client, library, TACHYLITE_LOG="info")
    faults = differences(expected, actual.stdout, client.tolerance)
    if not expected or "tachylite: info: a session runs on" not in actual.stderr:
        faults.append("  it printed nothing, or did not use Tachylite")
    print(f"{name}: {'DIFFERS' if faults else 'the same'}", *faults, sep="\n", flush=True)
    return not faults


def time_rows(name: str, client: Client, library: Path, rounds: int) -> list[list[str]]:
    times: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for _ in range(rounds):
        for side, path in enumerate([library, client.original]):
            for line in run(client, path).stdout.splitlines():
                if line.startswith("time "):
                    _, seconds, what = line.split(maxsplit=2)
                    times[what][side].append(float(seconds))

    def row(what: str) -> list[str]:
        ours, theirs = map(statistics.median, times[what])
        scale, unit = (1e3, "ms") if theirs > 1e-3 else (1e6, "µs")
        cells = [f"{figure(scale * seconds)} {unit}" for seconds in (ours, theirs)]
        return [name, what, *cells, figure(ours / theirs)]

    return [row(what) for what in times]


def check_under_valgrind(places: Places, sessions: int) -> None:
    for client in compiled(places, "tour"), compiled(places, "calls", "1", str(sessions)):
        client.command[:0] = [*VALGRIND, *LEAKS]
        # Vulkan's loader, layers and drivers have findings of their own.
        client.environment["LD_LIBRARY_PATH"] = client.slot.parent
        run(client, places.library, VK_DRIVER_FILES=os.devnull, VK_LOADER_LAYERS_DISABLE="~all~")
    print(f"valgrind: no fault and no leak, in the tour and in {sessions} sessions")


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask c-clients", description=__doc__)
    parser.add_argument("clients", nargs="*", help=f"some of {', '.join(CLIENTS)}")
    parser.add_argument("--library", type=Path, required=True, help="Tachylite's")
    parser.add_argument("--installed", type=Path, required=True, help="xtask's folder")
    parser.add_argument("--rounds", type=int, default=0, help="of timing, after the comparison")
    parser.add_argument("--valgrind", type=int, metavar="SESSIONS", help="run only that check")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=given.installed) as scratch:
        places = Places(given.installed, Path(scratch), given.library.resolve())
        models.write(places.scratch)
        if given.valgrind:
            return check_under_valgrind(places, given.valgrind)
        verdicts, rows = [], []
        for name in given.clients or CLIENTS:
            client = CLIENTS[name](places)
            verdicts.append(check(name, client, places.library))
            rows += time_rows(name, client, places.library, given.rounds)
    if rows:
        print(table(["client", "work", "Tachylite", "onnxruntime", "ratio"], rows))
    sys.exit(0 if all(verdicts) else 1)


main()
