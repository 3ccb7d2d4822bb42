"""Fused operators that onnxruntime's CPU provider lacks. PyTorch gives the expected outputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from testdata.data_sets import Array
from testdata.peer_tests.building import (
    Fed,
    Input,
    PeerTest,
    codes,
    floats,
    image,
    node,
    positive,
    unit_rows,
)

Formula = Callable[..., Tensor | tuple[Tensor, ...]]


def fusion(name: str, operator: str, formula: Formula, *inputs: Input, **more: Any) -> PeerTest:  # noqa: ANN401
    """`formula` takes the inputs that the node has."""

    def outputs(fed: list[Array]) -> list[Array]:
        rest = iter(fed)
        arrays = (next(rest) if callable(x) else x for x in inputs if x is not None)
        result = formula(*map(torch.tensor, arrays))
        return [y.numpy() for y in (result if isinstance(result, tuple) else [result])]

    return replace(node(name, f"com.microsoft.{operator}", *inputs, **more), formula=outputs)


def images() -> Iterator[PeerTest]:
    def pixels(n: int) -> Array:
        return floats(2, n, 5, 6)

    def norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return functional.group_norm(x.movedim(3, 1), 3, scale, shift).movedim(1, 3)

    def conv(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        return functional.conv2d(x.movedim(3, 1), weights, bias, 1, (1, 0), 1, 2).movedim(1, 3)

    def skip_norm(x: Tensor, scale: Tensor, shift: Tensor, *terms: Tensor) -> tuple[Tensor, ...]:
        x = sum((term if term.ndim != 2 else term[:, None, None] for term in terms), x)
        return functional.silu(norm(x, scale, shift)), x

    affine = floats(6), floats(6)
    yield fusion("plain", "GroupNorm", norm, pixels, *affine, groups=3, activation=0)
    yield fusion(
        "channels_first",
        "GroupNorm",
        lambda x, scale, shift: functional.silu(functional.group_norm(x, 2, scale, shift, 0.5)),
        *(image(6), *affine),
        groups=2,
        activation=1,
        channels_last=0,
        epsilon=0.5,
    )
    skips: dict[str, list[Input]] = {
        "image": [pixels, floats(6)],
        "rows": [lambda _: floats(2, 6)],
    }
    for name, terms in skips.items():
        inputs = pixels, *affine, *terms
        yield fusion(
            name, "SkipGroupNorm", skip_norm, *inputs, outputs="y,s", groups=3, activation=1
        )
    window: dict[str, Any] = {"pads": [1, 0, 1, 0], "group": 2}
    yield fusion(
        "grouped",
        "NhwcConv",
        lambda x, weights, bias: conv(x, weights.movedim(3, 1), bias),
        *(pixels, floats(4, 3, 2, 3), floats(4)),
        **window,
    )
    yield fusion(
        "residual",
        "NhwcFusedConv",
        lambda x, weights, bias, skip: (conv(x, weights, bias) + skip).relu(),
        *(pixels, floats(6, 3, 3, 1), floats(6), pixels),
        activation="Relu",
        **window,
    )


def rows() -> Iterator[PeerTest]:
    def split_gelu(x: Tensor, bias: Tensor) -> Tensor:
        linear, gate = (x + bias).chunk(2, -1)
        return linear * functional.gelu(gate)

    def clamped(both: Tensor) -> Tensor:
        gate, up = both.clamp(max=0.5).chunk(2, -1)
        return gate * (2 * gate).sigmoid() * (up.clamp(min=-0.5) + 1)

    def project(x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
        steps = torch.stack([packed % 16, packed // 16], -1).flatten(1) - 8.0
        return x @ (steps * scales).T + bias

    def projections(x: Tensor, skip: Tensor, scale: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        normalised = functional.rms_norm(x + skip, [32], scale, 0.5)
        starts = range(0, len(weights), 3)
        return *(project(normalised, *weights[start : start + 3]) for start in starts), x + skip

    def int4(columns: int) -> tuple[Array, ...]:
        return codes(np.uint8, 0, 256, columns, 1, 16), positive(columns, 1), floats(columns)

    x, bias = unit_rows(32), floats(32)
    yield fusion("residual", "BiasAdd", lambda x, bias, skip: x + bias + skip, x, bias, x)
    yield fusion("inference", "BiasDropout", lambda x, bias, skip: x + bias + skip, x, bias, x)
    yield fusion("halves", "BiasSplitGelu", split_gelu, x, bias)
    yield fusion("apart", "SwiGLU", lambda gate, up: functional.silu(gate) * up, x, x)
    yield fusion(
        "clamped", "SwiGLU", clamped, x, limit=0.5, activation_alpha=2.0, activation_beta=1.0
    )
    yield fusion(
        "biased",
        "GemmFastGelu",
        lambda x, weights, bias: functional.gelu(x @ weights + bias, approximate="tanh"),
        *(x, floats(32, 32), bias),
    )
    yield fusion(
        "softmax",
        "FusedMatMulActivation",
        lambda left, right: (left @ right.mT / 2).softmax(1),
        *(x, x),
        transB=1,
        alpha=0.5,
        activation="Softmax",
        activation_axis=1,
    )
    for is_inner, shape in enumerate([(1, 3, 4, 2), (2, 1, 4, 2)]):
        yield fusion(
            "inner" if is_inner else "outer",
            "BiasSoftmax",
            lambda x, bias: (x + bias).flatten(2).softmax(2).view(x.shape),
            *(lambda _: floats(2, 3, 4, 2), floats(*shape)),
            axis=2,
            is_inner_broadcast=is_inner,
        )
    sizes: dict[str, Any] = {"K": 32, "block_size": 32, "epsilon": 0.5}
    inputs: list[Input] = [x, x, floats(32), *int4(8), *int4(4), *int4(4)]
    yield fusion(
        "residual", "MatMulNBitsQkv", projections, *inputs, outputs="q,k,v,s", Nq=8, Nkv=4, **sizes
    )
    yield fusion(
        "plain",
        "MatMulNBitsMlp",
        lambda x, *weights: functional.silu(project(x, *weights[:3])) * project(x, *weights[3:]),
        *(x, None, None),
        *(*int4(8), *int4(8)),
        N=8,
        activation="silu",
        **sizes,
    )


def packed() -> Iterator[PeerTest]:
    """Three sequences, with two heads of four features."""

    def lengths(n: int) -> Array:
        return np.array([n - 3, n, 1], np.int32)

    def is_token(n: int) -> Array:
        return np.arange(n) < lengths(n)[:, None]

    def offsets(n: int) -> Array:
        return np.argsort(~is_token(n), None, kind="stable").reshape(3, n).astype(np.int32)

    def bounds(n: int) -> Array:
        return np.cumsum([0, *lengths(n)], dtype=np.int32)

    def tokens(*shape: int) -> Fed:
        return lambda n: floats(2 * n - 2, *shape)

    def removed(x: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
        facts = (torch.tensor(fact(x.size(1))) for fact in (offsets, bounds))
        return x[is_token(x.size(1))], *facts, counts.amax(0, True)

    def restored(x: Tensor, places: Tensor) -> Tensor:
        mask = torch.tensor(is_token(places.size(1)))[..., None]
        return torch.zeros(*places.shape, 8).masked_scatter(mask, x)

    def attend(heads: Tensor, _: Tensor, ends: Tensor, bias: Tensor) -> Tensor:
        """`heads` is `[tokens, heads, 3, features]`."""
        results = []
        for one, own in zip(torch.split(heads, ends.diff().tolist()), bias, strict=True):
            query, key, value = one.permute(2, 1, 0, 3)
            mask = own[:, : len(one), : len(one)]
            results.append(functional.scaled_dot_product_attention(query, key, value, mask))
        return torch.cat(results, 1).transpose(0, 1).flatten(1)

    def attend_to_rows(rows: Tensor, *rest: Tensor) -> Tensor:
        return attend(rows.view(-1, 3, 2, 4).transpose(1, 2), *rest)

    def gated(query: Tensor, *rest: Tensor) -> Tensor:
        query_bias, by_position, weights, bias, factor, places = rest
        heads = (restored(query, places) + query_bias).view(3, -1, 2, 4).transpose(1, 2)
        update, reset = (heads @ weights + bias).view(3, 2, -1, 2, 3).sum(4).sigmoid().chunk(2, 3)
        return (update * (reset * factor - 1) + 2) * by_position

    yield fusion("ragged", "RemovePadding", removed, unit_rows(8, 3), lengths, outputs="y,o,b,m")
    yield fusion("ragged", "RestorePadding", restored, tokens(8), offsets)
    rest: list[Fed] = [offsets, bounds, lambda n: floats(3, 2, n, n)]
    yield fusion(
        "biased",
        "PackedAttention",
        lambda x, weights, bias, *rest: attend_to_rows(x @ weights + bias, *rest),
        *(tokens(8), floats(8, 24), floats(24)),
        *rest,
        num_heads=2,
    )
    operator = "PackedMultiHeadAttention"
    yield fusion("joined", operator, attend, tokens(2, 3, 4), None, None, None, *rest, num_heads=2)
    yield fusion(
        "apart",
        operator,
        lambda q, k, v, bias, *rest: attend_to_rows(torch.cat([q, k, v], 1) + bias, *rest),
        *[tokens(8)] * 3,
        floats(24),
        *rest,
        num_heads=2,
    )
    yield fusion(
        "packed",
        "GatedRelativePositionBias",
        gated,
        *(tokens(8), floats(8), lambda n: floats(1, 2, n, n)),
        *(floats(4, 6), floats(6), floats(1, 2, 1, 1), offsets),
        num_heads=2,
    )
