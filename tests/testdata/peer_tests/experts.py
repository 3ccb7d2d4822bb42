"""Mixtures of experts. NumPy gives the results of forms that onnxruntime runs only on CUDA."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from testdata.data_sets import Array
from testdata.peer_tests.building import Input, PeerTest, codes, floats, node, positive, unit_rows

EXPERTS, HIDDEN, INNER = 5, 64, 128
FUSED = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7, **FUSED}

# The weights of a projection, its scales and its zero points.
Codes = tuple[Array, Array, Array | None]


def logits(n: int) -> Array:
    return 2 * floats(2 * n, EXPERTS)


def mixture(name: str, operator: str, *weights: Input, **attributes: object) -> PeerTest:
    settings: dict[str, Any] = attributes
    return node(name, f"com.microsoft.{operator}", unit_rows(HIDDEN), logits, *weights, **settings)


def moe(name: str, *weights: Input, **attributes: object) -> PeerTest:
    return mixture(name, "MoE", *weights, **attributes)


def qmoe(name: str, layers: tuple[Codes, Codes], *rest: Input, **attributes: object) -> PeerTest:
    first, second = layers
    biases = floats(EXPERTS, first[1].shape[1]), floats(EXPERTS, HIDDEN)
    inputs = *first[:2], biases[0], *second[:2], biases[1], None, None, None, first[2], second[2]
    return mixture(name, "QMoE", *inputs, None, *rest, k=2, **attributes)


def matrices(columns: int, depth: int) -> Array:
    return floats(EXPERTS, columns, depth) / 4


def integers(columns: int, depth: int, bits: int, block: int, has_zero_points: bool) -> Codes:
    blocks = (columns, depth // block) if block else (columns,)
    zero_points = codes(np.uint8, 0, 256, EXPERTS, *blocks[:-1], -(-blocks[-1] * bits // 8))
    return (
        codes(np.uint8, 0, 256, EXPERTS, columns, depth * bits // 8),
        positive(EXPERTS, *blocks) * np.float32(16 / 2**bits),
        zero_points if has_zero_points else None,
    )


def float_experts() -> Iterator[PeerTest]:
    down, bias = matrices(HIDDEN, INNER), floats(EXPERTS, HIDDEN)
    for name in ("relu", "gelu", "silu", "identity"):
        up = matrices(INNER, HIDDEN), floats(EXPERTS, INNER)
        yield moe(name, *up, down, activation_type=name, k=len(name) // 4)
    both = matrices(2 * INNER, HIDDEN), floats(EXPERTS, 2 * INNER)
    yield moe("clamped", *both, down, bias, k=3, normalize_routing_weights=1, **GPT_OSS)
    yield moe("fed_weights", lambda n: both[0], None, lambda n: down, k=EXPERTS, **FUSED)
    swapped = both[0].reshape(EXPERTS, HIDDEN, -1), None, down.reshape(EXPERTS, INNER, -1)
    yield moe("older_shapes", *swapped, k=2, **FUSED)


def quantised_experts() -> Iterator[PeerTest]:
    def pair(bits: int, block: int, has_zero_points: bool = False) -> tuple[Codes, Codes]:
        form = bits, block, has_zero_points
        return integers(2 * INNER, HIDDEN, *form), integers(HIDDEN, INNER, *form)

    settings: dict[str, object]
    # onnxruntime rounds the activations of blocks of 2 or 8 bits to bytes.
    for bits, block, has_zero_points in (
        (2, 0, True),
        (4, 0, False),
        (4, 0, True),
        (8, 0, False),
        (4, 16, True),
        (4, 32, False),
        (4, 64, True),
    ):
        name = f"{bits}_bits_in_blocks_of_{block}{'_with_zero_points' * has_zero_points}"
        settings = {"expert_weight_bits": bits, **({"block_size": block} if block else {})}
        yield qmoe(name, pair(bits, block, has_zero_points), **settings, **GPT_OSS)
    for normalizes in (0, 1):
        yield qmoe(
            f"router_weights_{normalizes}",
            pair(4, 0),
            lambda n: 30 * positive(2 * n, EXPERTS),
            normalize_routing_weights=normalizes,
            **FUSED,
        )
    for bits in (2, 4):
        settings = {"expert_weight_bits": bits, "block_size": 64, **FUSED}
        yield qmoe(f"{bits}_bits_for_cuda", pair(bits, 64), weights_prepacked=1, **settings)

    # A file for CUDA need not say so, but onnxruntime's CPU kernel has to be told.
    first, second = (
        (packed.reshape(EXPERTS, 2 * packed.shape[2], -1), scales, None)
        for packed, scales, _ in pair(4, 32)
    )
    settings = {"block_size": 32, "normalize_routing_weights": 1, **GPT_OSS}
    test = qmoe("for_cuda_by_its_shapes", (first, second), **settings)
    told = deepcopy(test)
    told.model.graph.node[0].attribute.append(helper.make_attribute("weights_prepacked", 1))
    yield replace(test, formula=told.run)


def by_formula(
    test: PeerTest,
    expert: Callable[[Array, int], Array],
    shares: Callable[[Array, Array], Array] = lambda row, top: np.exp(row[top]) / np.exp(row).sum(),
) -> PeerTest:
    """The test of two experts to a token, with the results of a function for each."""

    def mix(token: Array, row: Array) -> Array:
        top = np.argsort(-row)[:2]
        return np.asarray(shares(row, top) @ [expert(token, chosen) for chosen in top])

    def formula(inputs: list[Array]) -> list[Any]:
        x, router = inputs
        mixed = [mix(*both) for both in zip(x.reshape(-1, HIDDEN), router, strict=True)]
        return [np.array(mixed, np.float32).reshape(x.shape)]

    return replace(test, formula=formula)


def silu(x: Array) -> Array:
    return np.asarray(x / (1 + np.exp(-x)))


def sparse_mixer(row: Array, top: Array) -> Array:
    def share(best: float, others: Array) -> float:
        near = others[best - others <= 0.02 * np.maximum(np.abs(others), best)]
        return 1 / float(np.exp(near - best).sum())

    return np.array([share(row[top[0]], row), share(row[top[1]], np.delete(row, top[0]))])


def gated_experts() -> Iterator[PeerTest]:
    gate, up, down = matrices(INNER, HIDDEN), matrices(INNER, HIDDEN), matrices(HIDDEN, INNER)
    apart, joined = (gate, None, down, None, up), (np.concatenate([gate, up], 1), None, down)

    def gated(function: Callable[[Array, Array], Any]) -> Callable[[Array, int], Array]:
        return lambda x, chosen: down[chosen] @ function(gate[chosen] @ x, up[chosen] @ x)

    def gelu(x: Array) -> Array:
        return np.asarray(x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))))

    swiglu = gated(lambda g, u: silu(g) * u)
    yield by_formula(moe("unfused", *apart, k=2, activation_type="swiglu"), swiglu)
    yield by_formula(
        moe("squared", *apart, k=2, activation_type="relu2"),
        gated(lambda g, u: np.maximum(g, 0) ** 2 * u),
    )
    yield by_formula(
        moe("geglu", *joined, k=2, activation_type="geglu", swiglu_fusion=2),
        gated(lambda g, u: gelu(g) * u),
    )
    late = {"swiglu_fusion": 2, "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1}
    yield by_formula(
        moe("clamped_late", *joined, k=2, activation_type="swiglu", **late),
        gated(lambda g, u: np.minimum(silu(g), 0.5) * np.clip(u, -0.5, 0.5)),
    )
    mixer = moe("sparse_mixer", *apart, k=2, activation_type="silu", use_sparse_mixer=1)
    close = [mixer.inputs[0], lambda n: 3 + logits(n) / 20]
    yield by_formula(replace(mixer, inputs=close), swiglu, sparse_mixer)


def four_bit_floats(kind: str, block: int, scale_type: int, is_row_major: bool) -> PeerTest:
    def projection(columns: int, depth: int) -> tuple[Array, Array, Array, Array]:
        nibbles, whole = codes(np.uint8, 0, 16, EXPERTS, columns, depth), 5 * positive(EXPERTS)
        scales = 2.0 ** codes(np.int8, -2, 1, EXPERTS, columns, depth // block)
        stored = nibbles if is_row_major else nibbles.transpose(0, 2, 1)
        packed = (stored[..., ::2] | stored[..., 1::2] << 4).reshape(EXPERTS, depth, -1)
        numbers = nibbles.view(helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT4E2M1))
        values = numbers.astype(np.float32) * scales.repeat(block, 2) * whole[:, None, None]
        return packed, scales.astype(helper.tensor_dtype_to_np_dtype(scale_type)), whole, values

    up, down = projection(INNER, HIDDEN), projection(HIDDEN, INNER)
    inputs = *up[:2], None, *down[:2], *[None] * 8, up[2], down[2]
    settings = {"quant_type": kind, "weights_prepacked": int(is_row_major)}
    test = mixture(kind, "QMoE", *inputs, k=2, activation_type="silu", **settings)
    return by_formula(test, lambda x, chosen: down[3][chosen] @ silu(up[3][chosen] @ x))


def experts() -> Iterator[PeerTest]:
    yield from float_experts()
    yield from quantised_experts()
    yield from gated_experts()
    yield four_bit_floats("fp4", 32, TensorProto.FLOAT8E8M0, False)
    yield four_bit_floats("nvfp4", 16, TensorProto.FLOAT8E4M3FN, True)
