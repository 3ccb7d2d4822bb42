"""Checks the tokens of greedy decoding, then times Tachylite and its peers in turn.

The exit status is 1 if Tachylite failed or was wrong; a peer's failure is only reported.
docs/performance.md gives the method.
"""

import argparse
import math
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.harness import results, rounds
from benchmarks.harness.decoders import SETUPS, Setup, Subject, TachyliteDecoder
from benchmarks.harness.engines import Engine, EngineError
from benchmarks.harness.processor import ProcessorError
from benchmarks.harness.results import Comparison, Timings, figure
from benchmarks.harness.rounds import Machine, Workload, cpu_options, progress
from benchmarks.kernels import copy_bandwidth
from testdata.data_sets import Array, DataSet
from testdata.decoders.files import PROMPTS, LanguageModel
from testdata.decoders.greedy import Greedy, all_logits

MOST_REGRET = 2e-2
"""Below f32, rounding may swap tokens whose logits are as close as this share of their range."""


class Reference:
    """onnxruntime with no rewrites, computing in f32 whatever a file's weights are."""

    def __init__(self, file: Path, prompt: list[int], count: int) -> None:
        model = onnx.load(file)
        for entry in (entry for node in model.graph.node for entry in node.attribute):
            if entry.name == "accuracy_level":
                entry.i = 0
        self.weight_bytes = multiplied_bytes(model.graph)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self.prompt = prompt
        self.tokens = Greedy(self.session).tokens(prompt, count)

    def regret(self, tokens: Array) -> float:
        """How far the worst choice is below the best after the engine's own earlier tokens."""
        logits = all_logits(self.session, self.prompt + tokens[:-1].tolist())[-len(tokens) :]
        shortfalls = logits.max(1) - logits[np.arange(len(tokens)), tokens]
        return float((shortfalls / np.ptp(logits, axis=1)).max())


def multiplied_bytes(graph: onnx.GraphProto) -> int:
    """The weights that every token reads in full, unlike the tables of embeddings."""
    readers = ("MatMul", "Gemm", "MatMulNBits", "Transpose")
    names = {name for node in graph.node if node.op_type in readers for name in node.input}
    weights = (tensor for tensor in graph.initializer if tensor.name in names)
    size = onnx.helper.tensor_dtype_to_np_dtype
    return sum(math.prod(tensor.dims) * size(tensor.data_type).itemsize for tensor in weights)


@dataclass
class TokenCheck:
    """One engine's tokens."""

    model: str
    engine: str
    setting: str
    same: int = 0
    """How many are the reference's, up to the first that is not."""
    regret: float = math.inf
    passed: bool = False
    failure: str | None = None

    def row(self) -> list[str]:
        word = "ok" if self.passed else "FAILED" if self.failure else "WRONG"
        return [self.model, self.engine, self.setting, str(self.same), f"{self.regret:.1e}", word]


class ModelBench:
    """One model: its files, their references, and the engines that take turns on it."""

    def __init__(
        self, name: str, setups: list[Setup], arguments: argparse.Namespace, folder: Path
    ) -> None:
        self.arguments = arguments
        self.model = LanguageModel(name, arguments.folder, arguments.seeded)
        self.workload = Workload(DataSet(folder / name))
        work = {"prompt": np.array(PROMPTS[name]), "count": np.array(arguments.tokens)}
        self.workload.data_set.write("input", work)
        self.files = {setup: self.model.file(setup.precision == "int4") for setup in setups}
        self.verdicts: list[TokenCheck] = []
        self.token_bytes: dict[str, int] = {}

    def tachylite(self, setup: Setup, file: Path) -> Engine:
        given = self.arguments
        options = (*setup.options(), *cpu_options(given))
        return TachyliteDecoder(given.tachylite, file, options, given.timeout)

    def check(self, reference: Reference, title: str, setup: Setup, engine: Engine) -> TokenCheck:
        verdict = TokenCheck(self.model.name, title, setup.setting())
        try:
            (tokens,) = engine.outputs(self.workload.data_set)
            if len(tokens) != len(reference.tokens):
                raise EngineError(f"it gave {len(tokens)} tokens")
        except EngineError as error:
            return replace(verdict, failure=str(error))
        verdict.same = int(np.cumprod(tokens == reference.tokens).sum())
        verdict.regret = reference.regret(tokens)
        is_exact = setup.precision == "f32"
        verdict.passed = verdict.same == len(tokens) if is_exact else verdict.regret <= MOST_REGRET
        return verdict

    def add_engines(self, file: Path, checks_gpu: bool) -> None:
        """Checks every engine that reads this file, and adds it to the workload."""
        given = self.arguments
        setups = [setup for setup, own in self.files.items() if own == file]
        subject = Subject(self.model, file, given.threads)
        peers = {setup: rounds.isolated(partial(setup.load, subject), given) for setup in setups}
        settings = {setup.setting(): setup for setup in setups}
        if checks_gpu and "cpu int4" not in settings:
            settings["gpu f32"] = replace(setups[0], target="gpu", precision="f32")
        entries = [("Tachylite", setup, self.tachylite(setup, file)) for setup in settings.values()]
        entries += [(setup.title, setup, peer) for setup, peer in peers.items()]

        reference = Reference(file, PROMPTS[self.model.name], given.tokens)
        with ThreadPoolExecutor(rounds.usable_cores()) as pool:
            verdicts = list(pool.map(lambda entry: self.check(reference, *entry), entries))
        self.verdicts += verdicts
        for (setup, peer), verdict in zip(peers.items(), verdicts[len(settings) :], strict=True):
            ours, theirs = map(self.workload.timings_of, (self.tachylite(setup, file), peer))
            is_wrong = verdict.regret > results.GROSS_DEVIATION
            theirs.failure = verdict.failure or ("it computes something else" if is_wrong else None)
            self.workload.comparisons.append(
                Comparison(self.model.name, 1, setup.setting(), setup.title, ours, theirs)
            )
            self.token_bytes[setup.setting()] = reference.weight_bytes // (
                1 + (setup.precision == "f16")
            )

    def rows(self, limits: dict[str, float]) -> list[list[str]]:
        def rate(timings: Timings) -> float | None:
            is_timed = timings.rounds and not timings.failure
            count: int = self.arguments.tokens
            return count * 1e3 / statistics.median(timings.medians()) if is_timed else None

        def row(comparison: Comparison) -> list[str]:
            ours, ratio = rate(comparison.ours), comparison.ratio()
            gbps = ours and ours * self.token_bytes[comparison.setting] / 1e9
            limit = limits.get(comparison.setting.split()[0])
            amounts = ours, gbps, rate(comparison.theirs), ratio and 1 / ratio
            cells = [figure(amount) if amount else "" for amount in amounts]
            share = f"{gbps / limit:.0%} of {figure(limit)}" if gbps and limit else ""
            return [
                comparison.model,
                comparison.setting,
                *cells[:2],
                share,
                comparison.peer,
                *cells[2:],
            ]

        return [row(comparison) for comparison in self.workload.comparisons]


def bandwidths(machine: Machine, setups: list[Setup]) -> dict[str, float]:
    """The GB/s that each target's memory gives, where that can be measured."""
    limits, targets = {}, {setup.target for setup in setups}
    if "gpu" in targets and torch.cuda.is_available():
        limits["gpu"] = copy_bandwidth()
    if "cpu" in targets:
        try:
            limits["cpu"] = machine.limits().gbps
        except ProcessorError as error:
            progress(f"could not measure the limits: {error}")
    return limits


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask bench decoding", description=__doc__)
    rounds.add_arguments(parser)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where the models are kept")
    add("--models", nargs="+", choices=list(PROMPTS), default=list(PROMPTS))
    add("--seeded", action="store_true", help="seed all weights; use no network")
    add("--peers", nargs="+", choices=list(SETUPS), help="default: those the hardware suits")
    add("--tokens", type=int, default=64, help="how many to make, at least 2")
    add("--check-gpu", action="store_true", help="check f32 tokens even on a software GPU")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens is at least 2")
    return arguments


def main(folder: Path) -> int:
    arguments = parse_arguments()
    machine = Machine(arguments)
    suited = [name for name, setup in SETUPS.items() if setup.target == "cpu" or machine.has_gpu()]
    setups = [SETUPS[name] for name in arguments.peers or suited]

    progress("writing the models, and checking tokens")
    with ThreadPoolExecutor(rounds.usable_cores()) as pool:

        def prepare(name: str) -> ModelBench:
            bench = ModelBench(name, setups, arguments, folder)
            for file in dict.fromkeys(bench.files.values()):
                bench.add_engines(file, arguments.check_gpu or machine.has_gpu())
            return bench

        benches = list(pool.map(prepare, arguments.models))
    verdicts = [verdict for bench in benches for verdict in bench.verdicts]
    header = ["model", "engine", "setting", "same tokens", "regret", "verdict"]
    print(results.table(header, [verdict.row() for verdict in verdicts]), flush=True)

    comparisons = [comparison for bench in benches for comparison in bench.workload.comparisons]
    for number in range(arguments.rounds):
        progress(f"round {number + 1} of {arguments.rounds}")
        for bench in benches:
            bench.workload.time_round(number, arguments.seconds)
        machine.save(**results.record([], comparisons), verdicts=list(map(asdict, verdicts)))
    if arguments.rounds:
        limits = bandwidths(machine, setups)
        header = ["model", "setting", "tokens/s", "GB/s of weights", "share of the limit"]
        header += ["peer", "its tokens/s", "speed ratio"]
        print(results.table(header, [row for bench in benches for row in bench.rows(limits)]))

    failed = (verdict for verdict in verdicts if verdict.failure)
    failures = [f"{verdict.model}, {verdict.engine}: {verdict.failure}" for verdict in failed]
    for note in (*machine.notes(), *results.notes([], comparisons), *failures):
        print(f"- {note}")
    right = all(verdict.passed for verdict in verdicts if verdict.engine == "Tachylite")
    return 0 if right and not any(comparison.ours.failure for comparison in comparisons) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
