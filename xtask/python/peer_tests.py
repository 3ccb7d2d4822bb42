"""Small models for what ONNX's node tests leave out, whose expected outputs are onnxruntime's.

Those tests have fixed shapes and no constants. Here sizes are dynamic and met twice, settings are
initializers as in real files, and there are older opsets and the `com.microsoft` domain.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from data_sets import Array

RANDOM = np.random.default_rng(0)

# Each test is run with both of these as `n`, the size that its inputs depend on.
SIZES = (5, 38)

Fed = Callable[[int], Array]
Input = Fed | Array | None


@dataclass(frozen=True)
class PeerTest:
    name: str
    model: onnx.ModelProto
    inputs: Sequence[Fed]
    atol: float = 2e-5

    def data_sets(self) -> list[tuple[list[Array], list[Any]]]:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
        names = [port.name for port in self.model.graph.input]
        fed = ([np.asarray(make(size)) for make in self.inputs] for size in SIZES)
        return [(inputs, session.run(None, dict(zip(names, inputs, strict=True)))) for inputs in fed]


def floats(*shape: int) -> Array:
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


def positive(*shape: int) -> Array:
    return RANDOM.uniform(0.01, 0.02, shape).astype(np.float32)


def codes(dtype: Any, low: int, high: int, *shape: int) -> Array:
    return np.asarray(RANDOM.integers(low, high, shape), dtype)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def scalar(value: float, dtype: Any = np.float32) -> Array:
    return np.array(value, dtype)


def image(channels: int = 2) -> Fed:
    return lambda n: floats(2, channels, n, n + 3)


def node(
    name: str,
    operator: str,
    *inputs: Input,
    opset: int = 21,
    outputs: str = "y",
    atol: float = 2e-5,
    **attributes: Any,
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
    attributes = {key.rstrip("_"): value for key, value in attributes.items()}
    only = helper.make_node(operator, names, results, domain=domain, **attributes)
    declared = [onnx.ValueInfoProto(name=result) for result in results if result]
    for port in declared:
        if port.name == "text":
            port.type.tensor_type.elem_type = onnx.TensorProto.STRING
    graph = helper.make_graph([only], name, ports, declared, constants)
    opsets = [helper.make_opsetid("", opset), *([helper.make_opsetid(domain, 3 if "ml" in domain else 1)] if domain else [])]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return PeerTest(f"{operator.lower()}_{name}", model, fed, atol)


def text(name: str, graph: str, *inputs: Fed) -> PeerTest:
    """A graph in ONNX's text form."""
    header = '<ir_version: 10, opset_import: ["" : 18]> main '
    return PeerTest(name, onnx.parser.parse_model(header + graph), inputs)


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
    yield node("antialias", "Resize", image(), None, None, ints(2, 2, 3, 4), mode="linear", antialias=1)


def windows() -> Iterator[PeerTest]:
    transposed: dict[str, dict[str, Any]] = {
        "strided": {"strides": [2, 3], "pads": [1, 0, 1, 2], "output_padding": [1, 2]},
        "dilated": {"strides": [2, 1], "dilations": [3, 2]},
        "same_lower": {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        "stride_beyond_kernel": {"strides": [5, 5]},
    }
    for name, settings in transposed.items():
        yield node(name, "ConvTranspose", image(4), floats(4, 3, 3, 4), floats(6), group=2, **settings)
    pool: dict[str, Any] = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    yield node("indices", "MaxPool", image(), outputs="y,i", **pool)
    yield node("ceil_counting_padding", "AveragePool", image(), count_include_pad=1, **pool)
    yield node("ceil", "LpPool", image(), p=3, **pool)
    for mode in ("reflect", "edge", "wrap"):
        yield node(mode, "Pad", image(), ints(0, 0, 3, 1, 0, 0, 2, 4), mode=mode)
    yield node("opset7", "Pad", image(), opset=7, pads=[0, 0, 1, -1, 0, 1, 0, 2], value=1.5)
    for mode, padding, corners in product(("linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)):
        yield node(
            f"{mode}_{padding}_{corners}", "GridSample", image(), lambda n: floats(2, n, 3, 2) * 1.4,
            mode=mode, padding_mode=padding, align_corners=corners, atol=1e-4,
        )

    def regions(n: int) -> Array:
        starts = (floats(n, 2) + 1) * n / 3
        return np.concatenate([starts, starts + (floats(n, 2) + 1) * n / 2], 1)

    for ratio, opset in product((0, 2), (10, 16)):
        yield node(
            f"ratio_{ratio}_opset{opset}", "RoiAlign", image(), regions, lambda n: codes(np.int64, 0, 2, n),
            opset=opset, output_height=2, output_width=3, sampling_ratio=ratio, spatial_scale=0.9,
        )
    yield node(
        "regions", "MaxRoiPool", image(), lambda n: np.insert(regions(n), 0, 1, axis=1), pooled_shape=[2, 4]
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
            name + ("_ragged" if given else ""), operator, steps, *weights, given, floats(2, 3, 6),
            outputs="y,h,c" if gates == 4 else "y,h", direction="bidirectional", hidden_size=6, **settings,
        )
    yield node(
        "bidirectional", "com.microsoft.DynamicQuantizeLSTM", steps,
        codes(np.int8, -60, 60, 2, 4, 24), codes(np.int8, -60, 60, 2, 6, 24), floats(2, 48), None, None, None, None,
        positive(2, 24), np.zeros((2, 24), np.int8), positive(2, 24) / 2, np.zeros((2, 24), np.int8),
        outputs="y,h,c", direction="bidirectional", hidden_size=6, atol=1e-2,
    )


def control_flow() -> Iterator[PeerTest]:
    def rows(n: int) -> Array:
        return floats(n, 3)

    def count(n: int) -> Array:
        return scalar(4 * n, np.int64)

    yield text("loop_until_large", """(float[N, 3] x) => (y) <bool go = {1}, float two = {2}, float top = {1000}> {
        y = Loop("", go, x) <body = step (int64 i, bool c, float[N, 3] a) => (bool d, float[N, 3] b) {
            b = Mul(a, two) largest = ReduceMax<keepdims = 0>(b) d = Less(largest, top) }> }""", rows)
    yield text("loop_scans_until_large", """(float[N, 3] x) => (y, z) <bool go = {1}, float two = {2}, float top = {1000}> {
        y, z = Loop("", go, x) <body = step (int64 i, bool c, float[N, 3] a) => (bool d, float[N, 3] b, float largest) {
            b = Mul(a, two) largest = ReduceMax<keepdims = 0>(b) d = Less(largest, top) }> }""", rows)
    yield text("loop_grows", """(float[N, 3] x, int64 m) => (y) <int64[1] axis = {0}> {
        y = Loop(m, "", x) <body = step (int64 i, bool c, float[?, 3] a) => (bool d, float[?, 3] b) {
            mean = ReduceMean(a, axis) b = Concat<axis = 0>(a, mean) d = Identity(c) }> }""", rows, count)
    yield text("loop_slices_by_its_counter", """(float[N, 3] x, int64 m) => (y) <int64[1] zero = {0}, int64[1] one = {1}> {
        y = Loop(m, "") <body = step (int64 i, bool c) => (bool d, float s) {
            end = Add(i, one) part = Slice(x, zero, end) s = ReduceSum<keepdims = 0>(part) d = Identity(c) }> }""",
        rows, lambda n: scalar(n, np.int64))
    yield text("loop_waits_inside_each_trip", """(float[N, 3] x, int64 m) => (y, z) <float fall = {0.125}, float start = {1}> {
        y, z = Loop(m, "", start) <body = step (int64 i, bool c, float t) => (bool d, float u, int64 size) {
            above = Greater(x, t) found = NonZero(above) size = Size(found) u = Sub(t, fall) d = Identity(c) }> }""",
        rows, lambda n: scalar(n // 2, np.int64))
    yield text("loop_fills_a_sequence", """(float[N, 3] x, int64 m) => (y) {
        empty = SequenceEmpty()
        all = Loop(m, "", empty) <body = step (int64 i, bool c, seq(float[N, 3]) a) => (bool d, seq(float[N, 3]) b) {
            k = Cast<to = 1>(i) next = Mul(x, k) b = SequenceInsert(a, next) d = Identity(c) }>
        rest = SequenceErase(all) y = ConcatFromSequence<axis = -1, new_axis = 1>(rest) }""", rows, count)
    yield text("loops_nested_around_a_branch", """(float[N, 3] x, int64 m) => (y) <int64 twelve = {12}, int64 one = {1}> {
        y = Loop(twelve, "", x) <body = outer (int64 i, bool c, float[N, 3] a) => (bool d, float[N, 3] b) {
            d = Identity(c) first = Less(i, one)
            e = If(first) <then_branch = t () => (float[N, 3] p) { p = Neg(a) }, else_branch = f () => (float[N, 3] q) { q = Abs(a) }>
            b = Loop(m, "", e) <body = inner (int64 j, bool g, float[N, 3] r) => (bool h, float[N, 3] s) {
                h = Identity(g) sum = Add(r, x) s = Tanh(sum) }> }> }""", rows, count)
    yield text("scan_backwards_over_columns", """(float[3, N] x) => (y, z) <float[3] start = {0, 1, 2}> {
        y, z = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = step (float[3] a, float[3] e) => (float[3] b, float[3] o) { b = Add(a, e) o = Mul(b, e) }> }""",
        lambda n: floats(3, n))
    yield text("branches_on_data_to_different_shapes", """(float[N, 3] x) => (y) <float many = {40}> {
        size = Abs(x) total = ReduceSum<keepdims = 0>(size) c = Less(total, many)
        y = If(c) <then_branch = t () => (float[?, ?] p) { p = Transpose(x) },
                   else_branch = f () => (float[?, ?] q) { q = Concat<axis = 1>(x, size) }> }""", rows)
    yield text("sizes_through_floats", """(float[N, 3] x) => (y) <float[2] parts = {0.5, 1}, float seven = {7}, int64[2] zero = {0, 0}> {
        shape = Shape(x) real = Cast<to = 1>(shape) sevenths = Div(real, seven) up = Ceil(sevenths) padded = Mul(up, seven)
        half = Mul(padded, parts) whole = Cast<to = 7>(half) pads = Concat<axis = 0>(zero, whole) y = Pad(x, pads) }""", rows)


def others() -> Iterator[PeerTest]:
    def cube(n: int) -> Array:
        return floats(2, n, n)

    equations = ("bij,bjk,bkl->bil", "bii->b", "...ij,...kj", "bij,cij->jcb", "bij,bij->bij", "bij,bkl->ik")
    for index, equation in enumerate(equations):
        yield node(str(index), "Einsum", *[cube] * (equation.count(",") + 1), equation=equation, atol=2e-3)
    for length in (400, 2048):
        yield node(f"length_{length}", "DFT", lambda n: floats(2, 30 * n, 2), scalar(length, np.int64), atol=2e-3)
    yield node("long_frames", "STFT", lambda n: floats(2, 1100 + 20 * n, 1), scalar(160, np.int64), floats(1024), atol=2e-3)
    yield node("rows", "Unique", lambda n: codes(np.int64, 0, 2, n, 3), outputs="y,i,j,c", axis=0, sorted=0)
    yield node("of_nothing", "NonZero", lambda n: np.zeros((n, 2), np.float32))
    yield node("opset9", "TopK", cube, opset=9, outputs="y,i", k=3, axis=1)
    yield node("batch", "Det", lambda n: floats(n, 6, 6))
    yield node("opset11", "LogSoftmax", cube, opset=11)
    yield node("opset18", "GroupNormalization", image(6), floats(3), floats(3), opset=18, num_groups=3)
    yield node("rms", "SimplifiedLayerNormalization", lambda n: floats(n, 8), floats(8), epsilon=1e-3)
    yield text("cast_to_text_and_back", """(int64[N] x) => (string[N] y, float[N] z) {
        y = Cast<to = 8>(x) z = Cast<to = 1>(y) }""", lambda n: codes(np.int64, -99, 99, n))


def quantised() -> Iterator[PeerTest]:
    def unsigned(*shape: int) -> Fed:
        return lambda n: codes(np.uint8, 0, 256, *(size or n for size in shape))

    def with_parameters(value: Input) -> tuple[Input, Input, Input]:
        return value, positive(), codes(np.uint8, 100, 150)

    microsoft, result = "com.microsoft.", (scalar(0.05), scalar(120, np.uint8))
    weights, zero = codes(np.int8, -60, 60, 8, 6), codes(np.int8, -3, 3, 6)
    yield node("zero_points", "MatMulInteger", unsigned(2, 0, 8), weights, unsigned(), zero)
    conv: dict[str, Any] = {"pads": [1, 0, 2, 1], "group": 2}
    filters = codes(np.uint8, 0, 120, 6, 2, 3, 3)
    yield node("padded", "ConvInteger", unsigned(2, 4, 0, 6), filters, unsigned(), scalar(60, np.uint8), **conv)
    yield node(
        "per_channel", "QLinearConv", *with_parameters(unsigned(2, 4, 0, 6)), codes(np.int8, -60, 60, 6, 2, 3, 3),
        positive(6), np.zeros(6, np.int8), *result, codes(np.int32, -999, 999, 6), **conv,
    )
    yield node("per_column", microsoft + "DynamicQuantizeMatMul", lambda n: floats(2, n, 8), weights, positive(6), zero, floats(6))
    yield node("biased", microsoft + "MatMulIntegerToFloat", unsigned(0, 8), weights, positive(), positive(6), unsigned(), zero, floats(6))
    yield node(
        "transposed", microsoft + "QGemm", *with_parameters(unsigned(0, 8)), weights.T.copy(), positive(6), zero,
        codes(np.int32, -99, 99, 6), *result, transB=1,
    )
    first, second = with_parameters(unsigned(2, 3, 0, 4)), with_parameters(unsigned(2, 3, 0, 4))
    for operator in ("QLinearAdd", "QLinearMul"):
        yield node("bytes", microsoft + operator, *first, *second, *result)
    for operator in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"):
        yield node("bytes", microsoft + operator, *first, *result)
    yield node("bytes", microsoft + "QLinearAveragePool", *first, *result, kernel_shape=[2, 2], channels_last=1)
    yield node("bytes", microsoft + "QLinearSoftmax", *first, scalar(1 / 256), scalar(0, np.uint8), axis=-1, opset_=13)
    yield node("bytes", microsoft + "QLinearConcat", *result, *first, *second, axis=1)

    for bits, depth, has_zeros in product((2, 4, 8), (64, 80), (False, True)):
        blocks = -(-depth // 32)
        zeros = codes(np.uint8, 0, 256, 6, -(-blocks * bits // 8)) if has_zeros else None
        yield node(
            f"{bits}_bits_{depth}_deep" + "_zeros" * has_zeros, microsoft + "MatMulNBits", unit_rows(depth),
            codes(np.uint8, 0, 256, 6, blocks, 4 * bits), positive(6, blocks), zeros, None, floats(6),
            K=depth, N=6, bits=bits, block_size=32, atol=1e-4,
        )
    for bits, has_zeros in product((4, 8), (False, True)):
        yield node(
            f"{bits}_bits" + "_zeros" * has_zeros, microsoft + "GatherBlockQuantized", codes(np.uint8, 0, 256, 9, 6 * bits),
            lambda n: codes(np.int64, -9, 9, 2, n), positive(9, 3),
            codes(np.uint8, 0, 256, 9, -(-3 * bits // 8)) if has_zeros else None, bits=bits, block_size=16,
        )


def unit_rows(width: int, batch: int = 2) -> Fed:
    return lambda n: floats(batch, n, width)


def fused() -> Iterator[PeerTest]:
    microsoft, x, vector = "com.microsoft.", unit_rows(8), floats(8)
    for operator in ("BiasGelu", "FastGelu"):
        yield node("biased", microsoft + operator, x, vector)
    for operator in ("Gelu", "QuickGelu"):
        yield node("plain", microsoft + operator, x)
    yield node("with_sum", microsoft + "SkipLayerNormalization", x, x, vector, floats(8), floats(8), outputs="y,,,s")
    yield node("with_sum", microsoft + "SkipSimplifiedLayerNormalization", x, x, vector, floats(8), outputs="y,,,s")
    yield node(
        "masked", microsoft + "EmbedLayerNormalization", lambda n: codes(np.int32, 0, 9, 2, n), lambda n: codes(np.int32, 0, 2, 2, n),
        floats(9, 8), floats(40, 8), floats(2, 8), vector, floats(8), padding_mask, outputs="y,m",
    )
    yield node("transposed", microsoft + "FusedMatMul", x, x, transB=1, alpha=0.3)
    yield node("batch_transposed", microsoft + "FusedMatMul", x, lambda n: floats(n, 8, 3), transBatchA=1)
    yield node("leaky", microsoft + "FusedGemm", lambda n: floats(n, 8), floats(8, 8), vector, activation="LeakyRelu", activation_alpha=0.2)
    yield node(
        "clipped_sum", microsoft + "FusedConv", image(), floats(2, 2, 1, 1), floats(2), image(),
        activation="Clip", activation_params=[-0.5, 0.7],
    )


def padding_mask(n: int) -> Array:
    return (np.arange(n) < np.array([[n], [n - 2]])).astype(np.int32)


def attention() -> Iterator[PeerTest]:
    microsoft, x = "com.microsoft.", unit_rows(32)
    projection = floats(32, 96) / 3, floats(96)
    masks: dict[str, Fed] = {
        "flags": padding_mask,
        "ends": lambda n: np.array([n, 3], np.int32),
        "ends_and_starts": lambda n: np.array([n, 4, 1, 2], np.int32),
    }
    for name, mask in masks.items():
        yield node(name, microsoft + "Attention", x, *projection, mask, num_heads=2)
    yield node(
        "causal_with_past", microsoft + "Attention", x, *projection, None, lambda n: floats(2, 2, 2, 3, 16),
        outputs="y,p", num_heads=2, unidirectional=1,
    )
    yield node(
        "masked", microsoft + "QAttention", lambda n: codes(np.uint8, 0, 256, 2, n, 32), codes(np.int8, -60, 60, 32, 96), floats(96),
        scalar(0.005), scalar(0.01), padding_mask, scalar(128, np.uint8), scalar(0, np.int8), num_heads=2,
    )
    yield node(
        "masked_and_biased", microsoft + "MultiHeadAttention", x, x, x, floats(96), padding_mask,
        lambda n: floats(1, 2, n, n), num_heads=2,
    )
    yield node(
        "causal_with_past", microsoft + "MultiHeadAttention", x, x, x, None, None, None,
        *[lambda n: floats(2, 2, 3, 16)] * 2, outputs="y,k,v", num_heads=2, unidirectional=1,
    )
    yield node("cached_cross", microsoft + "MultiHeadAttention", x, *[lambda n: floats(2, 2, 7, 16)] * 2, floats(96), num_heads=2)

    tables = floats(99, 8), floats(99, 8)
    yield node("offset", microsoft + "RotaryEmbedding", x, lambda n: ints(n), *tables, interleaved=1)
    yield node(
        "partial", microsoft + "RotaryEmbedding", x, lambda n: codes(np.int64, 0, 99, 2, n), floats(99, 4), floats(99, 4),
        num_heads=2, rotary_embedding_dim=8,
    )

    # For each size: the new positions, those that the cache has room for, and each sequence's total.
    situations: dict[str, Callable[[int], tuple[int, int, list[int]]]] = {
        "prompt": lambda n: (n, 0, [n, n]),
        "token": lambda n: (1, n, [n + 1]),
        "chunk": lambda n: (3, n, [n + 3]),
        "ragged_token": lambda n: (1, n, [n + 1, n - 1]),
    }
    variants: dict[str, dict[str, Any]] = {
        "plain": {},
        "rotary_window": {"do_rotary": 1, "local_window_size": 3},
        "capped_smooth": {"softcap": 0.5, "smooth_softmax": 1, "do_rotary": 1, "rotary_interleaved": 1},
    }
    for (situation, sizes), (variant, settings) in product(situations.items(), variants.items()):
        yield grouped_query(f"{situation}_{variant}", sizes, settings, tables)


def grouped_query(
    name: str, sizes: Callable[[int], tuple[int, int, list[int]]], settings: dict[str, Any], tables: Sequence[Array]
) -> PeerTest:
    batch = len(sizes(9)[2])

    def new(width: int) -> Fed:
        return lambda n: floats(batch, sizes(n)[0], width)

    def cache(n: int) -> Array:
        step, room, totals = sizes(n)
        is_used = np.arange(room)[:, None] < np.reshape(totals, (-1, 1, 1, 1)) - step
        return np.where(is_used, floats(batch, 2, room, 16), np.float32(0))

    projections = (new(128), None, None) if "softcap" in settings else (new(64), new(32), new(32))
    return node(
        name, "com.microsoft.GroupQueryAttention", *projections, cache, cache,
        lambda n: np.array(sizes(n)[2], np.int32) - 1, lambda n: scalar(max(sizes(n)[2]), np.int32),
        *(tables if "do_rotary" in settings else ()), outputs="y,k,v", num_heads=4, kv_num_heads=2, **settings,
    )


def forest(prefix: str, targets: int, lowest: float) -> dict[str, Any]:
    """Three trees, in each of which node 0 leads to a leaf and to another branch."""
    leaves = list(product(range(3), (1, 3, 4), range(targets)))
    return {
        "nodes_treeids": [tree for tree in range(3) for _ in range(5)],
        "nodes_nodeids": [0, 1, 2, 3, 4] * 3,
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF"] * 3,
        "nodes_featureids": codes(np.int64, 0, 4, 15).tolist(),
        "nodes_values": (floats(15) / 2).tolist(),
        "nodes_truenodeids": [1, 0, 3, 0, 0] * 3,
        "nodes_falsenodeids": [2, 0, 4, 0, 0] * 3,
        f"{prefix}_treeids": [leaf[0] for leaf in leaves],
        f"{prefix}_nodeids": [leaf[1] for leaf in leaves],
        f"{prefix}_ids": [leaf[2] for leaf in leaves],
        f"{prefix}_weights": RANDOM.uniform(lowest, 1 / 3, len(leaves)).tolist(),
    }


def classical() -> Iterator[PeerTest]:
    def x(n: int) -> Array:
        return floats(n, 4)

    def whole(n: int) -> Array:
        return codes(np.int64, 0, 4, n, 1)

    def listed(count: int) -> Any:
        return floats(count).tolist()

    ml, names = "ai.onnx.ml.", ["a", "b", "c"]
    yield node("columns", ml + "Scaler", x, offset=listed(4), scale=listed(4))
    yield node("rows", ml + "Normalizer", x, norm="L1")
    yield node("zeros", ml + "Imputer", whole, imputed_value_int64s=[9], replaced_value_int64=2)
    yield node("numbers", ml + "OneHotEncoder", whole, cats_int64s=[3, 0, 1])
    yield node("to_text", ml + "CategoryMapper", whole, outputs="text", cats_int64s=[3, 0, 1], cats_strings=names)
    yield node("targets", ml + "LinearRegressor", x, coefficients=listed(8), intercepts=listed(2), targets=2)
    yield node(
        "named", ml + "LinearClassifier", x, outputs="text,z", coefficients=listed(12), intercepts=listed(3),
        classlabels_strings=names, post_transform="SOFTMAX",
    )
    for aggregate in ("SUM", "AVERAGE", "MAX"):
        yield node(
            aggregate.lower(), ml + "TreeEnsembleRegressor", x, n_targets=2, aggregate_function=aggregate,
            base_values=listed(2), **forest("target", 2, -1),
        )
    trees, labels = ml + "TreeEnsembleClassifier", "classlabels_int64s"
    classifiers: dict[str, dict[str, Any]] = {
        "three_classes": {labels: [4, 5, 6], **forest("class", 3, 0)},
        "one_probability": {labels: [0, 1], **forest("class", 1, 0)},
        "one_margin": {labels: [0, 1], "post_transform": "LOGISTIC", "base_values": [0.2], **forest("class", 1, -0.4)},
    }
    for name, settings in classifiers.items():
        yield node(name, trees, x, outputs="y,z", **settings)


def peer_tests() -> Iterator[PeerTest]:
    for group in (resizes, windows, recurrences, control_flow, others, quantised, fused, attention, classical):
        yield from group()
