"""Times Tachylite and llama.cpp in turn on seeded language models of real sizes.

Both engines' greedy tokens are first checked against onnxruntime, on a small model in each format.
The exit status is 1 if Tachylite failed or was wrong; a peer's failure is only reported.
docs/internals/benchmarks.md gives the method.
"""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.decoding import MOST_REGRET, Reference, TokenCheck
from benchmarks.harness import results, rounds
from benchmarks.harness.decoders import onnxruntime_generator
from benchmarks.harness.engines import EngineError
from benchmarks.harness.llama_engines import (
    LlamaCpp,
    LlamaEngine,
    Settings,
    TachyliteCommand,
    prompt_of,
)
from benchmarks.harness.processor import ProcessorError
from benchmarks.harness.results import figure
from benchmarks.harness.rounds import Machine, cpu_options, progress
from benchmarks.kernels import copy_bandwidth
from benchmarks.problems.seeded_llama import FORMATS, SIZES, Llama, write_gguf, write_onnx
from testdata.data_sets import DataSet

OURS, PEER, ONNXRUNTIME = "Tachylite", "llama.cpp", "onnxruntime"
MEASURES = ("start", "decode", "prefill", "sequences")
SHORT_PROMPT = prompt_of(8)
CHECKED_TOKENS = 16


def write_missing(models: list[Llama], has_peer: bool) -> None:
    jobs = {model.onnx_file: partial(write_onnx, model) for model in models}
    jobs |= {model.gguf_file: partial(write_gguf, model) for model in models if has_peer}
    with ProcessPoolExecutor(rounds.usable_cores()) as pool:
        for job in [pool.submit(job) for file, job in jobs.items() if not file.exists()]:
            job.result()


def leading_matches(ours: list[int], theirs: list[int]) -> int:
    return int(np.cumprod([left == right for left, right in zip(ours, theirs, strict=False)]).sum())


def check(model: Llama, engines: dict[str, LlamaEngine], target: str) -> list[TokenCheck]:
    """The prompt is long enough for the positions to matter."""
    reference = Reference(model.onnx_file, prompt_of(100), CHECKED_TOKENS)
    verdicts = [TokenCheck(str(model), title, target) for title in engines]
    for verdict, engine in zip(verdicts, engines.values(), strict=True):
        try:
            tokens, _ = engine.greedy(model, reference.prompt, CHECKED_TOKENS)
            if len(tokens) != CHECKED_TOKENS:
                raise EngineError(f"it gave {len(tokens)} tokens")
        except EngineError as error:
            verdict.failure = str(error)
            continue
        verdict.same = leading_matches(tokens, reference.tokens)
        verdict.regret = reference.regret(np.array(tokens))
        verdict.passed = verdict.regret <= MOST_REGRET
    return verdicts


class ModelBench:
    """One model, and what each engine has reached on it in each round."""

    def __init__(self, model: Llama, arguments: argparse.Namespace) -> None:
        self.model, self.arguments = model, arguments
        self.figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.tokens: dict[str, list[int]] = {}
        self.failures: dict[str, str] = {}

    def measure(self, what: str, title: str, engine: LlamaEngine) -> float:
        model, given = self.model, self.arguments
        match what:
            case "decode":
                return engine.decode(model, given.past, 1)
            case "sequences":
                return engine.decode(model, given.past, given.sequences)
            case "prefill":
                return engine.prefill(model, given.prefill)
        self.tokens[title], start = engine.greedy(model, SHORT_PROMPT, CHECKED_TOKENS)
        self.figures["memory"][title].append(start.peak_bytes or 0)
        return start.seconds

    def start_onnxruntime(self) -> None:
        load = partial(onnxruntime_generator, self.model.onnx_file, self.arguments.threads)
        with tempfile.TemporaryDirectory() as folder:
            work = DataSet(Path(folder, "work"))
            work.write("input", {"prompt": np.array(SHORT_PROMPT), "count": np.array(1)})
            start = rounds.isolated(load, self.arguments).start(work, Path(folder))
        self.figures["start"][ONNXRUNTIME].append(start.seconds)
        self.figures["memory"][ONNXRUNTIME].append(start.peak_bytes or 0)

    def time_round(self, engines: list[tuple[str, LlamaEngine]]) -> None:
        # A start comes last, when the other runs have left their pipelines in the caches.
        for what in sorted(self.arguments.measures, key=lambda what: what == "start"):
            for title, engine in engines:
                try:
                    self.figures[what][title].append(self.measure(what, title, engine))
                except EngineError as error:
                    self.failures[f"{self.model}, {what}, {title}"] = str(error)
            progress(f"{self.model}, {what}: {self.cell(what)} against {self.cell(what, PEER)}")
        if "start" in self.arguments.measures and self.arguments.target == "cpu":
            try:
                self.start_onnxruntime()
            except EngineError as error:
                self.failures[f"{self.model}, start, {ONNXRUNTIME}"] = str(error)

    def median(self, what: str, title: str = OURS) -> float | None:
        values = self.figures[what][title]
        return statistics.median(values) if values else None

    def cell(self, what: str, title: str = OURS, unit: float | None = 1) -> str:
        value = self.median(what, title)
        return figure(value / unit) if value and unit else ""

    def compared(self, what: str) -> list[str]:
        ratio = self.cell(what, unit=self.median(what, PEER))
        return [self.cell(what), self.cell(what, PEER), ratio]

    def speed_row(self, gbps: float | None) -> list[str]:
        rate = self.median("decode")
        share = f"{rate * self.model.token_bytes() / 1e9 / gbps:.0%}" if rate and gbps else ""
        rates = *self.compared("decode"), share, *self.compared("prefill")
        gain = self.cell("sequences", unit=rate)
        return [str(self.model), *rates, *self.compared("sequences"), gain]

    def start_row(self) -> list[str]:
        file = self.model.onnx_file.with_suffix(".data").stat().st_size
        times = (self.cell("start", title) for title in (OURS, ONNXRUNTIME, PEER))
        peaks = (self.cell("memory", title, 2**20) for title in (OURS, ONNXRUNTIME, PEER))
        same = str(leading_matches(*self.tokens.values())) if len(self.tokens) == 2 else ""
        return [str(self.model), *times, *peaks, self.cell("memory", unit=file), same]


def bandwidth(machine: Machine, target: str) -> float | None:
    """The GB/s that the target's memory gives, where that can be measured."""
    if target == "gpu":
        return copy_bandwidth() if torch.cuda.is_available() else None
    with suppress(ProcessorError):
        return machine.limits().gbps
    return None


def print_tables(benches: list[ModelBench], gbps: float | None, given: argparse.Namespace) -> None:
    peer, limit = [PEER, "ratio"], f"share of {figure(gbps)} GB/s" if gbps else "share"
    header = ["model", f"decode after {given.past}", *peer, limit, f"prefill of {given.prefill}"]
    header += [*peer, f"{given.sequences} sequences", *peer, "over one sequence"]
    print(results.table(header, [bench.speed_row(gbps) for bench in benches]))
    header = ["model", "file to first token, s", ONNXRUNTIME, f"{PEER}, whole process"]
    header += ["peak MiB", ONNXRUNTIME, PEER, "peak over file"]
    header += [f"of {CHECKED_TOKENS} tokens, the same as {PEER}'s"]
    print(results.table(header, [bench.start_row() for bench in benches]))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench language_models", description=__doc__)
    rounds.add_arguments(parser)
    add = parser.add_argument
    names = [f"{size}:{format}" for size in SIZES for format in FORMATS]
    add("--folder", type=Path, required=True, help="where the models are kept")
    add("--models", nargs="+", choices=names, default=["1b:f16", "1b:int4", "8b:f16", "8b:int4"])
    add("--target", choices=["cpu", "gpu"], default="gpu")
    add("--llama-cpp", type=Path, help="the folder of llama.cpp's commands, built for the target")
    add("--measures", nargs="*", choices=MEASURES, default=MEASURES, help="with none, only check")
    add("--past", type=int, default=512, help="the length of the prompt before decode")
    add("--tokens", type=int, default=64, help="how many are timed in decode")
    add("--prefill", type=int, default=4096, help="the length of the prompt that is timed")
    add("--sequences", type=int, default=16, help="how many share a step")
    return parser.parse_args()


def main() -> int:
    given = parse_arguments()
    machine = Machine(given)
    settings = Settings(given.target, given.threads, given.tokens, given.seconds, given.timeout)
    engines: dict[str, LlamaEngine] = {
        OURS: TachyliteCommand(given.tachylite, cpu_options(given), settings)
    }
    if given.llama_cpp:
        engines[PEER] = LlamaCpp(given.llama_cpp, settings)

    progress("writing the models, and checking tokens")
    given.folder.mkdir(parents=True, exist_ok=True)
    pairs = (name.split(":") for name in given.models)
    models = [Llama(size, format, given.folder) for size, format in pairs]
    small = list(dict.fromkeys(replace(model, name="tiny") for model in models))
    write_missing(models + small, PEER in engines)
    verdicts = [verdict for model in small for verdict in check(model, engines, given.target)]
    header = ["model", "engine", "target", "same tokens", "regret", "verdict"]
    print(results.table(header, [verdict.row() for verdict in verdicts]), flush=True)

    gbps, turns = bandwidth(machine, given.target), list(engines.items())
    benches = [ModelBench(model, given) for model in models]
    for _ in range(given.rounds):
        for bench in benches:
            bench.time_round(turns)
            figures = {str(bench.model): bench.figures for bench in benches}
            machine.save(gbps=gbps, figures=figures, verdicts=list(map(asdict, verdicts)))
        turns.reverse()
    print_tables(benches, gbps, given)

    failures = {f"{each.model}, {each.engine}": each.failure for each in verdicts if each.failure}
    failures |= {place: why for bench in benches for place, why in bench.failures.items()}
    for note in (*machine.notes(), *(f"{place}: {why}" for place, why in failures.items())):
        print(f"- {note}")
    is_right = all(verdict.passed for verdict in verdicts if verdict.engine == OURS)
    return 0 if is_right and not any(place.endswith(OURS) for place in failures) else 1


if __name__ == "__main__":
    sys.exit(main())
