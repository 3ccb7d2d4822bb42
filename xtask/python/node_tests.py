"""Writes the core node tests of the installed `onnx`, in the layout of its backend tests.

A test is core if it uses only the default domain, draws no random numbers, and has only tensors
of ordinary element types as inputs and outputs. `index.tsv` lists each test with its tolerances.
It is written last, so a folder that has one for this version of `onnx` is complete.
"""

import argparse
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from data_sets import Arrays, DataSet

ORDINARY_TYPES = {
    TensorProto.BOOL,
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
    *(TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE),
}


def nodes_of(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes of a graph and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def is_random(node: onnx.NodeProto, inputs: Sequence[Any]) -> bool:
    if node.op_type == "Dropout" and len(node.input) == 3:
        _, ratio, training = inputs
        return bool(training and ratio)
    return node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))


def is_core(model: onnx.ModelProto, inputs: Sequence[Any]) -> bool:
    ports = [*model.graph.input, *model.graph.output]
    return all(port.type.tensor_type.elem_type in ORDINARY_TYPES for port in ports) and all(
        node.domain in ("", "ai.onnx") and not is_random(node, inputs)
        for node in nodes_of(model.graph)
    )


def named(ports: Sequence[onnx.ValueInfoProto], values: Sequence[Any]) -> Arrays:
    return {
        port.name: numpy_helper.to_array(value)
        if isinstance(value, TensorProto)
        else np.asarray(value)
        for port, value in zip(ports, values, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder

    index = folder / "index.tsv"
    heading = f"# onnx {onnx.__version__}\n"
    if index.exists():
        if index.read_text().startswith(heading):
            return
        shutil.rmtree(folder)

    # The tests divide by zero and overflow on purpose, and are made as their module is imported.
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases()

    rows = []
    for case in cases:
        if case.model is None or not case.data_sets or not is_core(case.model, case.data_sets[0][0]):
            continue
        for number, (inputs, outputs) in enumerate(case.data_sets):
            data_set = DataSet(folder / case.name / f"test_data_set_{number}")
            data_set.write("input", named(case.model.graph.input, inputs))
            data_set.write("output", named(case.model.graph.output, outputs))
        onnx.save(case.model, folder / case.name / "model.onnx")
        rows.append(f"{case.name}\t{case.rtol}\t{case.atol}\n")
    index.write_text(heading + "".join(sorted(rows)))
    print(f"wrote the {len(rows)} core tests of {len(cases)} to {folder}")


if __name__ == "__main__":
    main()
