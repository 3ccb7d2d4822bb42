"""Small models for the tests."""

import numpy as np
import onnx


def model(graph: str, opset: int = 21, more: str = "") -> bytes:
    header = f'<ir_version: 10, opset_import: ["": {opset}{more}]>'
    parsed = onnx.parser.parse_model(f"{header} graph {graph}")
    data: bytes = parsed.SerializeToString()
    return data


ADD = model(
    "(float[n, 2] x, float[2] y = {1, 2}) => (float[n, 2] sum, float[n, 2] minus) "
    "{ sum = Add(x, y) minus = Neg(x) }"
)
X = np.array([[10, 20], [30, 40]], np.float32)
