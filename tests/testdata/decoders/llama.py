"""A Llama as an ONNX graph of fused operators, which is how such models are mostly published.

PyTorch's exporters write a cache as plain concatenations; the zoo has those. Here it belongs to one
of the attention operators.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from testdata.data_sets import Array, Arrays


class Form(Enum):
    """The operator that attends, and keeps the cache."""

    GROUP_QUERY = "com.microsoft.GroupQueryAttention"
    MULTI_HEAD = "com.microsoft.MultiHeadAttention"
    STACKED = "com.microsoft.Attention"  # Keys and values in one tensor, and no rotation.
    STANDARD = "Attention"


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    key_heads: int
    head_size: int
    inner: int
    vocabulary: int
    positions: int
    theta: float = 1e4
    epsilon: float = 1e-5

    def width(self) -> int:
        return self.heads * self.head_size

    def seeded_weights(self) -> Arrays:
        """Under the names that transformers gives them."""
        random, width = np.random.default_rng(0), self.width()
        keys = self.key_heads * self.head_size
        layer = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (self.inner, width),
            "mlp.up_proj": (self.inner, width),
            "mlp.down_proj": (width, self.inner),
        }
        shapes = {
            f"model.layers.{number}.{name}": shape
            for number in range(self.layers)
            for name, shape in layer.items()
        }
        shapes["model.embed_tokens"] = shapes["lm_head"] = (self.vocabulary, width)
        shapes["model.norm"] = (width,)

        def draw(shape: tuple[int, ...]) -> Array:
            noise = random.standard_normal(shape, np.float32)
            return 1 + noise / 8 if len(shape) == 1 else noise / np.float32(np.sqrt(shape[1]))

        return {f"{name}.weight": draw(shape) for name, shape in shapes.items()}


class Writer:
    """Collects the nodes of one graph. With `branch` its values have names of their own."""

    def __init__(
        self, shape: Shape, form: Form, weights: Arrays, reads_cache: bool = True, branch: str = ""
    ) -> None:
        self.shape, self.form, self.weights = shape, form, weights
        self.reads_cache, self.branch = reads_cache, branch
        self.nodes: list[onnx.NodeProto] = []
        self.constants: Arrays = {}

    def constant(self, name: str, array: Array) -> str:
        self.constants[name] = array
        return name

    def node(self, operator: str, inputs: list[str], outputs: list[str], **settings: Any) -> None:  # noqa: ANN401
        domain, _, operator = operator.rpartition(".")
        name = f"{self.branch}{operator}_{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, inputs, outputs, name, None, domain, **settings)
        )

    def fresh(self, suffix: str = "") -> str:
        return f"{self.branch}value_{len(self.nodes)}{suffix}"

    def apply(self, operator: str, *inputs: str, **settings: Any) -> str:  # noqa: ANN401
        result = self.fresh()
        self.node(operator, list(inputs), [result], **settings)
        return result

    def weight(self, name: str) -> str:
        return self.constant(name, self.weights[f"{name}.weight"])

    def matrix(self, *names: str) -> str:
        """Some layers' weights side by side, with a row for each input."""
        stacked = np.concatenate([self.weights[f"{name}.weight"] for name in names])
        return self.constant("+".join(names), np.ascontiguousarray(stacked.T))

    def project(self, x: str, name: str) -> str:
        return self.apply("MatMul", x, self.matrix(name))

    def add_and_normalize(self, x: str, residual: str, name: str) -> tuple[str, str]:
        normalized, total = self.fresh(), self.fresh("_sum")
        self.node(
            "com.microsoft.SkipSimplifiedLayerNormalization",
            [x, residual, self.weight(name)],
            [normalized, "", "", total],
            epsilon=self.shape.epsilon,
        )
        return normalized, total

    def angles(self) -> list[str]:
        if "cosines" not in self.constants:
            size = self.shape.head_size
            rates = self.shape.theta ** (-np.arange(0, size, 2) / size)
            angles = np.outer(np.arange(self.shape.positions), rates)
            self.constant("cosines", np.cos(angles).astype(np.float32))
            self.constant("sines", np.sin(angles).astype(np.float32))
        return ["cosines", "sines"]

    def lengths(self) -> list[str]:
        """The last position of each sequence, and the length of the longest."""
        one = self.constant("one", np.array(1, np.int64))
        counts = self.apply(
            "ReduceSum",
            "attention_mask",
            self.constant("axes", np.array([1], np.int64)),
            keepdims=0,
        )
        total = self.apply("Gather", self.apply("Shape", "attention_mask"), one)
        values = (self.apply("Sub", counts, one), total)
        return [self.apply("Cast", value, to=TensorProto.INT32) for value in values]

    def attend(self, x: str, layer: int, lengths: list[str]) -> str:
        shape, form = self.shape, self.form
        names = [f"model.layers.{layer}.self_attn.{part}_proj" for part in "qkv"]
        parts = cache_parts(form, layer)
        past = [f"past_key_values.{part}" if self.reads_cache else "" for part in parts]
        settings = {"num_heads": shape.heads, "unidirectional": 1}
        if form is Form.STACKED:
            bias = self.constant("no_bias", np.zeros(3 * shape.width(), np.float32))
            inputs = [x, self.matrix(*names), bias, "", *past]
        else:
            query, key, value = (self.project(x, name) for name in names)
        if form is Form.GROUP_QUERY:
            inputs = [query, key, value, *past, *lengths, *self.angles()]
            settings = {"num_heads": shape.heads, "kv_num_heads": shape.key_heads, "do_rotary": 1}
        elif form is not Form.STACKED:
            query, key = (
                self.apply("com.microsoft.RotaryEmbedding", part, "position_ids", *self.angles())
                for part in (query, key)
            )
            inputs = [query, key, value, *[""] * (3 if form is Form.MULTI_HEAD else 1), *past]
        if form is Form.STANDARD:
            settings = {"q_num_heads": shape.heads, "kv_num_heads": shape.key_heads, "is_causal": 1}
        result = self.fresh()
        present = [f"{self.branch}present.{part}" for part in parts]
        self.node(form.value, inputs, [result, *present], **settings)
        return result

    def write(self) -> None:
        lengths = self.lengths() if self.form is Form.GROUP_QUERY else []
        residual = self.apply("Gather", self.weight("model.embed_tokens"), "input_ids")
        first = self.weight("model.layers.0.input_layernorm")
        x = self.apply(
            "SimplifiedLayerNormalization", residual, first, axis=-1, epsilon=self.shape.epsilon
        )
        for layer in range(self.shape.layers):
            prefix = f"model.layers.{layer}"
            x = self.project(self.attend(x, layer, lengths), f"{prefix}.self_attn.o_proj")
            x, residual = self.add_and_normalize(x, residual, f"{prefix}.post_attention_layernorm")
            gate, up = (self.project(x, f"{prefix}.mlp.{part}_proj") for part in ("gate", "up"))
            gate = self.apply("Mul", gate, self.apply("Sigmoid", gate))
            x = self.project(self.apply("Mul", gate, up), f"{prefix}.mlp.down_proj")
            is_last = layer + 1 == self.shape.layers
            norm = "model.norm" if is_last else f"model.layers.{layer + 1}.input_layernorm"
            x, residual = self.add_and_normalize(x, residual, norm)
        self.node("MatMul", [x, self.matrix("lm_head")], [f"{self.branch}logits"])

    def caches(self, prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = self.shape
        axes: list[int | str] = ["batch_size", shape.key_heads, length, shape.head_size]
        return [
            port(f"{prefix}.{part}", TensorProto.FLOAT, *[2] * (self.form is Form.STACKED), *axes)
            for layer in range(shape.layers)
            for part in cache_parts(self.form, layer)
        ]

    def inputs(self) -> list[onnx.ValueInfoProto]:
        ports = [port("input_ids", TensorProto.INT64, "batch_size", "sequence_length")]
        if self.form is Form.GROUP_QUERY:
            ports.append(port("attention_mask", TensorProto.INT64, "batch_size", "total_length"))
        elif self.form is not Form.STACKED:
            ports.append(port("position_ids", TensorProto.INT64, "batch_size", "sequence_length"))
        return ports + self.caches("past_key_values", "past_length")

    def outputs(self) -> list[onnx.ValueInfoProto]:
        axes = "batch_size", "sequence_length", self.shape.vocabulary
        logits = port(f"{self.branch}logits", TensorProto.FLOAT, *axes)
        return [logits, *self.caches(f"{self.branch}present", "total_length")]

    def model(self, *flags: onnx.ValueInfoProto) -> onnx.ModelProto:
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        inputs = [*self.inputs(), *flags]
        graph = helper.make_graph(self.nodes, "llama", inputs, self.outputs(), constants)
        opset = 23 if self.form is Form.STANDARD else 21
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def port(name: str, element: int, *axes: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element, axes)


def cache_parts(form: Form, layer: int) -> list[str]:
    return [str(layer)] if form is Form.STACKED else [f"{layer}.key", f"{layer}.value"]


def decoder(shape: Shape, form: Form, weights: Arrays) -> onnx.ModelProto:
    writer = Writer(shape, form, weights)
    writer.write()
    return writer.model()


def merged_decoder(shape: Shape, form: Form, weights: Arrays) -> onnx.ModelProto:
    """One graph for the prompt and one for later tokens, under an `If`, as Optimum merges them."""
    outer, branches = Writer(shape, form, weights), {}
    for name, reads_cache in (("then_branch", True), ("else_branch", False)):
        inner = Writer(shape, form, weights, reads_cache, f"{name}/")
        inner.write()
        outer.constants |= inner.constants
        branches[name] = helper.make_graph(inner.nodes, name, [], inner.outputs())
    outer.node("If", ["use_cache_branch"], [port.name for port in outer.outputs()], **branches)
    return outer.model(port("use_cache_branch", TensorProto.BOOL, 1))
