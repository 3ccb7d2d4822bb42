"""Measures what lower precision costs in accuracy, and times quantised files against onnxruntime.

The exit status is 1 if Tachylite failed, was wrong, or missed a mark of accuracy. Being slower is
only reported. docs/precision.md gives the method.
"""

import argparse
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import results, rounds
from benchmarks.harness.engines import EngineError
from benchmarks.harness.rounds import Machine, progress
from benchmarks.problems import accuracy, quantised
from testdata import export

Findings = dict[str, object]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench precision", description=__doc__)
    rounds.add_arguments(parser)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where the models are kept")
    add("--only", choices=["accuracy", "speed"], help="default: both")
    add("--seeded", action="store_true", help="seed all weights; use no network; only speed")
    add("--target", default="cpu", help="where accuracy is measured")
    add("--sentences", type=int, default=128, help="how many to embed")
    add("--tokens", type=int, default=1024, help="the length of the text for perplexity")
    timed = list(quantised.QUANTISERS)
    add("--time", nargs="+", choices=timed, default=timed, help="the models to time")
    add("--batches", nargs="+", type=int, default=[1])
    given = parser.parse_args()
    if given.sentences < 1 or given.tokens < 2:
        parser.error("--sentences is at least 1, and --tokens at least 2")
    if given.seeded:
        if given.only == "accuracy":
            parser.error("accuracy is measured with published weights, so not with --seeded")
        given.only = "speed"
    return given


def export_models(names: list[str], given: argparse.Namespace) -> None:
    if failures := export.prepare(names, given.folder, given.seeded):
        sys.exit("\n".join(f"could not export {name}: {why}" for name, why in failures.items()))


def measure_accuracy(given: argparse.Namespace, findings: Findings) -> bool:
    export_models(["minilm"], given)
    with tempfile.TemporaryDirectory() as scratch:
        similarities = accuracy.similarities(given, Path(scratch))
        perplexities = accuracy.perplexities(given, Path(scratch))
    print(accuracy.tables(similarities, perplexities), flush=True)
    findings["similarities"] = [asdict(found) for found in similarities]
    findings["perplexities"] = [asdict(found) for found in perplexities]
    verdicts = [found.passed() for found in similarities]
    return False not in verdicts + [found.passed() for found in perplexities]


def measure_speed(given: argparse.Namespace, findings: Findings) -> bool:
    export_models(given.time, given)
    prepared = [quantised.prepare(name, given) for name in given.time]
    checks = [check for checks, _ in prepared for check in checks]
    workloads = [workload for _, workloads in prepared for workload in workloads]
    print(results.accuracy(checks), flush=True)
    for number in range(given.rounds):
        progress(f"round {number + 1} of {given.rounds}")
        for workload in workloads:
            workload.time_round(number, given.seconds)

    comparisons = [comparison for workload in workloads for comparison in workload.comparisons]
    print(results.latency(comparisons))
    for note in (*map(quantised.verdict, comparisons), *results.notes(checks, comparisons)):
        print(f"- {note}")
    findings.update(results.record(checks, comparisons))
    is_right = all(check.passed() for check in checks if check.engine == "Tachylite")
    return is_right and not any(comparison.ours.failure for comparison in comparisons)


def main() -> int:
    given = parse_arguments()
    machine = Machine(given)
    findings: Findings = {}
    passed = True
    for part, measure in (("accuracy", measure_accuracy), ("speed", measure_speed)):
        if given.only in (None, part):
            passed &= measure(given, findings)
            machine.save(**findings)
    for note in machine.notes():
        print(f"- {note}")
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EngineError as error:
        sys.exit(f"Tachylite failed: {error}")
