"""Single operators of the default domain."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from testdata.data_sets import Array
from testdata.peer_tests.building import (
    Fed,
    PeerTest,
    codes,
    floats,
    image,
    ints,
    node,
    positive,
    scalar,
)


def resizes() -> Iterator[PeerTest]:
    scales = {"double": 2.0, "third_more": 1.3, "half": 0.5}
    transformations = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    for mode, coordinates in product(("nearest", "linear", "cubic"), transformations):
        settings: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coordinates}
        for label, scale in scales.items():
            given = np.array([1, 1, scale, scale], np.float32)
            yield node(f"{mode}_{coordinates}_{label}", "Resize", image(), None, given, **settings)
        sizes: Fed = lambda n: ints(2, 2, 2 * n - 1, n + 9)  # noqa: E731
        yield node(f"{mode}_{coordinates}_sizes", "Resize", image(), None, None, sizes, **settings)
    for mode in ("nearest", "linear"):
        given = np.array([1, 1, 2, 1.5], np.float32)
        yield node(f"opset7_{mode}", "Upsample", image(), opset=7, mode=mode, scales=list(given))
        yield node(f"opset10_{mode}", "Resize", image(), given, opset=10, mode=mode)
        shrink = np.array([1, 1, 0.6, 0.4], np.float32)
        yield node(f"opset10_{mode}_down", "Resize", image(), shrink, opset=10, mode=mode)
    yield node(
        "antialias", "Resize", image(), None, None, ints(2, 2, 3, 4), mode="linear", antialias=1
    )


def windows() -> Iterator[PeerTest]:
    transposed: dict[str, dict[str, Any]] = {
        "strided": {"strides": [2, 3], "pads": [1, 0, 1, 2], "output_padding": [1, 2]},
        "dilated": {"strides": [2, 1], "dilations": [3, 2]},
        "same_lower": {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        "stride_beyond_kernel": {"strides": [5, 5]},
    }
    for name, settings in transposed.items():
        yield node(
            name, "ConvTranspose", image(4), floats(4, 3, 3, 4), floats(6), group=2, **settings
        )
    pool: dict[str, Any] = {
        "kernel_shape": [3, 2],
        "strides": [2, 3],
        "pads": [1, 0, 1, 1],
        "ceil_mode": 1,
    }
    yield node("indices", "MaxPool", image(), outputs="y,i", **pool)
    yield node("ceil_counting_padding", "AveragePool", image(), count_include_pad=1, **pool)
    yield node("ceil", "LpPool", image(), p=3, **pool)
    for mode in ("reflect", "edge", "wrap"):
        yield node(mode, "Pad", image(), ints(0, 0, 3, 1, 0, 0, 2, 4), mode=mode)
    yield node("opset7", "Pad", image(), opset=7, pads=[0, 0, 1, -1, 0, 1, 0, 2], value=1.5)
    for mode, padding, corners in product(
        ("linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        yield node(
            f"{mode}_{padding}_{corners}",
            "GridSample",
            image(),
            lambda n: floats(2, n, 3, 2) * 1.4,
            mode=mode,
            padding_mode=padding,
            align_corners=corners,
            atol=1e-4,
        )

    def regions(n: int) -> Array:
        starts = (floats(n, 2) + 1) * n / 3
        return np.concatenate([starts, starts + (floats(n, 2) + 1) * n / 2], 1)

    for ratio, opset in product((0, 2), (10, 16)):
        yield node(
            f"ratio_{ratio}_opset{opset}",
            "RoiAlign",
            image(),
            regions,
            lambda n: codes(np.int64, 0, 2, n),
            opset=opset,
            output_height=2,
            output_width=3,
            sampling_ratio=ratio,
            spatial_scale=0.9,
        )
    yield node(
        "regions",
        "MaxRoiPool",
        image(),
        lambda n: np.insert(regions(n), 0, 1, axis=1),
        pooled_shape=[2, 4],
    )


def recurrences() -> Iterator[PeerTest]:
    def lengths(n: int) -> Array:
        return np.array([n, 2, n - 1], np.int32)

    def steps(n: int) -> Array:
        return floats(n, 3, 4)

    variants: list[tuple[str, str, int, dict[str, Any]]] = [
        ("RNN", "relu", 1, {"activations": ["Relu", "Tanh"], "clip": 2.0}),
        ("GRU", "reset_first", 3, {}),
        ("GRU", "reset_last", 3, {"linear_before_reset": 1}),
        ("LSTM", "plain", 4, {}),
        ("LSTM", "coupled", 4, {"input_forget": 1, "clip": 0.7}),
    ]
    for (operator, name, gates, settings), given in product(variants, (None, lengths)):
        weights = floats(2, gates * 6, 4), floats(2, gates * 6, 6) / 2, floats(2, gates * 12)
        yield node(
            name + ("_ragged" if given else ""),
            operator,
            steps,
            *weights,
            given,
            floats(2, 3, 6),
            outputs="y,h,c" if gates == 4 else "y,h",
            direction="bidirectional",
            hidden_size=6,
            **settings,
        )
    yield node(
        "bidirectional",
        "com.microsoft.DynamicQuantizeLSTM",
        steps,
        codes(np.int8, -60, 60, 2, 4, 24),
        codes(np.int8, -60, 60, 2, 6, 24),
        floats(2, 48),
        None,
        None,
        None,
        None,
        positive(2, 24),
        np.zeros((2, 24), np.int8),
        positive(2, 24) / 2,
        np.zeros((2, 24), np.int8),
        outputs="y,h,c",
        direction="bidirectional",
        hidden_size=6,
        atol=1e-2,
    )


def others() -> Iterator[PeerTest]:
    def cube(n: int) -> Array:
        return floats(2, n, n)

    equations = (
        "bij,bjk,bkl->bil",
        "bii->b",
        "...ij,...kj",
        "bij,cij->jcb",
        "bij,bij->bij",
        "bij,bkl->ik",
    )
    for index, equation in enumerate(equations):
        yield node(
            str(index), "Einsum", *[cube] * (equation.count(",") + 1), equation=equation, atol=2e-3
        )
    for length in (400, 2048):
        yield node(
            f"length_{length}",
            "DFT",
            lambda n: floats(2, 30 * n, 2),
            scalar(length, np.int64),
            atol=2e-3,
        )
    yield node(
        "long_frames",
        "STFT",
        lambda n: floats(2, 1100 + 20 * n, 1),
        scalar(160, np.int64),
        floats(1024),
        atol=2e-3,
    )
    yield node(
        "rows", "Unique", lambda n: codes(np.int64, 0, 2, n, 3), outputs="y,i,j,c", axis=0, sorted=0
    )
    yield node("of_nothing", "NonZero", lambda n: np.zeros((n, 2), np.float32))
    yield node("opset9", "TopK", cube, opset=9, outputs="y,i", k=3, axis=1)
    yield node("opset7", "ImageScaler", image(), opset=7, scale=0.5, bias=[1.0, 2.0])
    yield node("opset7", "Crop", image(), opset=7, border=[1, 2, 3, 1])
    for operator in ("Affine", "ScaledTanh"):
        yield node("opset7", operator, cube, opset=7, alpha=0.5, beta=2.0)
    yield node("batch", "Det", lambda n: floats(n, 6, 6))
    yield node("opset11", "LogSoftmax", cube, opset=11)
    yield node(
        "opset18", "GroupNormalization", image(6), floats(3), floats(3), opset=18, num_groups=3
    )
    yield node(
        "rms", "SimplifiedLayerNormalization", lambda n: floats(n, 8), floats(8), epsilon=1e-3
    )
    yield node(
        "statistic", "SimplifiedLayerNormalization", cube, lambda n: floats(n), outputs="y,s"
    )
    for name, flags in {"across": (1, 1), "centred": (0, 0)}.items():
        yield node(
            f"opset7_{name}",
            "MeanVarianceNormalization",
            image(),
            opset=7,
            across_channels=flags[0],
            normalize_variance=flags[1],
        )


def leniencies() -> Iterator[PeerTest]:
    """What the standard forbids or has dropped, but files have because onnxruntime takes it."""

    def x(n: int) -> Array:
        return floats(1, 3, n)

    yield node("beside_nothing", "Concat", x, lambda n: floats(n, 0, 2 * n), x, axis=1)
    yield node("axis_twice", "ReduceSum", x, ints(2, -1))
    yield node("axis_twice", "Squeeze", x, ints(0, 0))
    yield node("longest_step", "Slice", x, ints(0), ints(2**63 - 1), ints(2), ints(2**63 - 1))
    yield node("opset9", "DynamicSlice", x, ints(1), ints(-1), ints(2), opset=9)
    yield node("opset7", "Scale", x, opset=7, scale=2.5)
    yield node("opset7", "ParametricSoftplus", x, opset=7, alpha=0.5, beta=2.0)
    yield node("beyond_the_input", "AveragePool", x, kernel_shape=[7], strides=[4])
    yield node(
        "valid_ceil", "MaxPool", x, kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1
    )
    weights, lengths = (floats(1, 6, 3), floats(1, 6, 2)), np.array([0, 2], np.int32)
    yield node(
        "no_steps",
        "GRU",
        lambda _: floats(2, 2, 3),
        *weights,
        None,
        lengths,
        floats(1, 2, 2),
        outputs="y,h",
        hidden_size=2,
    )


def uneven_regions() -> Iterator[PeerTest]:
    def uneven(n: int) -> Array:
        """One region is the whole image, and has most of the samples. One has none."""
        return np.array([[0, 0, n + 3, n], [3, 3, 1, 1], [0.5, 1, 2, 2.5]], np.float32)

    for mode in ("avg", "max"):
        images = np.array([1, 0, 0])
        yield node(f"uneven_{mode}", "RoiAlign", image(), uneven, images, mode=mode, output_width=2)


def long_recurrences() -> Iterator[PeerTest]:
    """Too long to unroll, and with more units than a vector has lanes."""

    def steps(n: int) -> Array:
        return floats(9 * n, 2, 3)

    states = floats(1, 2, 20), floats(1, 2, 20)
    hard = {"activations": ["HardSigmoid", "Tanh"], "activation_alpha": [0.2]}
    variants: list[tuple[str, str, int, tuple[Array, ...], dict[str, Any]]] = [
        ("RNN", "long", 1, (), {}),
        ("GRU", "long", 3, states[:1], {"linear_before_reset": 1, "direction": "reverse"}),
        ("GRU", "hard_gates", 3, (), {**hard, "activation_beta": [0.5]}),
        ("LSTM", "long_with_peepholes", 4, (*states, floats(1, 60)), {}),
    ]
    for operator, name, gates, rest, settings in variants:
        weights = floats(1, gates * 20, 3), floats(1, gates * 20, 20) / 4, floats(1, gates * 40)
        outputs = "y,h,c" if gates == 4 else "y,h"
        given = steps, *weights, None, *rest
        yield node(name, operator, *given, outputs=outputs, hidden_size=20, **settings)
    scale, zero = np.array([0.002], np.float32), np.array([120], np.uint8)
    yield node(
        "unsigned",
        "com.microsoft.DynamicQuantizeLSTM",
        steps,
        *(codes(np.uint8, 0, 256, 1, depth, 80) for depth in (3, 20)),
        *(None, None, *states, None),
        *(scale, zero) * 2,
        outputs="y,h,c",
        hidden_size=20,
        atol=1e-2,
    )
