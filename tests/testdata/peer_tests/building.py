"""What a test is, and shorthand for writing one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from testdata.data_sets import Array

RANDOM = np.random.default_rng(0)

# Each test is run with both of these as `n`, the size that its inputs depend on.
SIZES = (5, 38)

# Outputs whose types onnxruntime cannot infer go by these names.
DECLARED_TYPES = {"text": onnx.TensorProto.STRING, "qk": onnx.TensorProto.FLOAT}

Fed = Callable[[int], Array]
Input = Fed | Array | None


@dataclass(frozen=True)
class PeerTest:
    name: str
    model: onnx.ModelProto
    # Each gives a tensor, or a dict for a map.
    inputs: Sequence[Callable[[int], Any]]
    atol: float = 2e-5
    # Gives the outputs in place of onnxruntime, for a form that its CPU kernel lacks.
    formula: Callable[[list[Array]], list[Any]] | None = None

    def run(self, inputs: list[Array]) -> list[Any]:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
        names = [port.name for port in self.model.graph.input]
        return list(session.run(None, dict(zip(names, inputs, strict=True))))

    def data_sets(self) -> list[tuple[list[Array], list[Any]]]:
        made = ([make(size) for make in self.inputs] for size in SIZES)
        fed: Iterator[list[Any]] = (
            [value if isinstance(value, dict) else np.asarray(value) for value in values]
            for values in made
        )
        return [(inputs, (self.formula or self.run)(inputs)) for inputs in fed]


def floats(*shape: int) -> Array:
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def positive(*shape: int) -> Array:
    return RANDOM.uniform(0.01, 0.02, shape).astype(np.float32)


def codes(dtype: DTypeLike, low: int, high: int, *shape: int) -> Array:
    return np.asarray(RANDOM.integers(low, high, shape), dtype)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def scalar(value: float, dtype: DTypeLike = np.float32) -> Array:
    return np.array(value, dtype)


def image(channels: int = 2) -> Fed:
    return lambda n: floats(2, channels, n, n + 3)


def unit_rows(width: int, batch: int = 2) -> Fed:
    return lambda n: floats(batch, n, width)


def node(
    name: str,
    operator: str,
    *inputs: Input,
    opset: int = 21,
    outputs: str = "y",
    atol: float = 2e-5,
    **attributes: object,
) -> PeerTest:
    """One node. Inputs that are functions of the size are fed, and arrays are initializers."""
    domain, _, operator = operator.rpartition(".")
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    ports, fed, constants = [], [], []
    for label, value in zip(names, inputs, strict=True):
        if callable(value):
            first, second = (np.asarray(value(size)) for size in SIZES)
            shape = [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
            element = helper.np_dtype_to_tensor_dtype(first.dtype)
            ports.append(helper.make_tensor_value_info(label, element, shape))
            fed.append(value)
        elif value is not None:
            constants.append(numpy_helper.from_array(value, label))
    results = outputs.split(",")
    settings: dict[str, Any] = {key.rstrip("_"): value for key, value in attributes.items()}
    only = helper.make_node(operator, names, results, domain=domain, **settings)
    declared = [onnx.ValueInfoProto(name=result) for result in results if result]
    for port in declared:
        if port.name in DECLARED_TYPES:
            port.type.tensor_type.elem_type = DECLARED_TYPES[port.name]
    graph = helper.make_graph([only], name, ports, declared, constants)
    opsets = [
        helper.make_opsetid("", opset),
        *([helper.make_opsetid(domain, 3 if "ml" in domain else 1)] if domain else []),
    ]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return PeerTest(f"{operator.lower()}_{name}", model, fed, atol)


def text(name: str, graph: str, *inputs: Fed, opset: int = 18) -> PeerTest:
    """A graph in ONNX's text form."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}]> main '
    return PeerTest(name, onnx.parser.parse_model(header + graph), inputs)
