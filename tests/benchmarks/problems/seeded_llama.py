"""Seeded Llama models of real sizes, with the same weights as ONNX and as GGUF.

The ONNX files have the form that onnxruntime-genai's builder gives. The GGUF files are F16 and
Q4_0, whose blocks of 32 with an f16 scale are those of `MatMulNBits`.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper

from testdata.data_sets import Array

POSITIONS = 16384
ROTARY_BASE = 5e5
EPSILON = 1e-5
BLOCK = 32

FIRST_CHARACTER = 0x20000
"""llama.cpp's commands take text, so each token is one character, from this one on."""


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int
    vocabulary: int

    @property
    def width(self) -> int:
        return self.heads * self.head_size


SIZES = {
    "tiny": Size(2, 4, 2, 64, 512, 1024),
    "1b": Size(16, 32, 8, 64, 8192, 128256),
    "8b": Size(32, 32, 8, 128, 14336, 128256),
}

FORMATS = ("f16", "int4", "int4-f32")
"""The last is the builder's form for the CPU: f32 activations, and `accuracy_level` 4."""


@dataclass(frozen=True)
class Matrix:
    """A random Hankel matrix: each row is the one before, moved on by an element or a block.

    It has full rank, and both it and its transpose are written as quickly as memory is copied.
    """

    name: str
    """As in GGUF."""
    rows: int
    depth: int

    def random(self) -> np.random.Generator:
        return np.random.default_rng(zlib.crc32(self.name.encode()))

    def halves(self, transposed: bool = False) -> Array:
        line = self.random().standard_normal(self.rows + self.depth - 1) / np.sqrt(self.depth)
        return sliding_window_view(line.astype("f2"), self.rows if transposed else self.depth)

    def blocks(self) -> tuple[Array, Array]:
        """The codes and the scales of each distinct block. Codes lie evenly around 8."""
        random, count = self.random(), self.rows + self.depth // BLOCK - 1
        scales = random.uniform(0.15, 0.3, (count, 1)) / np.sqrt(self.depth)
        return random.integers(1, 16, (count, BLOCK), np.uint8), scales.astype("f2")

    def spread(self, blocks: Array) -> Array:
        """The rows, from what is stored of each distinct block."""
        each = blocks.shape[1]
        return sliding_window_view(blocks.ravel(), self.depth // BLOCK * each)[::each]


@dataclass(frozen=True)
class Llama:
    """One size in one format, and its files."""

    name: str
    format: str
    folder: Path

    def __str__(self) -> str:
        return f"{self.name} {self.format}"

    @property
    def size(self) -> Size:
        return SIZES[self.name]

    @property
    def onnx_file(self) -> Path:
        return self.folder / f"llama-{self.name}-{self.format}.onnx"

    @property
    def gguf_file(self) -> Path:
        return self.folder / f"llama-{self.name}-{self.format.removesuffix('-f32')}.gguf"

    def table(self, name: str) -> Matrix:
        return Matrix(name, self.size.vocabulary, self.size.width)

    def layer(self, number: int) -> dict[str, Matrix]:
        size, width = self.size, self.size.width
        shapes = {
            "attn_q": (width, width),
            "attn_k": (size.kv_heads * size.head_size, width),
            "attn_v": (size.kv_heads * size.head_size, width),
            "attn_output": (width, width),
            "ffn_gate": (size.inner, width),
            "ffn_up": (size.inner, width),
            "ffn_down": (width, size.inner),
        }
        return {role: Matrix(f"blk.{number}.{role}", *shape) for role, shape in shapes.items()}

    def multiplied(self) -> Iterator[Matrix]:
        """The weights that every token reads in full."""
        for number in range(self.size.layers):
            yield from self.layer(number).values()
        yield self.table("output")

    def token_bytes(self) -> int:
        """Of those weights, in the smallest form that holds them."""
        per_block = 2 * BLOCK if self.format == "f16" else BLOCK // 2 + 2
        return sum(each.rows * each.depth for each in self.multiplied()) // BLOCK * per_block


class OnnxWriter:
    """A graph whose weights go straight to its data file."""

    def __init__(self, model: Llama, data: BinaryIO) -> None:
        self.model, self.data = model, data
        self.dtype = np.dtype("f4" if model.format == "int4-f32" else "f2")
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []

    def constant(self, array: Array) -> str:
        name = f"constant{len(self.tensors)}"
        if array.nbytes < 1024:
            self.tensors.append(onnx.numpy_helper.from_array(array, name))
            return name
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=data_type)
        tensor.data_location = TensorProto.EXTERNAL
        location = Path(self.data.name).name
        entries = {"location": location, "offset": self.data.tell(), "length": array.nbytes}
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        np.ascontiguousarray(array).tofile(self.data)
        self.tensors.append(tensor)
        return name

    def floats(self, array: Array) -> str:
        return self.constant(array.astype(self.dtype, copy=False))

    def node(self, kind: str, *inputs: str, more: tuple[str, ...] = (), **settings: Any) -> str:  # noqa: ANN401
        """Adds a node, and gives its first output. `more` names the others."""
        domain, _, operator = kind.rpartition(".")
        name = f"value{len(self.nodes)}"
        made = helper.make_node(operator, inputs, [name, *more], name, domain=domain, **settings)
        self.nodes.append(made)
        return name

    def project(self, value: str, *matrices: Matrix) -> str:
        """The products with some matrices, side by side."""
        if self.model.format == "f16":
            weights = np.concatenate([each.halves(transposed=True) for each in matrices], 1)
            return self.node("MatMul", value, self.constant(weights))
        packed, scales = [], []
        for matrix in matrices:
            codes, block_scales = matrix.blocks()
            packed.append(matrix.spread(codes[:, 0::2] | codes[:, 1::2] << 4))
            scales.append(matrix.spread(block_scales))
        rows, depth = sum(each.rows for each in matrices), matrices[0].depth
        return self.node(
            "com.microsoft.MatMulNBits",
            value,
            self.constant(np.concatenate(packed).reshape(rows, depth // BLOCK, BLOCK // 2)),
            self.floats(np.concatenate(scales).ravel()),
            K=depth,
            N=rows,
            bits=4,
            block_size=BLOCK,
            accuracy_level=4 if self.model.format == "int4-f32" else None,
        )

    def add_and_normalize(self, residual: str, value: str) -> tuple[str, str]:
        total, gain = f"sum{len(self.nodes)}", self.floats(np.ones(self.model.size.width))
        kind = "com.microsoft.SkipSimplifiedLayerNormalization"
        return total, self.node(kind, residual, value, gain, more=("", "", total), epsilon=EPSILON)

    def graph(self) -> onnx.GraphProto:
        model, size, node = self.model, self.model.size, self.node
        one = self.constant(np.array([1]))
        last = node("Sub", node("ReduceSum", "attention_mask", one), one)
        total = node("Gather", node("Shape", "attention_mask"), self.constant(np.array(1)))
        lengths = [node("Cast", length, to=TensorProto.INT32) for length in (last, total)]
        frequencies = ROTARY_BASE ** (-np.arange(0, size.head_size, 2) / size.head_size)
        angles = np.outer(np.arange(POSITIONS), frequencies)
        rotation = self.floats(np.cos(angles)), self.floats(np.sin(angles))

        residual = node("Gather", self.floats(model.table("token_embd").halves()), "input_ids")
        gain = self.floats(np.ones(size.width))
        value = node("SimplifiedLayerNormalization", residual, gain, axis=-1, epsilon=EPSILON)
        pairs = [(f"{number}.key", f"{number}.value") for number in range(size.layers)]
        for number, pair in enumerate(pairs):
            layer = model.layer(number)
            value = node(
                "com.microsoft.GroupQueryAttention",
                self.project(value, layer["attn_q"], layer["attn_k"], layer["attn_v"]),
                *("", ""),
                *(f"past_key_values.{part}" for part in pair),
                *lengths,
                *rotation,
                more=tuple(f"present.{part}" for part in pair),
                num_heads=size.heads,
                kv_num_heads=size.kv_heads,
                do_rotary=1,
            )
            value = self.project(value, layer["attn_output"])
            residual, value = self.add_and_normalize(residual, value)
            gate, up = self.project(value, layer["ffn_gate"]), self.project(value, layer["ffn_up"])
            value = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
            value = self.project(value, layer["ffn_down"])
            residual, value = self.add_and_normalize(residual, value)
        self.project(value, model.table("output"))
        self.nodes[-1].output[0] = "logits"

        port, floats = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(self.dtype)

        def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
            shape: list[str | int] = ["batch_size", size.kv_heads, length, size.head_size]
            return [port(f"{prefix}.{part}", floats, shape) for pair in pairs for part in pair]

        inputs = [
            port("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
            port("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
            *caches("past_key_values", "past_sequence_length"),
        ]
        logits = port("logits", floats, ["batch_size", "sequence_length", size.vocabulary])
        outputs = [logits, *caches("present", "total_sequence_length")]
        return helper.make_graph(self.nodes, str(model), inputs, outputs, self.tensors)


def write_onnx(model: Llama) -> None:
    with model.onnx_file.with_suffix(".data").open("wb") as data:
        graph = OnnxWriter(model, data).graph()
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), model.onnx_file)


def gguf_rows(model: Llama, matrix: Matrix) -> Array:
    """A view of the rows as llama.cpp wants them."""
    rows = matrix.halves()
    if model.format != "f16":
        codes, scales = matrix.blocks()
        packed = codes[:, : BLOCK // 2] | codes[:, BLOCK // 2 :] << 4
        rows = matrix.spread(np.concatenate([scales.view(np.uint8), packed], 1))
    if matrix.name.endswith(("attn_q", "attn_k")):
        # llama.cpp rotates neighbours, where ONNX pairs the two halves of a head.
        halves = rows.reshape(-1, 2, model.size.head_size // 2, rows.shape[1])
        return halves.swapaxes(1, 2).reshape(rows.shape)
    return rows


def write_gguf(model: Llama) -> None:
    size, draft = model.size, model.gguf_file.with_suffix(".part")
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(size.width)
    writer.add_block_count(size.layers)
    writer.add_feed_forward_length(size.inner)
    writer.add_head_count(size.heads)
    writer.add_head_count_kv(size.kv_heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_dimension_count(size.head_size)
    writer.add_rope_freq_base(ROTARY_BASE)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([chr(FIRST_CHARACTER + token) for token in range(size.vocabulary)])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)

    norms = [f"blk.{at}.{kind}_norm" for at in range(size.layers) for kind in ("attn", "ffn")]
    tensors: dict[str, Array] = dict.fromkeys([*norms, "output_norm"], np.ones(size.width, "f4"))
    tensors["token_embd"] = model.table("token_embd").halves()
    tensors |= {matrix.name: gguf_rows(model, matrix) for matrix in model.multiplied()}
    for name, rows in tensors.items():
        quantised = gguf.GGMLQuantizationType.Q4_0 if rows.dtype == np.uint8 else None
        writer.add_tensor_info(f"{name}.weight", rows.shape, rows.dtype, rows.nbytes, quantised)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for rows in tensors.values():
        writer.write_tensor_data(np.ascontiguousarray(rows))
    writer.close()
    draft.replace(model.gguf_file)
