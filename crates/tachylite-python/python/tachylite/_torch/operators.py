"""How each ATen operator becomes ONNX: as PyTorch has it, but for those that it gets wrong."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat
from torch import Tensor
from torch.nn import functional
from torch.onnx._internal.exporter import _decomp, _registration

from tachylite._errors import Unsupported

aten = torch.ops.aten

PADDING_MASK = 1
"""The type of an encoder layer's mask that has a row for each sequence."""


@functools.cache
def registry() -> _registration.ONNXRegistry:
    operators = _registration.ONNXRegistry.from_torchlib()
    operators.register_op(aten._scaled_dot_product_flash_attention_for_cpu.default, attention)
    return operators


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For the operators that the registry lacks."""
    known = set(_decomp.get_onnx_implemented_overloads(registry()))
    # Tracing needs this one to take in a constant, and leaves a copy in its place.
    known.add(aten.lift_fresh.default)
    # The translations of these ignore the mode in which the batch gives the statistics.
    known -= {
        aten.native_batch_norm.default,
        aten._native_batch_norm_legit.default,
        aten._native_batch_norm_legit.no_stats,
        aten._native_batch_norm_legit_functional.default,
    }
    table = _decomp.create_onnx_friendly_decomposition_table(known)
    scatters = aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two
    return {
        # The graph has to stay free of mutations.
        **{operator: it for operator, it in table.items() if not operator._schema.is_mutable},
        **{operator: functools.partial(scatter, operator) for operator in scatters},
        aten.as_strided.default: as_strided,
        aten.as_strided_scatter.default: as_strided_scatter,
        aten.atan2.default: atan2,
        aten.angle.default: angle,
        aten.log1p.default: log1p,
        aten.expm1.default: expm1,
        aten.add.Tensor: add,
        aten.zero.default: torch.zeros_like,
        aten.avg_pool2d.default: average_pool,
        aten.avg_pool3d.default: average_pool,
        aten._transformer_encoder_layer_fwd.default: encoder_layer,
    }


def is_negative(x: Tensor) -> Tensor:
    """True of a negative zero too."""
    return (x < 0) | (1 / x < 0)


def atan2(y: Tensor, x: Tensor) -> Tensor:
    ratio = torch.where(x.isinf() & y.isinf(), y.sign() * x.sign(), y / x)
    base = torch.where((x == 0) & (y == 0), y, ratio).atan()
    turned = torch.where(is_negative(y), base - torch.pi, base + torch.pi)
    return torch.where(is_negative(x), turned, base)


def angle(z: Tensor) -> object:
    return atan2(*reversed(torch.view_as_real(z).unbind(-1))) if z.is_complex() else NotImplemented


def log1p(x: Tensor) -> Tensor:
    """Kahan's form, in which the rounding of `1 + x` cancels out. So is `expm1`'s."""
    total = 1.0 + x
    return torch.where((total == 1) | (total == torch.inf), x, total.log() * (x / (total - 1)))


def expm1(x: Tensor) -> Tensor:
    power = x.exp()
    small = torch.where(power == 1, x, (power - 1) * (x / power.log()))
    return torch.where(x.abs() < 1, small, power - 1)


def add(left: Tensor, right: object, alpha: float = 1) -> object:
    """ONNX does not add booleans."""
    is_logical = alpha == 1 and all(
        getattr(it, "dtype", None) == torch.bool for it in (left, right)
    )
    return left | right if is_logical else NotImplemented


def average_pool(*arguments: object) -> object:
    """A decomposition that returns `NotImplemented` leaves its operator to the registry."""
    if any(arguments[6:]):
        raise Unsupported("an average pool with divisor_override cannot be exported")
    return NotImplemented


def scatter(
    operator: Callable[..., Tensor],
    x: Tensor,
    axis: int,
    index: Tensor,
    updates: Tensor,
    *reduction: str,
    **keywords: bool,
) -> object:
    """ONNX has no mean, and takes no more updates than indices."""
    if reduction == ("mean",):
        raise Unsupported("scatter_reduce with a mean cannot be exported")
    if updates.shape == index.shape or updates.dim() != index.dim():
        return NotImplemented
    updates = updates[tuple(map(slice, index.shape))]
    return operator(x, axis, index, updates, *reduction, **keywords)


def attention(
    query: TFloat,
    key: TFloat,
    value: TFloat,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: TFloat | None = None,
    scale: float | None = None,
) -> tuple[TFloat, TFloat]:
    """Adds shared key heads, and zeros for a row that is all masked, to PyTorch's translation."""
    is_grouped = query.shape[1] != key.shape[1]
    result = aten_scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale, is_grouped
    )
    if attn_mask is not None:
        highest = op.Cast(op.ReduceMax(attn_mask, [-1]), to=ir.DataType.FLOAT)
        result = op.Where(op.IsInf(highest, detect_positive=0), op.CastLike(0.0, result), result)
    # Only a backward pass reads the second result.
    return result, op.Identity(result)


def encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:  # noqa: ANN401
    """The one operator that `nn.TransformerEncoderLayer` is at inference."""
    joined, projection, (is_gelu, is_norm_first, epsilon) = (
        arguments[:2],
        arguments[2:4],
        arguments[4:7],
    )
    norms, up, down = (arguments[7:9], arguments[9:11]), arguments[11:13], arguments[13:15]
    mask, mask_type = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        parts = functional.linear(x, *joined).unflatten(2, (3, heads, width // heads))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        scores = query @ key.mT * (width // heads) ** -0.5
        if mask is not None:
            hidden = mask[:, None, None] if mask_type == PADDING_MASK else mask
            scores = scores.masked_fill(hidden.bool(), -torch.inf)
        mixed = scores.softmax(-1) @ value
        return functional.linear(mixed.transpose(1, 2).flatten(2), *projection)

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *up)), *down)

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, epsilon)
    return x


def in_memory_order(x: Tensor, offset: int | None) -> Tensor:
    """`as_strided` indexes a tensor's memory, and its translation the elements row by row."""
    ordered = x if x.is_contiguous() else x.permute(x.dim_order())
    if not ordered.is_contiguous() or (offset is not None and x.storage_offset() != 0):
        raise Unsupported("as_strided cannot be exported for a part of a larger tensor")
    return ordered


def as_strided(x: Tensor, size: list[int], stride: list[int], offset: int | None = None) -> object:
    ordered = in_memory_order(x, offset)
    return NotImplemented if ordered is x else ordered.as_strided(size, stride, offset)


def as_strided_scatter(
    x: Tensor, updates: Tensor, size: list[int], stride: list[int], offset: int | None = None
) -> Tensor:
    """How AOTAutograd writes to an input that shares its memory with another."""
    positions = torch.arange(x.numel()).as_strided(size, stride, offset).reshape(-1)
    elements = in_memory_order(x, offset).reshape(-1).index_put([positions], updates.reshape(-1))
    return elements.as_strided(x.shape, x.stride())
