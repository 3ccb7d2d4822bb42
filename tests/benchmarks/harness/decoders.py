"""The engines that decode in the benchmark. Each takes a prompt and a count, and gives tokens."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.harness.engines import (
    WARM_UP_SECONDS,
    Bound,
    EngineError,
    Peer,
    Startup,
    Timing,
    call,
)
from benchmarks.harness.peers import describe_cuda, webgpu_session
from testdata.data_sets import Array, Arrays, DataSet
from testdata.decoders.files import LanguageModel
from testdata.decoders.greedy import Greedy


@dataclass(frozen=True)
class TachyliteDecoder:
    """`tachylite decode`."""

    binary: Path
    file: Path
    options: tuple[str, ...]
    timeout: float

    def outputs(self, data_set: DataSet) -> list[Array]:
        return [np.array(self._decode(data_set)["tokens"])]

    def time(self, data_set: DataSet, seconds: float) -> Timing:
        report = self._decode(data_set, f"--seconds={WARM_UP_SECONDS + seconds}", "--profile")
        total = report["prompt_ms"] + (len(report["tokens"]) - 1) * report["token_ms"]
        return report | {"median_ms": total}

    def start(self, data_set: DataSet, caches: Path) -> Startup:
        raise EngineError("the start of decoding is not timed")

    def _decode(self, data_set: DataSet, *extra: str) -> Timing:
        inputs = data_set.read("input")
        work = f"--prompt={','.join(map(str, inputs['prompt']))}", f"--tokens={inputs['count']}"
        command = [str(self.binary), "decode", str(self.file), "--json", *self.options, *work]
        report: Timing = json.loads(call([*command, *extra], self.timeout))
        return report


@dataclass(frozen=True)
class Subject:
    model: LanguageModel
    file: Path
    threads: int


@dataclass(frozen=True)
class Generator:
    """A peer, as a function of the prompt and the count."""

    generate: Callable[[list[int], int], list[int]]
    description: str

    def bind(self, inputs: Arrays) -> Bound:
        def run() -> list[Array]:
            return [np.array(self.generate(inputs["prompt"].tolist(), int(inputs["count"])))]

        return Bound(run, run)


def onnxruntime_cpu(subject: Subject) -> Peer:
    return onnxruntime_generator(subject.file, subject.threads)


def onnxruntime_generator(file: Path, threads: int) -> Peer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    nodes = onnx.load(file, load_external_data=False).graph.node
    shares_buffers = any(node.op_type == "GroupQueryAttention" for node in nodes)
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def generate(prompt: list[int], count: int) -> list[int]:
        capacity = len(prompt) + count if shares_buffers else 0
        return Greedy(session, capacity=capacity).tokens(prompt, count)

    return Generator(generate, f"onnxruntime {version('onnxruntime')}")


def onnxruntime_webgpu(subject: Subject) -> Peer:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    # The caches become f16 too, so that they are not converted for each token.
    model = convert_float_to_float16(onnx.load(subject.file), disable_shape_infer=True)
    OnnxModel.graph_topological_sort(model.graph)
    peer = webgpu_session(model)
    return Generator(Greedy(peer.session, "webgpu").tokens, peer.description)


def transformers_cuda(subject: Subject) -> Peer:
    from transformers import GenerationConfig

    description = f"transformers {version('transformers')} with {describe_cuda()}"
    network: Any = subject.model.network().half().cuda()
    # With no token that ends the text, it makes as many as the others.
    network.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    def generate(prompt: list[int], count: int) -> list[int]:
        given = torch.tensor([prompt], device="cuda")
        made = network.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count)
        return list(made[0, len(prompt) :].tolist())

    return Generator(generate, description)


@dataclass(frozen=True)
class Setup:
    """A peer, and the settings under which Tachylite does the same work."""

    title: str
    load: Callable[[Subject], Peer]
    target: str
    precision: str

    def setting(self) -> str:
        return f"{self.target} {self.precision}"

    def options(self) -> tuple[str, ...]:
        """An int4 file is quantised already."""
        return f"--target={self.target}", *["--precision=f16"] * (self.precision == "f16")


SETUPS = {
    "onnxruntime": Setup("onnxruntime CPU", onnxruntime_cpu, "cpu", "f32"),
    "onnxruntime-int4": Setup("onnxruntime CPU", onnxruntime_cpu, "cpu", "int4"),
    "transformers": Setup("transformers on CUDA", transformers_cuda, "gpu", "f16"),
    "webgpu": Setup("onnxruntime WebGPU", onnxruntime_webgpu, "gpu", "f16"),
}
