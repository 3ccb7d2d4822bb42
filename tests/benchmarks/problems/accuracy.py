"""What lower precision does to published models on real text."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.harness.engines import Tachylite
from benchmarks.harness.results import table
from benchmarks.harness.rounds import cpu_options, progress
from benchmarks.problems import prose
from testdata.data_sets import Array, Arrays, DataSet, Oracle
from testdata.decoders.files import SMOLLM2, LanguageModel
from testdata.decoders.greedy import all_logits, step_inputs, zero_caches
from testdata.zoo import MODELS

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CALIBRATION_SENTENCES = 64

LEAST_COSINE = {"f16": 0.999, "int8": 0.98}
"""Of the worst sentence."""

MOST_PERPLEXITY_CHANGE = 0.02


def word(passed: bool | None) -> str:
    return "" if passed is None else "ok" if passed else "MISSED"


@dataclass(frozen=True)
class Similarity:
    """One setting's embeddings, against those of onnxruntime in f32."""

    setting: str
    mean: float
    worst: float
    mark: float | None

    def passed(self) -> bool | None:
        return None if self.mark is None else self.worst >= self.mark

    def row(self) -> list[str]:
        cosines = f"{self.mean:.6f}", f"{self.worst:.6f}"
        return [self.setting, *cosines, str(self.mark or ""), word(self.passed())]


@dataclass(frozen=True)
class Perplexity:
    """Tachylite's on one file, beside onnxruntime's on that file as it stands."""

    setting: str
    ours: float
    theirs: float
    mark: float | None

    def change(self) -> float:
        return self.ours / self.theirs - 1

    def passed(self) -> bool | None:
        return None if self.mark is None else abs(self.change()) <= self.mark

    def row(self) -> list[str]:
        figures = f"{self.ours:.3f}", f"{self.theirs:.3f}", f"{self.change():+.2%}"
        mark = f"±{self.mark:.0%}" if self.mark else ""
        return [self.setting, *figures, mark, word(self.passed())]


def first_output(given: argparse.Namespace, file: Path, inputs: DataSet, *options: str) -> Array:
    progress(f"{file.parent.name}/{file.name} {' '.join(options)}")
    options = (f"--target={given.target}", *cpu_options(given), *options)
    return Tachylite(given.tachylite, file, options, True, False, given.timeout).outputs(inputs)[0]


def embeddings(states: Array, mask: Array) -> Array:
    """The mean of each sentence's tokens, with length 1."""
    sums: Array = (states.astype(np.float64) * mask[..., None]).sum(1)
    lengths: Array = np.linalg.norm(sums, axis=1, keepdims=True)
    return sums / lengths


def similarities(given: argparse.Namespace, scratch: Path) -> list[Similarity]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def encode(sentences: list[str]) -> Arrays:
        arrays = tokenizer(sentences, padding=True, return_tensors="np")
        return {name: arrays[name] for name in MODELS["minilm"].inputs.axes()}

    # No paragraph gives sentences to both.
    paragraphs = prose.paragraphs()
    seen = prose.sentences(paragraphs[: len(paragraphs) // 2], CALIBRATION_SENTENCES)
    unseen = prose.sentences(paragraphs[len(paragraphs) // 2 :], given.sentences)
    samples = scratch / "samples"
    for number, sentence in enumerate(seen):
        DataSet(samples / str(number)).write("input", encode([sentence]))

    file, batch = given.folder / "minilm" / "model.onnx", DataSet(scratch / "sentences")
    inputs = encode([sentence for sentence in unseen if sentence not in seen])
    Oracle(file).record(batch, inputs)
    mask = inputs["attention_mask"]
    expected = embeddings(next(iter(batch.read("output").values())), mask)

    def measure(setting: str, precision: str, *options: str) -> Similarity:
        states = first_output(given, file, batch, f"--precision={precision}", *options)
        cosines = (embeddings(states, mask) * expected).sum(1)
        mean, worst = float(cosines.mean()), float(cosines.min())
        return Similarity(setting, mean, worst, LEAST_COSINE.get(precision))

    return [
        measure("f16", "f16"),
        measure("bf16", "bf16"),
        measure("int8, calibrated", "int8", f"--calibration={samples}"),
        measure("int8, weights only", "int8"),
        measure("int4", "int4"),
    ]


def perplexity(logits: Array, tokens: list[int]) -> float:
    """`logits` has a row for what follows each token."""
    losses = (
        np.logaddexp.reduce(row, dtype=np.float64) - row[token]
        for row, token in zip(logits[:-1], tokens[1:], strict=True)
    )
    return math.exp(sum(losses) / (len(tokens) - 1))


def perplexities(given: argparse.Namespace, scratch: Path) -> list[Perplexity]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    text = "\n\n".join(prose.paragraphs())
    tokens = tokenizer(text, truncation=True, max_length=given.tokens)["input_ids"]
    model, prompt = LanguageModel("smollm2", given.folder, False), DataSet(scratch / "prompt")

    def of_onnxruntime(file: Path) -> float:
        """Also writes the inputs that the file takes."""
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        names = [port.name for port in session.get_inputs()]
        inputs = step_inputs(set(names), tokens, 0) | zero_caches(session, 0)
        prompt.write("input", {name: inputs[name] for name in names})
        return perplexity(all_logits(session, tokens), tokens)

    def of_tachylite(file: Path, *options: str) -> float:
        return perplexity(first_output(given, file, prompt, *options)[0], tokens)

    quantised, plain = model.file(int4=True), model.file()
    theirs = of_onnxruntime(quantised)
    found = [Perplexity("int4 file", of_tachylite(quantised), theirs, MOST_PERPLEXITY_CHANGE)]
    theirs = of_onnxruntime(plain)
    for precision in ("f16", "int8", "int4"):
        ours = of_tachylite(plain, f"--precision={precision}")
        found.append(Perplexity(f"f32 file, --precision {precision}", ours, theirs, None))
    return found


def tables(similarities: list[Similarity], perplexities: list[Perplexity]) -> str:
    cosines = ["minilm", "mean cosine", "worst sentence", "mark", "verdict"]
    losses = ["smollm2", "perplexity", "onnxruntime's", "change", "mark", "verdict"]
    first = table(cosines, [found.row() for found in similarities])
    return f"{first}\n{table(losses, [found.row() for found in perplexities])}"
