"""Each operator beside onnxruntime, at a realistic size and at ten times that."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import two_sizes
from benchmarks.harness.two_sizes import Problem, node
from testdata.data_sets import Array

RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Data:
    """An input whose first axis grows with the scale. Its elements are uniform in a range."""

    shape: tuple[int, ...]
    dtype: type = np.float32
    low: float = -1
    high: float = 1

    def draw(self, scale: int = 1) -> Array:
        shape = (self.shape[0] * scale, *self.shape[1:])
        return np.asarray(RANDOM.uniform(self.low, self.high, shape).astype(self.dtype))


def real(*shape: int) -> Data:
    return Data(shape)


def positive(*shape: int) -> Data:
    return Data(shape, np.float32, 0.1, 1)


def index(limit: int, *shape: int, dtype: type = np.int64) -> Data:
    return Data(shape, dtype, 0, limit)


def codes(*shape: int) -> Data:
    return index(256, *shape, dtype=np.uint8)


def truth(*shape: int) -> Callable[[int], Array]:
    return lambda scale: real(*shape).draw(scale) > 0


def texts(count: int) -> Callable[[int], Array]:
    numbers = index(1000, count, 8)
    return lambda scale: np.array([" ".join(map(str, row)) for row in numbers.draw(scale)], object)


def boxes(count: int, side: float, batch: bool = False) -> Callable[[int], Array]:
    """Corners of boxes that span up to a quarter of a side, perhaps after a batch index."""

    def draw(scale: int) -> Array:
        starts, sizes = RANDOM.random((2, count * scale, 2), np.float32) * side / 4
        return np.hstack([np.zeros_like(starts[:, :batch]), 3 * starts, 3 * starts + sizes])

    return draw


def weights(*shape: int) -> Array:
    return np.asarray(real(*shape).draw() / np.float32(np.sqrt(shape[-1])))


def fixed(data: Data) -> Callable[[int], Array]:
    """An input that does not grow."""
    return lambda _: data.draw()


def problem(
    operator: str, operands: tuple[Any, ...], attributes: dict[str, Any], scale: int
) -> Problem:
    """`Data` and functions of the scale are inputs, `None` is left out, and the rest constants."""
    inputs, constants, names = {}, {}, []
    for position, operand in enumerate(operands):
        names.append("-" if operand is None else f"x{position}")
        if isinstance(operand, Data) or callable(operand):
            inputs[names[-1]] = getattr(operand, "draw", operand)(scale)
        elif operand is not None:
            array = np.asarray(operand)
            constants[names[-1]] = array.astype(np.float32) if array.dtype == float else array
    rest = dict(attributes)
    outputs, opset = " ".join("yzuv"[: rest.pop("outputs", 1)]), rest.pop("opset", 21)
    tolerance = rest.pop("tolerance", ("--atol=1e-3",))
    only = node(operator, " ".join(names), outputs, **rest)
    return Problem([only], inputs, constants, opset, tolerance)


PROBLEMS: dict[str, Callable[[int], Problem]] = {}


def add(names: str, *operands: Any, **attributes: Any) -> None:  # noqa: ANN401
    """A problem for each name, which is an operator and perhaps, after a slash, a variant."""
    domain = attributes.pop("domain", "")
    for name in names.split():
        operator = domain + name.partition("/")[0]
        PROBLEMS[name] = partial(problem, operator, operands, attributes)


microsoft, classical = partial(add, domain="com.microsoft."), partial(add, domain="ai.onnx.ml.")

X, POSITIVE, INTEGERS = real(128, 768), positive(128, 768), Data((128, 768), np.int32, 1, 999)
IMAGE, TOKENS, HEADS, TABLE = (
    real(1, 32, 56, 56),
    real(1, 128, 768),
    real(1, 12, 128, 64),
    real(1000, 64),
)
CHANNELS, FEATURES, KERNEL = positive(32).draw(), weights(768), weights(32, 32, 3, 3)
U8, I8 = (0.02, np.uint8(128)), (0.02, np.int8(0))
MATRIX_CODES = Data((768, 256), np.int8, -64, 64).draw()
# A quantised tie may round either way, and integers are compared exactly.
ROUNDED, WHOLE = {"tolerance": None}, {"tolerance": ("--whole",)}

# Elementwise.
add("Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid", X)
add("HardSwish IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh", X)
add("Softplus Softsign Tan Tanh ThresholdedRelu Dropout Identity", X)
add("Swish", X, opset=24)
add("Log Reciprocal Sqrt", POSITIVE)
add("Acosh", replace(X, low=1, high=9))
add("Add Sub Mul Div Pow Max Min Mean Sum PRelu", POSITIVE, X)
add("Equal Greater GreaterOrEqual Less LessOrEqual", X, X)
add("Add/i32 Div/i32 Mod BitwiseAnd BitwiseOr BitwiseXor", INTEGERS, INTEGERS)
add("Mod/f32", X, POSITIVE, fmod=1)
add("BitwiseNot", INTEGERS)
add("BitShift", codes(128, 768), np.uint8(3), direction="RIGHT")
add("And Or Xor", truth(128, 768), truth(128, 768))
add("Not", truth(128, 768))
add("Where", truth(128, 768), X, X)
add("Clip", X, -0.5, 0.5)
add("Cast", X, to=10)
add("Cast/i64", X, to=7)
add("CastLike", INTEGERS, 0.0)
microsoft("FastGelu BiasGelu", X, FEATURES)
microsoft("QuickGelu", X)

# Reductions and norms.
for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"):
    add(f"Reduce{name}", POSITIVE, [1])
add("ReduceSum/columns ReduceMax/columns", X, [0])
add("ArgMax ArgMin Softmax LogSoftmax Hardmax LpNormalization", X, axis=1)
add("ArgMax/channels Softmax/channels", IMAGE, axis=1)
add("CumSum", X, 1)
add("CumSum/columns", X, 0)
add("CumProd", POSITIVE, 1, opset=26)
add("TopK", real(4, 32000), [50], outputs=2)
add("TopK/all", real(16, 4096), [4096], outputs=2)
add("LayerNormalization SimplifiedLayerNormalization", X, FEATURES)
add("RMSNormalization", X, FEATURES, opset=23)
add("BatchNormalization", IMAGE, *[CHANNELS] * 4)
add("InstanceNormalization", IMAGE, CHANNELS, CHANNELS)
add("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=8)
add("MeanVarianceNormalization", IMAGE)
add("LRN", IMAGE, size=5)
add("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", X, index(768, 128))
microsoft("SkipLayerNormalization SkipSimplifiedLayerNormalization", TOKENS, TOKENS, FEATURES)

# Masks, positions and other types, as exports have them.
POSITIONS, HALF, DOUBLE = (
    Data((128, 768), np.int64, 1, 999),
    replace(X, dtype=np.float16),
    replace(POSITIVE, dtype=np.float64),
)
add("Add/i64 Mul/i64 Div/i64 Mod/i64 Min/i64 Equal/i64 Less/i64", POSITIONS, POSITIONS)
add("Div/constant Mod/constant", POSITIONS, 7)
add("Abs/i64 Neg/i64", POSITIONS)
add("Where/i64", truth(128, 768), POSITIONS, POSITIONS)
add("Where/mask", truth(128, 1, 96), -1e9, real(128, 8, 96))
add("Less/positions", index(768, 128, 1), np.arange(768))
add("And/outer", truth(128, 1), lambda _: truth(1, 768)(1))
add("Cast/from_bool", truth(128, 768), to=1)
add("Cast/bool_to_i64", truth(128, 768), to=7)
add("Cast/from_i64", POSITIONS, to=1)
add("Cast/i64_to_i32", POSITIONS, to=6)
add("Cast/i64_to_bool", POSITIONS, to=9)
add("Cast/i32", X, to=6)
add("Cast/u8", POSITIVE, to=2)
add("Cast/from_f16", HALF, to=1)
add("Cast/from_f64", DOUBLE, to=1)
add("Cast/f64", X, to=11)
add("Add/f16 Mul/f16", HALF, HALF, tolerance=("--atol=1e-2",))
add("Sigmoid/f16 Softmax/f16", HALF, tolerance=("--atol=1e-2",))
add("Add/f64 Div/f64 Max/f64 Less/f64 Pow/f64", DOUBLE, DOUBLE)
add("Sqrt/f64 Exp/f64 Log/f64 Tanh/f64 Sigmoid/f64 Sin/f64 Floor/f64 Softmax/f64", DOUBLE)
add("Pow/constant", POSITIVE, 2.4)
add("Pow/cube", X, 3.0)

# Short rows, middle axes and one long row.
for length in (2, 3, 4):
    add(f"Mul/by_{length}", real(30000, length), weights(length))
    add(f"Div/rows_of_{length}", real(30000, length), positive(30000, 1))
add("Mul/channels", IMAGE, CHANNELS[:, None, None])
add("Add/middle", real(128, 96, 8), real(128, 1, 8))
for length in (2, 4, 10, 21):
    ROWS = real(100_000 // length, length)
    add(f"ReduceSum/of_{length} ReduceMax/of_{length}", ROWS, [1])
    add(f"Softmax/of_{length} ArgMax/of_{length} LogSoftmax/of_{length}", ROWS, axis=1)
add("LayerNormalization/of_8", real(12000, 8), weights(8))
add("ReduceMean/middle ReduceMax/middle ReduceL2/middle", real(8, 128, 96), [1])
add("ReduceSum/narrow_middle", real(128, 256, 3), [1])
add("Softmax/middle LogSoftmax/middle ArgMax/middle", real(8, 128, 96), axis=1)
add("Softmax/narrow_middle", real(1, 2, 224, 224), axis=1)
add("ReduceSum/long ReduceMax/long", real(100_000), [0])
add("Softmax/long LogSoftmax/long ArgMax/long", real(100_000), axis=0)
add("CumSum/long", positive(100_000), 0)
add("CumSum/i64", POSITIONS, 1)
add("ReduceSum/i64 ReduceMax/i64", POSITIONS, [1])
add("ReduceSum/f64", DOUBLE, [1])
add("ArgMax/i64", POSITIONS, axis=1)
add("TopK/of_8", real(12000, 8), [2], outputs=2)
add("TopK/300", real(1, 24000), [300], outputs=2)

# Moving elements.
add("Concat", X, X, axis=1)
add("Split", X, axis=1, num_outputs=3, outputs=3)
add("Slice", X, [1], [700], [1], [2])
add("Transpose", X)
add("Transpose/heads", HEADS, perm=[0, 2, 1, 3])
add("Transpose/channels", IMAGE, perm=[0, 2, 3, 1])
add("Transpose/bytes", codes(1, 32, 56, 56), perm=[0, 2, 3, 1])
add("Transpose/colours", codes(1, 224, 224, 3), perm=[0, 3, 1, 2])
add("Reshape", X, [-1, 64])
add("Flatten", IMAGE)
add("Squeeze", real(128, 1, 768), [1])
add("Unsqueeze", X, [1])
add("Expand", real(128, 1), [1, 768])
add("Tile", real(128, 96), [1, 8])
add("Trilu EyeLike", X)
add("DepthToSpace SpaceToDepth", IMAGE, blocksize=2)
for mode in ("constant", "reflect", "edge", "wrap"):
    add(f"Pad/{mode}", IMAGE, [0, 0, 2, 2] * 2, mode=mode)
add("CenterCropPad", IMAGE, [48, 64], axes=[2, 3])
add("ReverseSequence", real(8, 128, 96), index(128, 8), batch_axis=0, time_axis=1)
add("Gather", weights(5000, 768), index(5000, 128))
add("Gather/columns", X, index(768, 512).draw(), axis=1)
add("GatherElements", X, index(768, 128, 768), axis=1)
add("GatherElements/down", X, index(128, 128, 768), axis=0)
add("GatherND", fixed(X), index(128, 20000, 2))
add("ScatterElements", X, index(768, 128, 96), real(128, 96), axis=1, reduction="add")
add("ScatterND", TABLE, index(1000, 2000, 1), real(2000, 64), reduction="add")
add("TensorScatter", HEADS, real(1, 12, 1, 64), index(128, 1), opset=24)
add("OneHot", index(768, 128), 768, [0.0, 1.0])
add("OneHot/channels", index(21, 1, 64, 64), 21, [0.0, 1.0], axis=1)
add("ConstantOfShape", lambda scale: np.array([128 * scale, 768]))
add("Range", 0, lambda scale: np.array(100_000 * scale), 1)
add("NonZero", truth(128, 768))
add("NonZero/sparse", lambda scale: X.draw(scale) > 0.99)
add("Compress", TABLE, truth(1000), axis=0)
add("Compress/flat", X, truth(128 * 768))
add("Unique", index(5000, 20000), outputs=4)

# Products, windows and images.
add("MatMul Gemm", X, weights(768, 256))
add("MatMul/batched", HEADS, real(1, 12, 64, 128))
for name, dtype, high in (("f64", np.float64, 1), ("i32", np.int32, 99), ("i64", np.int64, 99)):
    left, right = (Data(shape, dtype, -high, high) for shape in ((128, 768), (768, 256)))
    add(f"MatMul/{name}", left, fixed(right))
add("MatMul/f64-narrow", replace(TABLE, dtype=np.float64), fixed(Data((64, 10), np.float64)))
add("MatMulInteger/computed", codes(1, 12, 384, 384), Data((1, 12, 384, 64), np.int8, -64, 64))
add("MatMulInteger/unsigned", codes(1, 12, 384, 384), codes(1, 12, 384, 64))
add("MatMulInteger/short", codes(1, 12, 128, 64), codes(1, 12, 64, 128))
add("Einsum", HEADS, HEADS, equation="bhqd,bhkd->bhqk")
add("Det", real(100, 8, 8))
add("Det/large", replace(real(1, 64, 64), low=-0.3, high=0.3))
add("Conv ConvTranspose", IMAGE, KERNEL)
add("Conv/depthwise", IMAGE, weights(32, 1, 3, 3), group=32)
add("Conv/1d", real(1, 64, 1000), weights(64, 64, 5))
add("Conv/3d", real(1, 8, 16, 24, 24), weights(16, 8, 3, 3, 3))
add("ConvTranspose/strided", IMAGE, weights(32, 16, 4, 4), strides=[2, 2])
add("DeformConv", IMAGE, KERNEL, real(1, 18, 54, 54), opset=22)
add("MaxPool AveragePool LpPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2])
add("MaxPool/indices", IMAGE, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
add("GlobalAveragePool GlobalMaxPool GlobalLpPool", IMAGE)
add(
    "MaxUnpool",
    real(1, 32, 28, 28),
    lambda scale: np.arange(scale * 32 * 28 * 28).reshape(-1, 32, 28, 28) * 4,
    kernel_shape=[2, 2],
    strides=[2, 2],
)
add("Col2Im", real(1, 16 * 9, 30 * 30), [32, 32], [3, 3])
for mode in ("nearest", "linear", "cubic"):
    add(f"Resize/{mode}", IMAGE, None, [1.0, 1.0, 2.0, 2.0], mode=mode)
    add(f"GridSample/{mode}", IMAGE, real(1, 56, 56, 2), mode=mode)
add("Resize/antialias", real(1, 3, 480, 640), None, [1, 1, 0.3, 0.3], mode="linear", antialias=1)
add("AffineGrid", real(1, 2, 3), lambda scale: np.array([scale, 3, 224, 224]))
MAP, BINS = fixed(real(1, 64, 64, 64)), {"output_height": 7, "output_width": 7}
add("RoiAlign", MAP, boxes(50, 64), index(1, 50), sampling_ratio=2, **BINS)
add("RoiAlign/adaptive", MAP, boxes(50, 64), index(1, 50), **BINS)
add("MaxRoiPool", MAP, boxes(50, 64, batch=True), pooled_shape=[7, 7])
microsoft(
    "CropAndResize", MAP, boxes(50, 1), index(1, 50, dtype=np.int32), np.array([7, 7], np.int32)
)
for name, classes, most in (("", 1, 300), ("/classes", 80, 100)):
    add(
        f"NonMaxSuppression{name}",
        lambda scale: boxes(1000, 640)(scale)[None],
        lambda scale, classes=classes: RANDOM.random((1, classes, 1000 * scale), np.float32) ** 9,
        [most],
        [0.5],
        [0.25],
    )

# Signals and sequences.
add("DFT", real(100, 512, 1), onesided=1)
add("DFT/400", real(100, 400, 1), onesided=1, **WHOLE)
add("DFT/long", real(1, 16384, 2), **WHOLE)
add("STFT", real(1, 16000, 1), 160, positive(400).draw())
add("HannWindow HammingWindow BlackmanWindow", lambda scale: np.array(2048 * scale))
add("MelWeightMatrix", 80, lambda scale: np.array(512 * scale), 16000, 0.0, 8000.0)
for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    add(name, real(1500, 1, 128), *(weights(1, gates * 128, 128) for _ in "wr"), hidden_size=128)
for name, x, ways, units in (
    ("LSTM/step", real(1, 1, 128), 1, 128),
    ("LSTM/batch", real(50, 32, 128), 1, 128),
    ("LSTM/wide", real(50, 1, 512), 1, 512),
    ("LSTM/both", real(128, 1, 256), 2, 128),
    ("GRU/both", real(128, 1, 112), 2, 56),
):
    rows = (4 if name.startswith("LSTM") else 3) * units
    given = weights(ways, rows, x.shape[2]), weights(ways, rows, units), weights(ways, 2 * rows)
    states = [fixed(real(ways, x.shape[1], units))] * (rows // units - 2)
    settings = {"direction": ("forward", "bidirectional")[ways - 1], "hidden_size": units}
    settings |= {"linear_before_reset": 1} if len(states) == 1 else {}
    add(name, x, *given, None, *states, outputs=1 + len(states), **settings)
microsoft(
    "DynamicQuantizeLSTM",
    real(50, 1, 512),
    *(Data((2, 512, 2048), np.int8, -64, 64).draw() for _ in "wr"),
    *[None] * 5,
    *(np.full(2, 5e-4), np.zeros(2, np.int8)) * 2,
    direction="bidirectional",
    hidden_size=512,
    tolerance=("--atol=2e-2",),
)
add("Attention", HEADS, HEADS, HEADS, is_causal=1, opset=23)
ANGLES = (weights(128, 32), weights(128, 32), index(128, 1, 128))
add("RotaryEmbedding", HEADS, *ANGLES, opset=23)
add("RotaryEmbedding/interleaved", HEADS, *ANGLES, interleaved=1, opset=23)
microsoft("Attention/fused", TOKENS, weights(768, 768) / 4, FEATURES, num_heads=4)
microsoft("MultiHeadAttention", TOKENS, TOKENS, TOKENS, num_heads=12)
microsoft("DynamicTimeWarping", real(50, 1500))
microsoft("UnfoldTensor", X, dim=1, size=7)
microsoft("CDist", real(128, 64), weights(512, 64), metric="sqeuclidean")
microsoft("Inverse", lambda scale: real(100, 8, 8).draw(scale) + 8 * np.eye(8, dtype=np.float32))

# Quantised.
add("QuantizeLinear", X, *U8, **ROUNDED)
add("DequantizeLinear", codes(128, 768), *U8)
add("DynamicQuantizeLinear", X, outputs=3, **ROUNDED)
add("MatMulInteger", codes(128, 768), MATRIX_CODES)
add("QLinearMatMul", codes(128, 768), *U8, MATRIX_CODES, *I8, 1.0, U8[1], **ROUNDED)
add("ConvInteger", codes(1, 32, 56, 56), codes(32, 32, 3, 3).draw() // 2)
add(
    "QLinearConv",
    codes(1, 32, 56, 56),
    *U8,
    (KERNEL * 99).astype(np.int8),
    *I8,
    1.0,
    U8[1],
    **ROUNDED,
)
microsoft("DynamicQuantizeMatMul", X, MATRIX_CODES, 0.002, **WHOLE)
microsoft(
    "MatMulNBits",
    X,
    codes(256, 24, 16).draw(),
    weights(256 * 24),
    K=768,
    N=256,
    block_size=32,
    bits=4,
)
microsoft("QLinearAdd QLinearMul", codes(128, 768), *U8, codes(128, 768), *U8, *U8, **ROUNDED)
microsoft("QLinearSigmoid QLinearLeakyRelu", codes(128, 768), *U8, *U8, **ROUNDED)
microsoft("QLinearGlobalAveragePool", codes(1, 32, 56, 56), *U8, *U8, **ROUNDED)
microsoft("QLinearAveragePool", codes(1, 32, 56, 56), *U8, *U8, kernel_shape=[2, 2], **ROUNDED)

# Random.
add("RandomUniformLike RandomNormalLike Bernoulli", POSITIVE, tolerance=None)
add("Multinomial", real(4, 32000), tolerance=None)
add("Multinomial/many", real(4, 1000), sample_size=1000, tolerance=None)

# Strings and classical models. The tables and trees are in `host_kernels`.
add("StringConcat Equal/strings", texts(1000), texts(1000))
add("StringSplit", texts(1000), outputs=2)
add("RegexFullMatch", texts(1000), pattern=r"(\d+ )*1\d*")
add("Cast/strings", INTEGERS, to=8)
classical("Binarizer Normalizer", TABLE)
classical("Scaler", TABLE, offset=weights(64), scale=weights(64))
classical("Imputer", TABLE, imputed_value_floats=weights(64), replaced_value_float=np.nan)
classical("ArrayFeatureExtractor", TABLE, index(64, 16).draw())
classical("FeatureVectorizer", TABLE, TABLE, inputdimensions=[64, 64])
classical("OneHotEncoder", index(100, 1000), cats_int64s=range(100))
classical("LinearRegressor", TABLE, coefficients=weights(64), intercepts=[0.5])
classical(
    "LinearClassifier",
    TABLE,
    coefficients=weights(640),
    intercepts=weights(10),
    classlabels_ints=range(10),
    post_transform="SOFTMAX",
    outputs=2,
)
SUPPORT = {
    "kernel_type": "RBF",
    "kernel_params": [0.1, 0.0, 3.0],
    "support_vectors": real(32000).draw(),
}
classical(
    "SVMRegressor", real(100, 64), coefficients=weights(500), rho=[0.5], n_supports=500, **SUPPORT
)
classical(
    "SVMClassifier",
    real(100, 64),
    coefficients=weights(9 * 500),
    rho=weights(45),
    vectors_per_class=[50] * 10,
    classlabels_ints=range(10),
    outputs=2,
    **SUPPORT,
)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="cargo xtask bench operators", description=__doc__)
    two_sizes.run(parser, PROBLEMS, {}, seconds=0.03, rounds=1, timeout=60)
