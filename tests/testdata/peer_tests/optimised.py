"""Whole networks as onnxruntime's own optimisers and quantiser leave them.

Each test names the operators that it is there for, and is not written unless the tools made them.
"""

import io
import logging
import platform
import tempfile
import warnings
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional

from testdata.decoders import llama
from testdata.peer_tests.building import SIZES, Fed, PeerTest, codes, floats, image, unit_rows

WIDTH, HEADS, VOCABULARY = 64, 4, 96

# An encoder's tokens, mask and segments.
TEXT: list[Fed] = [
    lambda n: codes(np.int64, 0, VOCABULARY, 2, n),
    lambda n: (np.arange(n) < [[n], [n - 2]]).astype(np.int64),
    lambda n: codes(np.int64, 0, 2, 2, n),
]


class Encoder(nn.Module):
    """One layer of BERT, spelt as the optimiser's patterns expect."""

    def __init__(self, approximate: str) -> None:
        super().__init__()
        self.words, self.places, self.segments = (nn.Embedding(VOCABULARY, WIDTH) for _ in range(3))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.mix, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.register_buffer("positions", torch.arange(VOCABULARY)[None])
        self.approximate = approximate

    def forward(self, tokens: Tensor, mask: Tensor, segments: Tensor) -> Tensor:
        places = self.places(self.get_buffer("positions")[:, : tokens.size(1)])
        x: Tensor = self.norms[0](self.words(tokens) + self.segments(segments) + places)
        query, key, value = (
            (y := part(x)).view(y.size(0), y.size(1), HEADS, WIDTH // HEADS) for part in self.parts
        )
        scores = query.permute(0, 2, 1, 3) @ key.permute(0, 2, 3, 1) / (WIDTH // HEADS) ** 0.5
        weights = (scores + (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0).softmax(-1)
        heads = (weights @ value.permute(0, 2, 1, 3)).permute(0, 2, 1, 3).contiguous()
        x = self.norms[1](self.mix(heads.view(heads.size(0), heads.size(1), WIDTH)) + x)
        inner = functional.gelu(self.up(x), approximate=self.approximate)
        result: Tensor = self.norms[2](self.down(inner) + x)
        return result


class Gated(nn.Module):
    """Root-mean-square norms around a residual, CLIP's activation, and a scaled matmul."""

    def __init__(self) -> None:
        super().__init__()
        self.scales = nn.ParameterList(nn.Parameter(torch.rand(WIDTH) + 0.5) for _ in range(2))
        self.up = nn.Linear(WIDTH, WIDTH, bias=False)

    def norm(self, x: Tensor, number: int) -> Tensor:
        scaled: Tensor = self.scales[number] * (x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt())
        return scaled

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x, 0)
        inner = self.up(x)
        x = self.norm(inner * torch.sigmoid(1.702 * inner) + x, 1)
        return x @ x.transpose(1, 2) * 0.125


class Branches(nn.Module):
    """Each convolution and pool that has a form in blocks. Some blocks are not full."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.depthwise = nn.Conv2d(2, 32, 3), nn.Conv2d(32, 32, 3, 1, 1, groups=32)
        self.grouped, self.squeeze = (
            nn.Conv2d(32, 32, (3, 1), 1, (1, 0), 1, 2),
            nn.Conv2d(32, 32, 1),
        )
        self.narrow, self.last = nn.Conv2d(64, 24, 1), nn.Conv2d(20, 5, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = self.first(x).relu()
        x = (self.grouped(functional.silu(self.depthwise(x))) + x).relu()
        x = x + self.squeeze(functional.adaptive_avg_pool2d(x, 1))
        pools = functional.max_pool2d(x, 2), functional.avg_pool2d(x, 3, 2, 1, False, False)
        larger = functional.interpolate(pools[0], scale_factor=2.0)
        smooth = functional.interpolate(pools[1], scale_factor=(2.0, 3.0), mode="bilinear")
        y = self.last(self.narrow(torch.cat([larger, larger.tanh()], 1))[:, :20])
        return y.permute(0, 2, 3, 1), smooth, functional.adaptive_max_pool2d(x, 1)


class Denoiser(nn.Module):
    """A residual block of a diffusion U-Net."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(64, 64, size, padding="same") for size in (1, 3)
        )
        self.norms = nn.ModuleList(nn.GroupNorm(32, 64) for _ in range(2))
        for parameter in self.norms.parameters():
            nn.init.uniform_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = x + convolution(functional.silu(norm(x)))
        return x


def exported(network: nn.Module, *inputs: Fed) -> onnx.ModelProto:
    names, file = [f"x{number}" for number in range(len(inputs))], io.BytesIO()
    short, long = ([feed(size) for feed in inputs] for size in SIZES)
    axes = {
        name: {axis: f"n{axis}" for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]}
        | {0: "batch"}
        for name, a, b in zip(names, short, long, strict=True)
    }
    example = tuple(map(torch.from_numpy, short))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            example,
            file,  # type: ignore[arg-type]
            input_names=names,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def by_session(model: onnx.ModelProto, level: str = "ORT_ENABLE_EXTENDED") -> onnx.ModelProto:
    """What a session makes of a model as it loads it."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.log_severity_level = 3
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def by_optimiser(
    model: onnx.ModelProto, kind: str = "bert", multi_head: bool = False
) -> onnx.ModelProto:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options = FusionOptions(kind)
    options.use_multi_head_attention = multi_head
    optimised = optimize_by_fusion(model, kind, HEADS, WIDTH, options)
    optimised.topological_sort()
    result: onnx.ModelProto = optimised.model
    return result


def by_quantiser(model: onnx.ModelProto, is_symmetric: bool) -> onnx.ModelProto:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(
        model, block_size=32, is_symmetric=is_symmetric, op_types_to_quantize=("MatMul", "Gather")
    )
    quantiser.process()
    result: onnx.ModelProto = quantiser.model.model
    return result


def test(name: str, operators: str, model: onnx.ModelProto, *inputs: Fed) -> PeerTest:
    found = {node.op_type for node in model.graph.node}
    if missing := set(operators.split()) - found:
        raise RuntimeError(f"{name} lacks {sorted(missing)}; it has {sorted(found)}")
    return PeerTest(f"optimised_{name}", model, inputs, atol=1e-4)


def optimised() -> Iterator[PeerTest]:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    bert = by_optimiser(exported(Encoder("none"), *TEXT))
    yield test(
        "bert", "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu", bert, *TEXT
    )
    heads = by_optimiser(exported(Encoder("tanh"), *TEXT), multi_head=True)
    yield test("bert_by_heads", "MultiHeadAttention FastGelu", heads, *TEXT)

    rows = unit_rows(WIDTH)
    gated = by_optimiser(exported(Gated(), rows))
    yield test(
        "norms", "SimplifiedLayerNormalization SkipSimplifiedLayerNormalization", gated, rows
    )
    yield test("gate", "QuickGelu FusedMatMul", by_session(exported(Gated(), rows)), rows)

    layers = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1), nn.Hardsigmoid()
    yield test(
        "convolutions", "FusedConv", by_session(exported(nn.Sequential(*layers), image())), image()
    )

    shape = llama.Shape(2, HEADS, 2, WIDTH // HEADS, inner=96, vocabulary=VOCABULARY, positions=64)
    for name, form in (("group_query", llama.Form.GROUP_QUERY), ("rotary", llama.Form.STANDARD)):
        is_grouped = form is llama.Form.GROUP_QUERY
        decoder = by_quantiser(llama.decoder(shape, form, shape.seeded_weights()), is_grouped)
        step: list[Fed] = [
            lambda n: codes(np.int64, 0, VOCABULARY, 1, 1),
            (lambda n: np.ones((1, n + 1), np.int64))
            if is_grouped
            else (lambda n: np.array([[n]])),
            *[lambda n: floats(1, 2, n, shape.head_size)] * 4,
        ]
        operator = "GroupQueryAttention" if is_grouped else "RotaryEmbedding"
        yield test(f"int4_{name}", f"MatMulNBits GatherBlockQuantized {operator}", decoder, *step)


def for_other_hardware() -> Iterator[PeerTest]:
    """Forms for one kind of processor, for CUDA, or for little memory."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.convert_to_packing_mode import PackingMode
    from onnxruntime.transformers.onnx_model import OnnxModel

    torch.manual_seed(0)
    if platform.machine() in ("x86_64", "AMD64"):
        plain = PeerTest("", exported(Branches(), image()), [])
        blocked = by_session(plain.model, "ORT_ENABLE_ALL")
        operators = "ReorderInput ReorderOutput Upsample Reshape"
        yield replace(test("blocks", operators, blocked, image()), formula=plain.run)

    features: Fed = lambda n: floats(2, 64, n, 3)  # noqa: E731
    plain = PeerTest("", exported(Denoiser(), features), [])
    unet = by_optimiser(deepcopy(plain.model), "unet")
    yield replace(test("unet", "NhwcConv GroupNorm", unet, features), formula=plain.run)

    bert = PeerTest("", by_optimiser(exported(Encoder("none"), *TEXT)), [])
    packer = OnnxModel(deepcopy(bert.model))
    PackingMode(packer).convert(use_symbolic_shape_infer=False)
    packed = test("packed", "RemovePadding PackedAttention RestorePadding", packer.model, *TEXT)
    yield replace(packed, formula=lambda fed: [np.where(fed[1][..., None], bert.run(fed)[0], 0)])

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        bert.model.opset_import.add(domain="com.microsoft", version=1)
        quantize_dynamic(bert.model, file, ["EmbedLayerNormalization"])
        yield test("int8_embeddings", "QEmbedLayerNormalization", onnx.load(file), *TEXT)
