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

import heats
import results
from bench_kernels import copy_bandwidth
from data_sets import Array, DataSet
from decoders.contenders import MATCHES, Match, Subject, TachyliteDecoder
from decoders.files import PROMPTS, LanguageModel
from decoders.greedy import Greedy, all_logits
from engines import Engine, EngineError
from heats import Heat, Machine, cpu_options, progress
from processor import ProcessorError
from results import Race, Side, figure

MOST_REGRET = 2e-2
"""Below f32, rounding may swap tokens whose logits are as close as this share of their range."""


class Judge:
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
class Verdict:
    """One engine's tokens."""

    model: str
    engine: str
    setting: str
    same: int = 0
    """How many are the judge's, up to the first that is not."""
    regret: float = math.inf
    passed: bool = False
    failure: str | None = None

    def row(self) -> list[str]:
        word = "ok" if self.passed else "FAILED" if self.failure else "WRONG"
        return [self.model, self.engine, self.setting, str(self.same), f"{self.regret:.1e}", word]


class Contest:
    """One model: its files, their judges, and the engines that take turns on it."""

    def __init__(
        self, name: str, matches: list[Match], arguments: argparse.Namespace, folder: Path
    ) -> None:
        self.arguments = arguments
        self.model = LanguageModel(name, arguments.folder, arguments.seeded)
        self.heat = Heat(DataSet(folder / name))
        work = {"prompt": np.array(PROMPTS[name]), "count": np.array(arguments.tokens)}
        self.heat.data_set.write("input", work)
        self.files = {match: self.model.file(match.precision == "int4") for match in matches}
        self.verdicts: list[Verdict] = []
        self.token_bytes: dict[str, int] = {}

    def tachylite(self, match: Match, file: Path) -> Engine:
        given = self.arguments
        options = (*match.options(), *cpu_options(given))
        return TachyliteDecoder(given.tachylite, file, options, given.timeout)

    def check(self, judge: Judge, title: str, match: Match, engine: Engine) -> Verdict:
        verdict = Verdict(self.model.name, title, match.setting())
        try:
            (tokens,) = engine.outputs(self.heat.data_set)
            if len(tokens) != len(judge.tokens):
                raise EngineError(f"it gave {len(tokens)} tokens")
        except EngineError as error:
            return replace(verdict, failure=str(error))
        verdict.same = int(np.cumprod(tokens == judge.tokens).sum())
        verdict.regret = judge.regret(tokens)
        is_exact = match.precision == "f32"
        verdict.passed = verdict.same == len(tokens) if is_exact else verdict.regret <= MOST_REGRET
        return verdict

    def enter(self, file: Path, checks_gpu: bool) -> None:
        """Checks every engine that reads this file, and enters it in the heat."""
        given = self.arguments
        matches = [match for match, own in self.files.items() if own == file]
        subject = Subject(self.model, file, given.threads)
        peers = {match: heats.isolated(partial(match.load, subject), given) for match in matches}
        settings = {match.setting(): match for match in matches}
        if checks_gpu and "cpu int4" not in settings:
            settings["gpu f32"] = replace(matches[0], target="gpu", precision="f32")
        entries = [("Tachylite", match, self.tachylite(match, file)) for match in settings.values()]
        entries += [(match.title, match, peer) for match, peer in peers.items()]

        judge = Judge(file, PROMPTS[self.model.name], given.tokens)
        with ThreadPoolExecutor(heats.usable_cores()) as pool:
            verdicts = list(pool.map(lambda entry: self.check(judge, *entry), entries))
        self.verdicts += verdicts
        for (match, peer), verdict in zip(peers.items(), verdicts[len(settings) :], strict=True):
            ours, theirs = map(self.heat.side_of, (self.tachylite(match, file), peer))
            is_wrong = verdict.regret > results.GROSS_DEVIATION
            theirs.failure = verdict.failure or ("it computes something else" if is_wrong else None)
            self.heat.races.append(
                Race(self.model.name, 1, match.setting(), match.title, ours, theirs)
            )
            self.token_bytes[match.setting()] = judge.weight_bytes // (
                1 + (match.precision == "f16")
            )

    def rows(self, limits: dict[str, float]) -> list[list[str]]:
        def rate(side: Side) -> float | None:
            is_timed = side.rounds and not side.failure
            count: int = self.arguments.tokens
            return count * 1e3 / statistics.median(side.medians()) if is_timed else None

        def row(race: Race) -> list[str]:
            ours, ratio = rate(race.ours), race.ratio()
            gbps = ours and ours * self.token_bytes[race.setting] / 1e9
            limit = limits.get(race.setting.split()[0])
            amounts = ours, gbps, rate(race.theirs), ratio and 1 / ratio
            cells = [figure(amount) if amount else "" for amount in amounts]
            share = f"{gbps / limit:.0%} of {figure(limit)}" if gbps and limit else ""
            return [race.model, race.setting, *cells[:2], share, race.peer, *cells[2:]]

        return [row(race) for race in self.heat.races]


def bandwidths(machine: Machine, matches: list[Match]) -> dict[str, float]:
    """The GB/s that each target's memory gives, where that can be measured."""
    limits, targets = {}, {match.target for match in matches}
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
    heats.add_arguments(parser)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where the models are kept")
    add("--models", nargs="+", choices=list(PROMPTS), default=list(PROMPTS))
    add("--seeded", action="store_true", help="seed all weights; use no network")
    add("--peers", nargs="+", choices=list(MATCHES), help="default: those the hardware suits")
    add("--tokens", type=int, default=64, help="how many to make, at least 2")
    add("--check-gpu", action="store_true", help="check f32 tokens even on a software GPU")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens is at least 2")
    return arguments


def main(folder: Path) -> int:
    arguments = parse_arguments()
    machine = Machine(arguments)
    suited = [name for name, match in MATCHES.items() if match.target == "cpu" or machine.has_gpu()]
    matches = [MATCHES[name] for name in arguments.peers or suited]

    progress("writing the models, and checking tokens")
    with ThreadPoolExecutor(heats.usable_cores()) as pool:

        def prepare(name: str) -> Contest:
            contest = Contest(name, matches, arguments, folder)
            for file in dict.fromkeys(contest.files.values()):
                contest.enter(file, arguments.check_gpu or machine.has_gpu())
            return contest

        contests = list(pool.map(prepare, arguments.models))
    verdicts = [verdict for contest in contests for verdict in contest.verdicts]
    header = ["model", "engine", "setting", "same tokens", "regret", "verdict"]
    print(results.table(header, [verdict.row() for verdict in verdicts]), flush=True)

    races = [race for contest in contests for race in contest.heat.races]
    for number in range(arguments.rounds):
        progress(f"round {number + 1} of {arguments.rounds}")
        for contest in contests:
            contest.heat.time_round(number, arguments.seconds)
        machine.save(**results.record([], races), verdicts=list(map(asdict, verdicts)))
    if arguments.rounds:
        limits = bandwidths(machine, matches)
        header = ["model", "setting", "tokens/s", "GB/s of weights", "share of the limit"]
        header += ["peer", "its tokens/s", "speed ratio"]
        print(results.table(header, [row for contest in contests for row in contest.rows(limits)]))

    failed = (verdict for verdict in verdicts if verdict.failure)
    failures = [f"{verdict.model}, {verdict.engine}: {verdict.failure}" for verdict in failed]
    for note in (*machine.notes(), *results.notes([], races), *failures):
        print(f"- {note}")
    right = all(verdict.passed for verdict in verdicts if verdict.engine == "Tachylite")
    return 0 if right and not any(race.ours.failure for race in races) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
