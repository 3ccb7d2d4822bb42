"""The cost of Python's calls beside onnxruntime's, and `torch.compile` beside eager PyTorch."""

import argparse
import importlib
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from benchmarks.harness.results import figure, table

Call = Callable[[], object]

ROUNDS = 5
TINY = "(float[4] x) => (float[4] y) { y = Relu(x) }"
MAPS = (
    "(float[n, 4] x) => (seq(map(int64, float)) y) "
    "{ y = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1, 2, 3]> (x) }"
)


def medians(calls: list[Call]) -> list[float]:
    """The seconds of each call, over rounds in which they take turns."""
    counts = []
    for call in calls:
        call()
        counts.append(timeit.Timer(call).autorange()[0])
    turns = [
        [
            timeit.timeit(call, number=count) / count
            for call, count in zip(calls, counts, strict=True)
        ]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def engine_calls(name: str) -> dict[str, Call]:
    engine = importlib.import_module(name)

    def open_session(graph: str) -> Any:  # noqa: ANN401
        header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> graph '
        options = engine.SessionOptions()
        options.intra_op_num_threads = 1
        model = onnx.parser.parse_model(header + graph).SerializeToString()
        return engine.InferenceSession(model, options, ["CPUExecutionProvider"])

    tiny, maps = open_session(TINY), open_session(MAPS)
    x, y = np.ones((2, 4), np.float32)
    rows = np.ones((1000, 4), np.float32)

    def bind_and_run() -> None:
        binding = tiny.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, [4], x.ctypes.data)
        binding.bind_output("y", "cpu", 0, np.float32, [4], y.ctypes.data)
        tiny.run_with_iobinding(binding)

    command = [sys.executable, "-c", f"from {name} import InferenceSession"]
    return {
        "`run` of one Relu": lambda: tiny.run(None, {"x": x}),
        "the same, binding two pointers first": bind_and_run,
        "`ZipMap` of 1,000 rows": lambda: maps.run(None, {"x": rows}),
        "starting Python and importing": lambda: subprocess.run(command, check=True),
    }


def torch_row() -> list[str]:
    torch, vision = importlib.import_module("torch"), importlib.import_module("torchvision")
    backend = importlib.import_module("tachylite._torch").backend
    model, pixels = vision.models.resnet18().eval(), torch.randn(1, 3, 224, 224)
    compiled = torch.compile(model, backend=backend, options={"targets": "cpu"})
    with torch.no_grad():
        torch.testing.assert_close(compiled(pixels), model(pixels), rtol=1e-3, atol=1e-3)
        times = medians([lambda: compiled(pixels), lambda: model(pixels)])
    name = f"ResNet-18, {torch.get_num_threads()} threads"
    return [name, *(figure(1e3 * time) for time in times)]


def main() -> None:
    # It times whichever `tachylite` the interpreter finds, and needs none of xtask's arguments.
    argparse.ArgumentParser(description=__doc__).parse_known_args()
    ours, theirs = engine_calls("tachylite"), engine_calls("onnxruntime")
    rows = [
        [name, *(figure(1e6 * time) for time in medians([ours[name], theirs[name]]))]
        for name in ours
    ]
    print(table(["µs", "Tachylite", "onnxruntime"], rows))
    print(table(["ms", "`torch.compile`", "eager"], [torch_row()]))


if __name__ == "__main__":
    main()
