"""Tells a wrong node from rounding that a model amplifies, when it differs from onnxruntime.

Each node is run on onnxruntime's own inputs, so that no error reaches it from those before it.
And onnxruntime is run against itself, with weights that differ in their last bit. Subgraphs are
not opened.

    cargo xtask isolate MODEL.onnx INPUTS.npz [OPTIONS OF tachylite run]
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from testdata.data_sets import Array, Arrays, Oracle
from testdata.perturb import LARGEST_CONSTANT, nudge

LIMIT = 1e-4
SHOWN = 5
AMPLIFICATION = 3


@dataclass(frozen=True, order=True)
class Difference:
    error: float
    """The largest difference, over the largest expected value."""
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.error:9.1e}  {self.name}: {self.detail}"


def compared_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if not has_subgraph and not node.op_type.startswith(("Constant", "Random")):
            yield node


def record(model: onnx.ModelProto, inputs: Arrays, file: Path) -> Arrays:
    """Every tensor that onnxruntime computes."""
    names = [name for node in model.graph.node for name in node.output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(model, file)
    values = zip(names, Oracle(file).session.run(names, inputs), strict=True)
    return inputs | {name: value for name, value in values if isinstance(value, np.ndarray)}


def disconnect(model: onnx.ModelProto, known: Arrays) -> tuple[list[onnx.NodeProto], Arrays]:
    """Makes each node read recorded values in place of computed ones. Gives the nodes as they were,
    and the new inputs."""
    graph = model.graph
    available = {"", *known, *(tensor.name for tensor in graph.initializer)}
    nodes = [node for node in compared_nodes(graph) if available >= {*node.input, *node.output}]
    read = {name: known[name] for node in nodes for name in node.input if name in known}
    fed = {name: value for name, value in read.items() if value.size > LARGEST_CONSTANT}
    graph.initializer.extend(
        numpy_helper.from_array(value, name) for name, value in read.items() if name not in fed
    )
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    for name, value in fed.items():
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, value.shape))
    graph.node.extend(nodes)
    for node in graph.node:
        node.output[:] = [name and f"{name} again" for name in node.output]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    return nodes, fed


def title(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name or node.output[0]!r}"


def difference(name: str, actual: Array, expected: Array) -> Difference:
    if actual.shape != expected.shape:
        return Difference(np.inf, name, f"the shape is {actual.shape}, not {expected.shape}")
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    gaps = np.abs(actual[~same].astype(np.float64) - expected[~same])
    gap = np.nan_to_num(gaps, nan=np.inf).max(initial=0)
    scale = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0) or 1
    count = np.count_nonzero(gaps > LIMIT * scale)
    detail = f"off by {gap:.3g}; {count} of {expected.size} {expected.dtype} beyond the limit"
    return Difference(gap / scale, name, detail)


def run(command: list[str], model: Path, inputs: Arrays, folder: Path) -> Iterator[Array]:
    """Tachylite's outputs."""
    folder.mkdir()
    archive = folder / "inputs.npz"
    np.savez(archive, allow_pickle=False, **inputs)
    files = [model, "--input", archive, "--output-dir", folder]
    subprocess.run([*command, *map(str, files)], check=True, stdout=subprocess.DEVNULL)
    for index in range(len(list(folder.glob("output_*.npy")))):
        yield np.load(folder / f"output_{index}.npy")


def report_amplifiers(graph: onnx.GraphProto, known: Arrays, nudged: Arrays) -> None:
    """Prints the first nodes whose result moves much further than any value before it."""
    worst, shown = 1e-6, 0
    for node in graph.node:
        for name in node.output:
            if name in known and shown < SHOWN:
                found = difference(title(node), nudged[name], known[name])
                if found.error > max(LIMIT, AMPLIFICATION * worst):
                    print(found)
                    shown += 1
                worst = max(worst, found.error)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tachylite", required=True)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path)
    arguments, options = parser.parse_known_args()
    command = [arguments.tachylite, "run", *options]
    inputs = dict(np.load(arguments.inputs))

    with tempfile.TemporaryDirectory() as name:
        scratch, model = Path(name), onnx.load(arguments.model)
        results, file = [port.name for port in model.graph.output], scratch / "model.onnx"
        known = record(model, inputs, file)
        nudge(model)
        nudged = record(model, inputs, file)
        print("The whole model, and then onnxruntime with the last bit of its weights changed:")
        whole = run(command, arguments.model, inputs, scratch / "whole")
        for result, actual in zip(results, whole, strict=True):
            print(difference(f"{result!r} by Tachylite", actual, known[result]))
            print(difference(f"{result!r} by onnxruntime", nudged[result], known[result]))
        print("Where onnxruntime amplifies that change:")
        report_amplifiers(model.graph, known, nudged)

        model = onnx.load(arguments.model)
        nodes, fed = disconnect(model, known)
        onnx.save(model, file)
        outputs = [(node, output) for node in nodes for output in node.output if output]
        alone = zip(outputs, run(command, file, fed, scratch / "alone"), strict=True)
        differences = [
            difference(title(node), actual, known[output]) for (node, output), actual in alone
        ]

    wrong = sum(found.error > LIMIT for found in differences)
    print(f"Each node alone: {wrong} of {len(differences)} values are off by more than {LIMIT}.")
    print(*sorted(differences, reverse=True)[:SHOWN], sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
