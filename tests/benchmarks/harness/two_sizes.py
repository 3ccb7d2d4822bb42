"""Small graphs beside onnxruntime, at one size and at ten times the work."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.harness import rounds
from benchmarks.harness.engines import FEWEST_ITERATIONS, EngineError, Tachylite, call, latencies
from benchmarks.harness.results import figure, table
from testdata.data_sets import Arrays, DataSet, Oracle

SCALES = (1, 10)

OTHER_OPSETS = {"ai.onnx.ml": 3, "com.microsoft": 1}


@dataclass(frozen=True)
class Problem:
    """Nodes that give the last one's outputs. The first axis of each input is dynamic."""

    nodes: list[onnx.NodeProto]
    inputs: Arrays
    constants: Arrays = field(default_factory=dict)
    opset: int = 21
    tolerance: tuple[str, ...] | None = ()
    """Options of `tachylite test`, or `None` if the outputs cannot be compared."""

    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [f"{name}_rows", *array.shape[1:]][: array.ndim],
            )
            for name, array in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.nodes[-1].output]
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        graph = helper.make_graph(self.nodes, "main", inputs, outputs, constants)
        opsets = [helper.make_opsetid(*opset) for opset in {"": self.opset, **OTHER_OPSETS}.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def node(operator: str, inputs: str, outputs: str, **attributes: Any) -> onnx.NodeProto:  # noqa: ANN401
    """Names are separated by spaces, and `-` is an input that is left out."""
    domain, _, name = operator.rpartition(".")
    names = [name.strip("-") for name in inputs.split()]
    return helper.make_node(name, names, outputs.split(), domain=domain, **attributes)


def measure(problem: Problem, given: argparse.Namespace, folder: Path) -> list[str]:
    """Checks Tachylite's outputs, and gives both engines' times and their ratio."""
    model, data_set = folder / "model.onnx", DataSet(folder / "test_data_set_0")
    onnx.save(problem.model(), model)
    Oracle(model).record(data_set, problem.inputs)
    options = ("--target=cpu", *rounds.cpu_options(given))
    if problem.tolerance is not None:
        check = [str(given.tachylite), "test", str(folder), *options, *problem.tolerance]
        call(check, given.timeout)

    engine = Tachylite(given.tachylite, model, options, True, False, given.timeout)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = given.threads
    peer = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    ours, theirs = [], []
    for _ in range(given.rounds):
        ours.append(engine.time(data_set, given.seconds)["median_ms"])
        turn = latencies(lambda: peer.run(None, problem.inputs), given.seconds, FEWEST_ITERATIONS)
        theirs.append(statistics.median(turn))
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    return [figure(statistics.median(values)) for values in (ours, theirs, ratios)]


def run(
    parser: argparse.ArgumentParser,
    problems: Mapping[str, Callable[[int], Problem]],
    titles: Mapping[str, str],
    **defaults: float,
) -> None:
    """Prints the table of the problems that the command line names. Each is made from a scale."""
    rounds.add_arguments(parser)
    parser.set_defaults(threads=1, **defaults)
    parser.add_argument("--problems", nargs="+", choices=problems, default=problems, metavar="NAME")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    given = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)

    rows, failures = [], []
    for name in given.problems:
        row = [titles.get(name, name)]
        try:
            for scale in SCALES:
                with tempfile.TemporaryDirectory() as folder:
                    row += measure(problems[name](scale), given, Path(folder))
        except EngineError as error:
            failures.append(f"{name}: {error}")
            rounds.progress(failures[-1])
        else:
            rows.append(row)
            rounds.progress(" | ".join(row))
    columns = ["onnxruntime", "ratio"]
    print(table(["work", "ms", *columns, "ten times, ms", *columns], rows))
    if failures:
        sys.exit("\n".join(failures))
