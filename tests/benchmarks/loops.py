"""Loops of 1,000 and of 10,000 trips beside onnxruntime. Each trip takes one row of 64 floats."""

import argparse
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.harness import two_sizes
from benchmarks.harness.two_sizes import Problem, node

RANDOM = np.random.default_rng(0)

TYPES = {
    "trip": (TensorProto.INT64, []),
    "go": (TensorProto.BOOL, []),
    "row": (TensorProto.FLOAT, [64]),
    "member": (TensorProto.FLOAT, [64]),
}


def subgraph(nodes: list[onnx.NodeProto], inputs: str, outputs: str) -> onnx.GraphProto:
    def port(name: str) -> onnx.ValueInfoProto:
        if name in TYPES:
            return helper.make_tensor_value_info(name, *TYPES[name])
        return onnx.ValueInfoProto(name=name)

    takes, gives = ([*map(port, names.split())] for names in (inputs, outputs))
    return helper.make_graph(nodes, "body", takes, gives)


def over_rows(nodes: list[onnx.NodeProto], scale: int) -> Problem:
    x = RANDOM.uniform(-1, 1, (1000 * scale, 64)).astype(np.float32)
    x[-1, 0] = 2  # The mark that ends a loop with a computed condition.
    floats = {"two": x[-1, 0, ...], "first": np.zeros(64, np.float32)}
    return Problem(nodes, {"x": x}, {"zero": np.array(0), "yes": np.array(True), **floats})


def loop(steps: list[onnx.NodeProto], gives: str, is_counted: bool) -> list[onnx.NodeProto]:
    """Its steps make `new` of `old` and `row`. It gives a `sequence`, the `last` value or `all`."""
    condition = [node("Identity", "go", "again")] if is_counted else UNTIL_MARK
    steps = [node("Gather", "x trip", "row"), *condition, *steps]
    if gives == "all":
        steps.append(node("Identity", "new", "copy"))
    body = subgraph(steps, "trip go old", "again new copy" if gives == "all" else "again new")
    start = "empty" if gives == "sequence" else "first"
    return [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "count"),
        node("SequenceEmpty", "", "empty"),
        node(
            "Loop",
            f"{'count' if is_counted else '-'} yes {start}",
            "last all" if gives == "all" else "last",
            body=body,
        ),
        *[node("ConcatFromSequence", "last", "y", axis=0)] * (gives == "sequence"),
    ]


UNTIL_MARK = [node("Gather", "row zero", "mark"), node("Less", "mark two", "again")]
ACCUMULATE = [node("Add", "old row", "sum"), node("Tanh", "sum", "new")]
APPEND = [node("Relu", "row", "member"), node("SequenceInsert", "old member", "new")]
FILTER = [
    node("Greater", "row first", "keep"),
    node("Compress", "row keep", "member"),
    node("SequenceInsert", "old member", "new"),
]
SCAN = subgraph([*ACCUMULATE, node("Identity", "new", "copy")], "old row", "new copy")
MAP = subgraph([node("Relu", "row", "member")], "row", "member")

GRAPHS = {
    "counted": loop(ACCUMULATE, "all", True),
    "conditional": loop(ACCUMULATE, "all", False),
    "appending": loop(APPEND, "sequence", True),
    "appending_conditional": loop(APPEND, "sequence", False),
    "appending_ragged": loop(FILTER, "sequence", True),
    "growing": loop([node("Concat", "old row", "new", axis=0)], "last", False),
    "prepending": loop([node("Concat", "row old", "new", axis=0)], "last", False),
    "rereading": loop(
        [node("Neg", "old", "read"), node("Concat", "read row", "new", axis=0)], "last", False
    ),
    "Scan": [node("Scan", "first x", "last all", body=SCAN, num_scan_inputs=1)],
    "SequenceMap": [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("SequenceMap", "rows", "members", body=MAP),
        node("ConcatFromSequence", "members", "y", axis=0),
    ],
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="cargo xtask bench loops", description=__doc__)
    problems = {name: partial(over_rows, nodes) for name, nodes in GRAPHS.items()}
    two_sizes.run(parser, problems, {}, seconds=0.1, rounds=1)
