"""Writes the node tests of the installed `onnx`, in the layout of its backend tests.

Each has a `data.json` with its tolerances. `index.tsv` repeats them, with whether the test is core
and the operators that it uses. It is written last, so a folder that has the right one is complete.

A test is core if it uses only the default domain, draws no random numbers, and has only tensors
of ordinary element types as inputs and outputs. The project's own `peer_tests` are written too,
and `schemas.tsv`, which lists what each operator takes.
"""

import argparse
import hashlib
import json
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from testdata import peer_tests
from testdata.peer_tests import schemas

ORDINARY_TYPES = {
    TensorProto.BOOL,
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
    *(TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE),
}

# ONNX's own runner allows a bfloat16 output two units in its last place.
BFLOAT16_RTOL = 2**-6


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


def serialized(port: onnx.ValueInfoProto, value: object) -> bytes:
    message: Any = value
    if port.type.HasField("sequence_type"):
        message = numpy_helper.from_list(message, port.name)
    elif port.type.HasField("map_type"):
        message = numpy_helper.from_dict(message, port.name)
    elif port.type.HasField("optional_type"):
        message = numpy_helper.from_optional(message, port.name)
    elif not isinstance(value, TensorProto):
        message = numpy_helper.from_array(np.asarray(value), port.name)
    return bytes(message.SerializeToString())


def write(
    folder: Path,
    model: onnx.ModelProto,
    data_sets: Sequence[Any],
    rtol: float,
    atol: float,
    kind: str,
) -> str:
    """Writes a test, and gives its row of the index."""
    for number, (inputs, outputs) in enumerate(data_sets):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir(parents=True)
        for role, ports, values in (
            ("input", model.graph.input, inputs),
            ("output", model.graph.output, outputs),
        ):
            for index, (port, value) in enumerate(zip(ports, values, strict=True)):
                (data_set / f"{role}_{index}.pb").write_bytes(serialized(port, value))
    onnx.save(model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"rtol": rtol, "atol": atol}))
    operators = {f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.node}
    return f"{folder.name}\t{rtol}\t{atol}\t{kind}\t{','.join(sorted(operators))}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder

    index = folder / "index.tsv"
    scripts = [Path(__file__), *sorted(Path(peer_tests.__file__).parent.glob("*.py"))]
    sources = hashlib.sha256(b"".join(script.read_bytes() for script in scripts))
    heading = (
        f"# onnx {onnx.__version__}, {sources.hexdigest()[:8]}: name, rtol, atol, kind, operators\n"
    )
    if index.exists() and index.read_text().startswith(heading):
        return
    for stale in [*folder.glob("test_*"), *folder.glob("peer_*")]:
        shutil.rmtree(stale)

    # The tests divide by zero and overflow on purpose, and are made as their module is imported.
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        cases = collect_testcases()

    rows = []
    for case in cases:
        if case.model is None or not case.data_sets:
            continue
        types = {port.type.tensor_type.elem_type for port in case.model.graph.output}
        rtol = max(case.rtol, BFLOAT16_RTOL) if TensorProto.BFLOAT16 in types else case.rtol
        kind = "core" if is_core(case.model, case.data_sets[0][0]) else "other"
        rows.append(write(folder / case.name, case.model, case.data_sets, rtol, case.atol, kind))
    for test in peer_tests.every_test():
        rows.append(
            write(
                folder / f"peer_{test.name}", test.model, test.data_sets(), 1e-3, test.atol, "peer"
            )
        )
    (folder / "schemas.tsv").write_text(schemas.listing())
    index.write_text(heading + "".join(sorted(rows)))
    print(f"wrote {len(rows)} node tests to {folder}")


if __name__ == "__main__":
    main()
