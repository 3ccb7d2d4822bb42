"""The `com.microsoft` operators of language models with a recurrent state or a sliding cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from testdata.data_sets import Array
from testdata.peer_tests.building import (
    RANDOM,
    Fed,
    PeerTest,
    codes,
    floats,
    node,
    scalar,
    unit_rows,
)

Length = Callable[[int], int]
KEY_SIZE, VALUE_SIZE = 8, 12
CONVOLUTION = "com.microsoft.CausalConvWithState"


def linear_attention(
    name: str,
    length: Length,
    heads: tuple[int, int, int] = (2, 2, 2),
    decays: int = 1,
    rates: int | None = None,
    has_past: bool = True,
    dtype: DTypeLike = np.float32,
    settings: dict[str, Any] | None = None,
) -> PeerTest:
    """`heads` are those of the query, the key and the state. A head has `decays` decays."""
    query_heads, key_heads, state_heads = heads
    attributes = settings or {}
    rule = attributes.get("update_rule", "gated_delta")

    def rows(width: int) -> Fed:
        return lambda n: floats(2, length(n), width).astype(dtype)

    def keys(n: int) -> Array:
        raw = floats(2, length(n), key_heads, KEY_SIZE)
        unit: Array = raw / np.linalg.norm(raw, axis=-1, keepdims=True)
        return unit.reshape(2, length(n), -1).astype(dtype)

    def decay(n: int) -> Array:
        """Most tokens forget little, so the state lasts across chunks. A few forget all."""
        shape = (2, length(n), state_heads * decays)
        logs = RANDOM.choice([0.03, 30, 1e6, np.inf], shape, p=[0.97, 0.01, 0.01, 0.01])
        with np.errstate(over="ignore"):
            return (-logs * RANDOM.uniform(size=shape)).astype(dtype)

    return node(
        name,
        "com.microsoft.LinearAttention",
        rows(query_heads * KEY_SIZE),
        keys,
        rows(state_heads * VALUE_SIZE),
        (lambda _: floats(2, state_heads, KEY_SIZE, VALUE_SIZE).astype(dtype))
        if has_past
        else None,
        decay if "gated" in rule else None,
        (lambda n: abs(rows(rates or state_heads)(n))) if "delta" in rule else None,
        outputs="y,state",
        q_num_heads=query_heads,
        kv_num_heads=state_heads,
        **attributes,
    )


def linear_attentions() -> Iterator[PeerTest]:
    # The longer prompt takes two trips of the loop over blocks, and ends within a chunk.
    lengths: dict[str, Length] = {"token": lambda _: 1, "prompt": lambda n: 8 * n - 3}
    for name, length in lengths.items():
        for rule in ("linear", "gated", "delta"):
            yield linear_attention(f"{name}_{rule}", length, settings={"update_rule": rule})
        yield linear_attention(f"{name}_shared_queries", length, (2, 2, 4), settings={"scale": 0.7})
        yield linear_attention(f"{name}_decay_of_features", length, (4, 1, 2), KEY_SIZE, rates=1)
    yield linear_attention(
        "fixed_length", lambda _: 70, has_past=False, settings={"chunk_size": 16}
    )
    yield replace(linear_attention("token_f16", lengths["token"], dtype=np.float16), atol=2e-3)

    # One key, overwritten by every token, is the worst case for the chunk's triangular system.
    repeated = linear_attention("repeated_key", lambda _: 32, settings={"update_rule": "delta"})
    query, _, value, past, _ = repeated.inputs
    key: Fed = lambda _: np.full((2, 32, 2 * KEY_SIZE), KEY_SIZE**-0.5, np.float32)  # noqa: E731
    rate: Fed = lambda _: np.ones((2, 32, 2), np.float32)  # noqa: E731
    yield replace(repeated, inputs=[query, key, value, past, rate])


def convolutions_of(name: str, length: Length) -> Iterator[PeerTest]:
    yield node(
        f"{name}_silu",
        CONVOLUTION,
        lambda n: floats(2, 6, length(n)),
        floats(6, 1, 4),
        floats(6),
        lambda _: floats(2, 6, 3),
        outputs="y,state",
        activation="silu",
        ndim=1,
        state_window=0,
    )
    yield node(
        f"{name}_dilated_channels_last",
        CONVOLUTION,
        lambda n: floats(2, length(n), 2, 3),
        floats(6, 1, 3),
        None,
        lambda _: floats(2, 4, 2, 3),
        outputs="y,state",
        channels_last=1,
        dilation=2,
    )


def convolutions() -> Iterator[PeerTest]:
    yield from convolutions_of("token", lambda _: 1)
    yield from convolutions_of("prompt", lambda n: n - 3)
    x, weights = lambda n: floats(2, 6, n), floats(6, 1, 2)
    yield node("no_past", CONVOLUTION, x, weights, outputs="y,state", activation="swish")


def gates() -> Iterator[PeerTest]:
    x, norm = unit_rows(12), "com.microsoft.GatedRMSNorm"
    yield node("small_heads", norm, lambda n: x(n) / 300, floats(4), x)
    yield node("sigmoid", norm, x, floats(12), x, activation="sigmoid", epsilon=0.1)
    gate, heads = "com.microsoft.LinearAttentionGate", (floats(12), floats(12))
    yield node("both", gate, lambda n: x(n) * 200, *heads, x, outputs="decay,beta")
    yield node("decay", gate, x, *heads)
    yield node("rows", "com.microsoft.GatedAdd", x, x, unit_rows(1))


def rotations() -> Iterator[PeerTest]:
    x, tables = unit_rows(48), (floats(99, 6), floats(99, 6))
    yield node(
        "scale_and_packing",
        "com.microsoft.RotaryEmbedding",
        x,
        lambda n: codes(np.int64, 0, 99, 2, n),
        *tables,
        scale=2.0,
        is_packed_batching=1,
    )
    variants: dict[str, tuple[Fed, dict[str, Any]]] = {
        "sections": (x, {"num_heads": 4, "is_packed_batching": 1}),
        "scaled_half": (
            x,
            {"num_heads": 2, "rotary_embedding_dim": 12, "mrope_layout": 1, "scale": 0.5},
        ),
        "neighbours": (
            lambda n: floats(2, 3, n, 16),
            {"num_heads": 3, "rotary_embedding_dim": 12, "interleaved": 1},
        ),
    }
    for name, (heads, settings) in variants.items():
        yield node(
            name,
            "com.microsoft.MRotaryEmbedding",
            heads,
            lambda n: codes(np.int64, 0, 99, 3, 2, n),
            *tables,
            mrope_section=[3, 2, 1],
            **settings,
        )


def sliding_cache(
    name: str, capacity: int, new: Length, totals: Callable[[int], list[int]], softcap: float = 0.0
) -> PeerTest:
    """The window is 4, and the sequences have `totals` positions, the new ones included."""
    batch = len(totals(9))

    def cache(_: int) -> Array:
        return floats(batch, 2, capacity, 16)

    def rows(width: int) -> Fed:
        return lambda n: floats(batch, new(n), width)

    return node(
        f"sliding_{name}",
        "com.microsoft.GroupQueryAttention",
        rows(64),
        rows(32),
        rows(32),
        cache,
        cache,
        lambda n: np.array(totals(n), np.int32) - 1,
        lambda n: scalar(max(totals(n)), np.int32),
        floats(99, 8),
        floats(99, 8),
        None,
        (lambda n: floats(batch, 4, new(n), max(totals(n)))) if "biased" in name else None,
        outputs="y,k,v",
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
        local_window_size=4,
        sliding_window_cache=1,
        softcap=softcap,
    )


def sliding_caches() -> Iterator[PeerTest]:
    """The rows of a cache beyond those in use are unspecified, so each test ends with a full one.

    With room for 6, that is at a length of 6, 9, 12, ...
    """
    yield sliding_cache("token", 4, lambda _: 1, lambda n: [n])
    yield sliding_cache("roomy_token", 6, lambda _: 1, lambda n: [n + 1])
    yield sliding_cache("prompt", 6, lambda n: n + 4, lambda n: [n + 4] * 2)
    yield sliding_cache("biased_chunk", 6, lambda n: n - 1, lambda n: [n + 10])
    yield sliding_cache("biased_ragged_token", 4, lambda _: 1, lambda n: [n + 3, 4, n], softcap=0.5)
