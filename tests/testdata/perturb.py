"""Perturbing a model's weights, to see how far its outputs depend on rounding."""

import numpy as np
import onnx
from onnx import numpy_helper

LARGEST_CONSTANT = 64
"""Values of at most this many elements may be shapes or scales, which engines want to know."""


def nudge(model: onnx.ModelProto, seed: int = 0) -> None:
    """Moves each element of the `f32` weights by one unit in the last place, up or down."""
    random = np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > LARGEST_CONSTANT:
            weights = numpy_helper.to_array(tensor)
            towards = np.where(random.random(weights.shape) < 0.5, np.float32(0), 2 * weights)
            tensor.CopyFrom(numpy_helper.from_array(np.nextafter(weights, towards), tensor.name))
