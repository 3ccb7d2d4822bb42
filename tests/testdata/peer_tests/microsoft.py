"""Quantised and fused operators, most of them of the `com.microsoft` domain."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from testdata.data_sets import Array
from testdata.peer_tests.building import (
    Fed,
    Input,
    PeerTest,
    codes,
    floats,
    image,
    ints,
    node,
    positive,
    scalar,
    unit_rows,
)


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
    yield node(
        "padded",
        "ConvInteger",
        unsigned(2, 4, 0, 6),
        filters,
        unsigned(),
        scalar(60, np.uint8),
        **conv,
    )
    yield node(
        "per_channel",
        "QLinearConv",
        *with_parameters(unsigned(2, 4, 0, 6)),
        codes(np.int8, -60, 60, 6, 2, 3, 3),
        positive(6),
        np.zeros(6, np.int8),
        *result,
        codes(np.int32, -999, 999, 6),
        **conv,
    )
    yield node(
        "zero_point_per_channel",
        "QLinearConv",
        *with_parameters(unsigned(2, 4, 0, 6)),
        filters,
        positive(6),
        np.full(6, 57, np.uint8),
        *result,
        **conv,
    )
    yield node(
        "per_column",
        microsoft + "DynamicQuantizeMatMul",
        lambda n: floats(2, n, 8),
        weights,
        positive(6),
        zero,
        floats(6),
    )
    yield node(
        "biased",
        microsoft + "MatMulIntegerToFloat",
        unsigned(0, 8),
        weights,
        positive(),
        positive(6),
        unsigned(),
        zero,
        floats(6),
    )
    yield node(
        "transposed",
        microsoft + "QGemm",
        *with_parameters(unsigned(0, 8)),
        weights.T.copy(),
        positive(6),
        zero,
        codes(np.int32, -99, 99, 6),
        *result,
        transB=1,
    )
    first, second = with_parameters(unsigned(2, 3, 0, 4)), with_parameters(unsigned(2, 3, 0, 4))
    for operator in ("QLinearAdd", "QLinearMul"):
        yield node("bytes", microsoft + operator, *first, *second, *result)
    for operator in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"):
        yield node("bytes", microsoft + operator, *first, *result)
    yield node(
        "bytes",
        microsoft + "QLinearAveragePool",
        *first,
        *result,
        kernel_shape=[2, 2],
        channels_last=1,
    )
    yield node(
        "bytes",
        microsoft + "QLinearSoftmax",
        *first,
        scalar(1 / 256),
        scalar(0, np.uint8),
        axis=-1,
        opset_=13,
    )
    yield node(
        "bytes", microsoft + "QLinearWhere", lambda n: floats(n, 4) > 0, *first, *second, *result
    )
    yield node(
        "words", microsoft + "QuantizeLinear", unit_rows(3), scalar(1e-4), scalar(9, np.int16)
    )
    yield node(
        "words", microsoft + "DequantizeLinear", lambda n: codes(np.int16, -999, 999, n), positive()
    )
    yield node("bytes", microsoft + "QLinearConcat", *result, *first, *second, axis=1)

    for bits, depth, has_zeros in product((2, 4, 8), (64, 80), (False, True)):
        blocks = -(-depth // 32)
        zeros = codes(np.uint8, 0, 256, 6, -(-blocks * bits // 8)) if has_zeros else None
        yield node(
            f"{bits}_bits_{depth}_deep" + "_zeros" * has_zeros,
            microsoft + "MatMulNBits",
            unit_rows(depth),
            codes(np.uint8, 0, 256, 6, blocks, 4 * bits),
            positive(6, blocks),
            zeros,
            None,
            floats(6),
            K=depth,
            N=6,
            bits=bits,
            block_size=32,
            atol=1e-4,
        )
    for bits, has_zeros in product((4, 8), (False, True)):
        yield node(
            f"{bits}_bits" + "_zeros" * has_zeros,
            microsoft + "GatherBlockQuantized",
            codes(np.uint8, 0, 256, 9, 6 * bits),
            lambda n: codes(np.int64, -9, 9, 2, n),
            positive(9, 3),
            codes(np.uint8, 0, 256, 9, -(-3 * bits // 8)) if has_zeros else None,
            bits=bits,
            block_size=16,
        )


def fused() -> Iterator[PeerTest]:
    microsoft, x, vector = "com.microsoft.", unit_rows(8), floats(8)
    for operator in ("BiasGelu", "FastGelu"):
        yield node("biased", microsoft + operator, x, vector)
    for operator in ("Gelu", "QuickGelu"):
        yield node("plain", microsoft + operator, x)
    yield node(
        "with_sum",
        microsoft + "SkipLayerNormalization",
        x,
        x,
        vector,
        floats(8),
        floats(8),
        outputs="y,,,s",
    )
    yield node(
        "with_sum",
        microsoft + "SkipSimplifiedLayerNormalization",
        x,
        x,
        vector,
        floats(8),
        outputs="y,,,s",
    )
    yield node(
        "masked",
        microsoft + "EmbedLayerNormalization",
        lambda n: codes(np.int32, 0, 9, 2, n),
        lambda n: codes(np.int32, 0, 2, 2, n),
        floats(9, 8),
        floats(40, 8),
        floats(2, 8),
        vector,
        floats(8),
        padding_mask,
        outputs="y,m",
    )
    yield node("upper", microsoft + "Trilu", x, scalar(1, np.int64))
    yield node(
        "whole",
        microsoft + "Range",
        scalar(1, np.int64),
        lambda n: scalar(n, np.int64),
        scalar(2, np.int64),
    )
    yield node("no_step", microsoft + "Range", scalar(1, np.int64), lambda n: scalar(n, np.int64))
    yield node(
        "default", microsoft + "GridSample", image(), lambda n: floats(2, n, 3, 2), atol=1e-4
    )
    yield node("transposed", microsoft + "FusedMatMul", x, x, transB=1, alpha=0.3)
    yield node(
        "batch_transposed", microsoft + "FusedMatMul", x, lambda n: floats(n, 8, 3), transBatchA=1
    )
    yield node(
        "leaky",
        microsoft + "FusedGemm",
        lambda n: floats(n, 8),
        floats(8, 8),
        vector,
        activation="LeakyRelu",
        activation_alpha=0.2,
    )
    yield node(
        "clipped_sum",
        microsoft + "FusedConv",
        image(),
        floats(2, 2, 1, 1),
        floats(2),
        image(),
        activation="Clip",
        activation_params=[-0.5, 0.7],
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
        "causal_with_past",
        microsoft + "Attention",
        x,
        *projection,
        None,
        lambda n: floats(2, 2, 2, 3, 16),
        outputs="y,p",
        num_heads=2,
        unidirectional=1,
    )
    yield node(
        "masked",
        microsoft + "QAttention",
        lambda n: codes(np.uint8, 0, 256, 2, n, 32),
        codes(np.int8, -60, 60, 32, 96),
        floats(96),
        scalar(0.005),
        scalar(0.01),
        padding_mask,
        scalar(128, np.uint8),
        scalar(0, np.int8),
        num_heads=2,
    )
    yield node(
        "masked_and_biased",
        microsoft + "MultiHeadAttention",
        x,
        x,
        x,
        floats(96),
        padding_mask,
        lambda n: floats(1, 2, n, n),
        num_heads=2,
    )
    yield node(
        "causal_with_past",
        microsoft + "MultiHeadAttention",
        x,
        x,
        x,
        None,
        None,
        None,
        *[lambda n: floats(2, 2, 3, 16)] * 2,
        outputs="y,k,v",
        num_heads=2,
        unidirectional=1,
    )
    yield node(
        "cached_cross",
        microsoft + "MultiHeadAttention",
        x,
        *[lambda n: floats(2, 2, 7, 16)] * 2,
        floats(96),
        num_heads=2,
    )

    tables = floats(99, 8), floats(99, 8)
    yield node(
        "offset", microsoft + "RotaryEmbedding", x, lambda n: ints(n), *tables, interleaved=1
    )
    yield node(
        "partial",
        microsoft + "RotaryEmbedding",
        x,
        lambda n: codes(np.int64, 0, 99, 2, n),
        floats(99, 4),
        floats(99, 4),
        num_heads=2,
        rotary_embedding_dim=8,
    )

    # For each size: the new positions, the room in the cache, and each sequence's total.
    situations: dict[str, Callable[[int], tuple[int, int, list[int]]]] = {
        "prompt": lambda n: (n, 0, [n, n]),
        "token": lambda n: (1, n, [n + 1]),
        "chunk": lambda n: (3, n, [n + 3]),
        "roomy_token": lambda n: (1, n + 9, [n]),
        "ragged_token": lambda n: (1, n, [n + 1, n - 1]),
        "short_token": lambda n: (1, n, [n - 2]),
        "short_chunk": lambda n: (3, n, [n - 1]),
        "short_prompt": lambda n: (n, 0, [n - 2]),
    }
    variants: dict[str, dict[str, Any]] = {
        "plain": {},
        "rotary_window": {"do_rotary": 1, "local_window_size": 3},
        "capped_smooth": {
            "softcap": 0.5,
            "smooth_softmax": 1,
            "do_rotary": 1,
            "rotary_interleaved": 1,
        },
    }
    for (situation, sizes), (variant, settings) in product(situations.items(), variants.items()):
        if not situation.startswith("short") or variant == "plain":
            yield grouped_query(f"{situation}_{variant}", sizes, settings, tables)
    rotary = {"do_rotary": 1}
    yield grouped_query("short_token_rotary", situations["short_token"], rotary, tables)
    prompt_ids: Fed = lambda n: codes(np.int64, 0, 50, 2, n)  # noqa: E731
    yield grouped_query("prompt_ids", situations["prompt"], rotary, (*tables, prompt_ids))
    chunk_ids: Fed = lambda _: codes(np.int64, 0, 99, 1, 3)  # noqa: E731
    yield grouped_query("chunk_ids", situations["chunk"], rotary, (*tables, chunk_ids))


def grouped_query(
    name: str,
    sizes: Callable[[int], tuple[int, int, list[int]]],
    settings: dict[str, Any],
    rotary_inputs: Sequence[Input],
) -> PeerTest:
    batch = len(sizes(9)[2])

    def new(width: int) -> Fed:
        return lambda n: floats(batch, sizes(n)[0], width)

    def cache(n: int) -> Array:
        step, room, totals = sizes(n)
        is_used = np.arange(room)[:, None] < np.reshape(totals, (-1, 1, 1, 1)) - step
        return np.where(is_used, floats(batch, 2, room, 16), np.float32(0))

    def total(n: int) -> Array:
        """A short sequence claims all of the cache and the new positions, and uses less."""
        step, room, totals = sizes(n)
        return scalar(room + step if name.startswith("short") else max(totals), np.int32)

    projections = (new(128), None, None) if "softcap" in settings else (new(64), new(32), new(32))
    return node(
        name,
        "com.microsoft.GroupQueryAttention",
        *projections,
        cache,
        cache,
        lambda n: np.array(sizes(n)[2], np.int32) - 1,
        total,
        *(rotary_inputs if "do_rotary" in settings else ()),
        outputs="y,k,v",
        num_heads=4,
        kv_num_heads=2,
        **settings,
    )


def converted() -> Iterator[PeerTest]:
    """What converters write where ONNX has no operator, and what a session adds."""

    def boxes(n: int) -> Array:
        """The first is the whole image. Others are flipped, or reach out of it."""
        return np.vstack([[0, 0, 1, 1], floats(n - 1, 4) * 0.7 + 0.5]).astype(np.float32)

    def invertible(size: int) -> Array:
        """The diagonal is 0, so rows must be swapped."""
        identity = np.eye(size, dtype=np.float32)
        return (floats(2, 3, size, size) + size * np.roll(identity, 1, 0)) * (1 - identity)

    microsoft = "com.microsoft."
    for mode, size in (("bilinear", [4, 7]), ("nearest", [3, 1])):
        yield node(
            mode,
            microsoft + "CropAndResize",
            *(image(), boxes, lambda n: codes(np.int32, 0, 2, n), np.array(size, np.int32)),
            mode=mode,
            extrapolation_value=9.0,
        )
    yield node(
        "grouped",
        microsoft + "ConvTransposeWithDynamicPads",
        *(image(4), floats(4, 3, 3, 2), lambda n: ints(1, 0, n % 3, 2), floats(6)),
        strides=[2, 3],
        output_padding=[1, 0],
        group=2,
    )
    yield node("any_size", microsoft + "Inverse", invertible)
    yield node("one_matrix", microsoft + "Inverse", lambda _: invertible(3)[0, 0])
    yield node("middle", microsoft + "UnfoldTensor", image(), dim=2, size=3, step=2)
    whole: Fed = lambda n: codes(np.float32, 0, 9, n)  # noqa: E731
    yield node("in_order", microsoft + "Unique", whole, outputs="y,i,c")
    warping = microsoft + "DynamicTimeWarping"
    yield node("wide", warping, lambda n: floats(1, n, 2 * n))
    yield node("tall_with_ties", warping, lambda n: codes(np.float32, 0, 3, n, 4))
    tokens: Fed = lambda n: codes(np.int64, 0, 3, 2, n)  # noqa: E731
    for length in (2, 6):
        operator = microsoft + "NGramRepeatBlock"
        yield node(f"of_{length}", operator, tokens, lambda _: floats(2, 4), ngram_size=length)
    yield node(
        "calibrated",
        microsoft + "QLinearSoftmax",
        *(lambda n: codes(np.uint8, 0, 256, n, 3), scalar(0.02), scalar(0, np.uint8)),
        *(scalar(1 / 200.9), scalar(0, np.uint8)),
        axis=-1,
        opset_=13,
    )
    for operator in ("MemcpyFromHost", "MemcpyToHost"):
        yield node("rows", operator, unit_rows(3))


def others() -> Iterator[PeerTest]:
    def pixels(n: int) -> Array:
        return codes(np.uint8, 0, 256, 2, n, 6, 4)

    def words(n: int) -> Array:
        return codes(np.int16, -999, 999, n, 4)

    microsoft, rows = "com.microsoft.", unit_rows(24)
    for kind, name in enumerate(("fp4", "nf4")):
        weights = codes(np.uint8, 0, 256, 60), 50 * positive(8)
        sizes: dict[str, Any] = {"K": 24, "N": 5, "block_size": 16, "quant_type": kind}
        yield node(name, microsoft + "MatMulBnb4", rows, *weights, **sizes)
    yield node("words", microsoft + "MatMulInteger16", words, words(4))
    yield node(
        "roots", microsoft + "CDist", lambda n: floats(n, 3), floats(4, 3), metric="euclidean"
    )
    yield node("last", microsoft + "ExpandDims", rows, scalar(-1, np.int32))
    yield node("rows", microsoft + "GatherND", rows, ints(1, 3, 0, 2).reshape(2, 2))
    yield node("of_microsoft", microsoft + "Pad", rows, ints(0, 1, 2, 0, 3, 0), mode="edge")
    yield node("scaled", microsoft + "TransposeMatMul", rows, rows, transB=1, alpha=0.5)
    yield node("padded", microsoft + "NhwcMaxPool", pixels, kernel_shape=[3, 2], pads=[1] * 4)
    yield node(
        "channels_last",
        microsoft + "QLinearConv",
        *(pixels, positive(), scalar(120, np.uint8)),
        *(codes(np.int8, -60, 60, 6, 4, 3, 3), positive(6), np.zeros(6, np.int8)),
        *(scalar(0.05), scalar(120, np.uint8)),
        pads=[1] * 4,
        channels_last=1,
    )
