"""Tachylite and llama.cpp on one seeded Llama, through their own commands.

Rates are in tokens a second.
"""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from benchmarks.harness import peak_memory
from benchmarks.harness.engines import EngineError, Startup, call
from benchmarks.problems.seeded_llama import FIRST_CHARACTER, Llama


@dataclass(frozen=True)
class Settings:
    """What is the same for both engines."""

    target: str
    threads: int
    tokens: int
    """How many are timed in decode."""
    seconds: float
    timeout: float


class LlamaEngine(Protocol):
    def greedy(self, model: Llama, prompt: list[int], count: int) -> tuple[list[int], Startup]:
        """Some tokens from a new process, and what that took to give the first."""

    def decode(self, model: Llama, past: int, sequences: int) -> float:
        """Over all the sequences, each after a prompt of `past` tokens."""

    def prefill(self, model: Llama, length: int) -> float: ...


def with_peak_memory(command: list[str], timeout: float) -> tuple[str, int]:
    launcher = [sys.executable, "-I", "-S", peak_memory.__file__, str(timeout)]
    output, _, peak = call([*launcher, *command], 2 * timeout).rstrip().rpartition("\n")
    return output, int(peak)


def prompt_of(length: int) -> list[int]:
    """Tokens that the smallest vocabulary has."""
    return [3 + 37 * position % 1000 for position in range(length)]


@dataclass(frozen=True)
class TachyliteCommand:
    binary: Path
    options: tuple[str, ...]
    settings: Settings

    def greedy(self, model: Llama, prompt: list[int], count: int) -> tuple[list[int], Startup]:
        output, peak = with_peak_memory(self._command(model, prompt, count), self.settings.timeout)
        report = json.loads(output)
        return report["tokens"], Startup(report["first_token_ms"] / 1e3, peak)

    def decode(self, model: Llama, past: int, sequences: int) -> float:
        report = self._time(model, past, 1 + self.settings.tokens, f"--sequences={sequences}")
        return sequences * 1e3 / float(report["token_ms"])

    def prefill(self, model: Llama, length: int) -> float:
        return length * 1e3 / float(self._time(model, length, 1)["prompt_ms"])

    def _time(self, model: Llama, length: int, count: int, *extra: str) -> dict[str, Any]:
        command = self._command(model, prompt_of(length), count)
        command += f"--seconds={self.settings.seconds}", *extra
        report: dict[str, Any] = json.loads(call(command, self.settings.timeout))
        return report

    def _command(self, model: Llama, prompt: list[int], count: int) -> list[str]:
        work = f"--prompt={','.join(map(str, prompt))}", f"--tokens={count}"
        options = "--json", f"--target={self.settings.target}", *self.options
        return [str(self.binary), "decode", str(model.onnx_file), *options, *work]


@dataclass(frozen=True)
class LlamaCpp:
    folder: Path
    """It has `llama-bench`, `llama-batched-bench` and `llama-simple`."""
    settings: Settings

    def greedy(self, model: Llama, prompt: list[int], count: int) -> tuple[list[int], Startup]:
        """Its time is the whole process's, since it does not tell when the first token came."""
        text = "".join(chr(FIRST_CHARACTER + token) for token in prompt)
        command, start = self._command("llama-simple", model, f"-n {count} {text}"), time.time()
        output, peak = with_peak_memory(command, self.settings.timeout)
        tokens = [ord(character) - FIRST_CHARACTER for character in output.strip()]
        return tokens[len(prompt) :], Startup(time.time() - start, peak)

    def decode(self, model: Llama, past: int, sequences: int) -> float:
        tokens, threads = self.settings.tokens, self.settings.threads
        if sequences == 1:
            return self._bench(model, f"-p 0 -n {tokens} -d {past}")
        # The first pass is the warm-up. The last is there because the command may end before its
        # logging thread has printed the final line.
        work = f"-npp {past} -ntg {tokens} -npl {sequences},{sequences},1"
        options = f"-c {sequences * (past + tokens)} -fa on -t {threads} --output-format jsonl"
        command = self._command("llama-batched-bench", model, f"{work} {options}")
        lines = call(command, self.settings.timeout).splitlines()
        passes = [json.loads(line) for line in lines if line.startswith("{")]
        if len(passes) < 2:
            raise EngineError("llama-batched-bench printed no result")
        return float(passes[1]["speed_tg"])

    def prefill(self, model: Llama, length: int) -> float:
        return self._bench(model, f"-p {length} -n 0")

    def _bench(self, model: Llama, work: str) -> float:
        options = f"-fa 1 -t {self.settings.threads} -r 3 -o json"
        command = self._command("llama-bench", model, f"{work} {options}")
        (report,) = json.loads(call(command, self.settings.timeout))
        return float(sorted(report["samples_ts"])[1])

    def _command(self, program: str, model: Llama, options: str) -> list[str]:
        layers = "-ngl", "99" if self.settings.target == "gpu" else "0"
        return [str(self.folder / program), "-m", str(model.gguf_file), *layers, *options.split()]
