"""How the time to load, compile and run a graph of tiny operators grows with its length."""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

LENGTHS = (10_000, 100_000)
WIDTH = 8

LARGEST_GROWTH = 15
"""Ten would be linear, but the longer graph no longer fits in the processor's caches."""

Layer = Callable[[str, str, str], list[NodeProto]]
"""Gives the nodes from a named input to a named output, which may use a named weight."""

node = helper.make_node


def elementwise(x: str, y: str, weight: str) -> list[NodeProto]:
    return [node("Add", [x, weight], [f"{y} sum"]), node("Tanh", [f"{y} sum"], [y])]


def residual(x: str, y: str, weight: str) -> list[NodeProto]:
    return [
        node("MatMul", [x, weight], [f"{y} product"]),
        node("Softmax", [f"{y} product"], [f"{y} shares"]),
        node("Add", [x, f"{y} shares"], [y]),
    ]


def views(x: str, y: str, _weight: str) -> list[NodeProto]:
    return [
        node("Shape", [x], [f"{y} shape"]),
        node("Transpose", [x], [f"{y} turned"]),
        node("Reshape", [f"{y} turned", f"{y} shape"], [y]),
    ]


def parallel(x: str, y: str, weight: str) -> list[NodeProto]:
    return [
        node("MatMul", ["0", weight], [f"{y} product"]),
        node("Relu", [f"{y} product"], [f"{y} term"]),
        node("Add", [x, f"{y} term"], [y]),
    ]


GRAPHS: dict[str, Layer] = {
    "a chain of `Add` and `Tanh`": elementwise,
    "residual dense layers with `Softmax`": residual,
    "a chain of `Shape`, `Transpose` and `Reshape`": views,
    "parallel dense layers, summed": parallel,
}


def write(layer: Layer, length: int, file: Path) -> None:
    graph, random, depth = onnx.GraphProto(), np.random.default_rng(0), 0
    while len(graph.node) < length:
        weight = f"weight {depth}"
        graph.node.extend(layer(str(depth), str(depth + 1), weight))
        values = random.random((WIDTH, WIDTH), np.float32)
        graph.initializer.append(numpy_helper.from_array(values, weight))
        depth += 1
    graph.input.append(helper.make_tensor_value_info("0", TensorProto.FLOAT, [WIDTH, WIDTH]))
    graph.output.add(name=str(depth))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), file)


def processor_seconds(command: list[str]) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    subprocess.run(command, check=True, capture_output=True)
    return spent() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tachylite", required=True)
    parser.add_argument("--folder", help="not used: the graphs are written afresh")
    tachylite = parser.parse_args().tachylite

    print(f"| graph | {LENGTHS[0]:,} nodes | {LENGTHS[1]:,} nodes | ratio |\n|---|--:|--:|--:|")
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.onnx")
        command = [tachylite, "run", str(file), "--target=cpu", "--threads=1"]
        for name, layer in GRAPHS.items():
            times = []
            for length in LENGTHS:
                write(layer, length, file)
                times.append(processor_seconds(command))
            ratios.append(times[1] / times[0])
            print(f"| {name} | {times[0]:.2f} | {times[1]:.1f} | {ratios[-1]:.1f} |", flush=True)
    return 1 if max(ratios) > LARGEST_GROWTH else 0


if __name__ == "__main__":
    sys.exit(main())
