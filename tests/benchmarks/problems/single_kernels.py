"""The single kernels that are timed, each as an ONNX model with seeded inputs."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper, parser

from testdata.data_sets import Array, Arrays

Shape = tuple[int, ...]

ELEMENTS: dict[str, tuple[str, type[np.floating]]] = {
    "f16": ("float16", np.float16),
    "f32": ("float", np.float32),
}
"""What ONNX's text syntax and NumPy call each type."""


def model_of(dtype: str, inputs: dict[str, Shape], nodes: str) -> onnx.ModelProto:
    """A model of nodes in ONNX's text syntax, the last of which gives `y`."""
    element = ELEMENTS[dtype][0]
    ports = ", ".join(f"{element}{list(shape)} {name}" for name, shape in inputs.items())
    header = '<ir_version: 8, opset_import: ["": 17]>'
    return parser.parse_model(f"{header} kernel ({ports}) => ({element}[] y) {{ {nodes} }}")


def noise(dtype: str, shape: Shape, seed: int) -> Array:
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return values.astype(ELEMENTS[dtype][1], copy=False)


def spelled(shape: Shape) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Convolution:
    """A convolution that is alike along every spatial axis, and padded by half its filter.

    Each processor gets it as its libraries like it best: a GPU in f16 with the channels last, a CPU
    in f32 with the channels first.
    """

    channels: tuple[int, int]
    """Of the input and of the output, over all groups."""
    size: Shape
    filter: int
    stride: int = 1
    groups: int = 1
    batch: int = 32

    @property
    def padding(self) -> int:
        return self.filter // 2

    def title(self) -> str:
        parts = ["{} -> {}".format(*self.channels), spelled(self.size), f"filter {self.filter}"]
        parts += [f"stride {self.stride}"] * (self.stride > 1)
        return ", ".join(parts + [f"{self.groups} groups"] * (self.groups > 1))

    def shape(self, on_gpu: bool) -> Shape:
        channels = self.channels[0]
        return (self.batch, *self.size, channels) if on_gpu else (self.batch, channels, *self.size)

    def weights(self) -> Array:
        each = (self.channels[0] // self.groups, *[self.filter] * len(self.size))
        return noise("f32", (self.channels[1], *each), seed=1) / math.sqrt(math.prod(each))

    def inputs(self, on_gpu: bool) -> Arrays:
        return {"x": noise("f16" if on_gpu else "f32", self.shape(on_gpu), seed=0)}

    def model(self, on_gpu: bool) -> onnx.ModelProto:
        rank, dtype = len(self.size), "f16" if on_gpu else "f32"
        settings = f"strides={[self.stride] * rank}, pads={[self.padding] * 2 * rank}"
        convolve = f"Conv<group={self.groups}, {settings}>"
        nodes = f"y = {convolve}(x, w)"
        if on_gpu:
            nodes = f"""first = Transpose<perm={[0, rank + 1, *range(1, rank + 1)]}>(x)
                        result = {convolve}(first, w)
                        y = Transpose<perm={[0, *range(2, rank + 2), 1]}>(result)"""
        model = model_of(dtype, {"x": self.shape(on_gpu)}, nodes)
        weights = self.weights().astype(ELEMENTS[dtype][1])
        model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
        return model


CONVOLUTIONS = [
    Convolution((512, 512), (1024,), filter=3),
    Convolution((3, 64), (224, 224), filter=7, stride=2),
    Convolution((64, 64), (56, 56), filter=3),
    Convolution((256, 256), (14, 14), filter=3),
    Convolution((256, 1024), (28, 28), filter=1),
    Convolution((512, 256), (56, 56), filter=1, stride=2, groups=2),
    Convolution((512, 256), (28, 28), filter=3, groups=2),
    Convolution((256, 256), (56, 56), filter=3, groups=32),
    Convolution((96, 96), (112, 112), filter=3, groups=96),
    Convolution((64, 64), (8, 28, 28), filter=3),
]


@dataclass(frozen=True)
class Stream:
    """Work with so little arithmetic that memory sets its speed, on far more than a cache holds."""

    name: str
    dtype: str
    shapes: tuple[Shape, ...]
    """Of the inputs `a`, `b` and `c`."""
    nodes: str

    def title(self) -> str:
        return f"{self.name}, {self.dtype}, {spelled(self.shapes[0])}"

    def model(self) -> onnx.ModelProto:
        return model_of(self.dtype, dict(zip("abc", self.shapes, strict=False)), self.nodes)

    def inputs(self) -> Arrays:
        named = zip("abc", self.shapes, strict=False)
        return {name: noise(self.dtype, shape, ord(name)) for name, shape in named}


STREAMS = [
    Stream("add", "f32", ((8192, 8192),) * 2, "y = Add(a, b)"),
    Stream("add", "f16", ((8191, 16383),) * 2, "y = Add(a, b)"),
    Stream(
        "scale, shift and ReLU",
        "f16",
        ((131072, 1024), (1024,), (1024,)),
        "scaled = Mul(a, b)  shifted = Add(scaled, c)  y = Relu(shifted)",
    ),
    Stream("tanh", "f32", ((8191, 8193),), "y = Tanh(a)"),
    Stream("maximum of all", "f32", ((16384, 8192),), "y = ReduceMax(a)"),
    Stream("mean of each row", "f16", ((65536, 4096),), "y = ReduceMean<axes=[1]>(a)"),
    Stream("mean of each column", "f32", ((32768, 4096),), "y = ReduceMean<axes=[0]>(a)"),
    Stream("mean along the middle", "f32", ((255, 1023, 513),), "y = ReduceMean<axes=[1]>(a)"),
    Stream("softmax", "f32", ((65536, 1024),), "y = Softmax(a)"),
]
