"""The published language models, as ONNX files."""

import logging
from dataclasses import dataclass
from pathlib import Path

import onnx
from torch import nn

from testdata import export
from testdata.decoders import llama
from testdata.zoo import MODELS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SHAPE = llama.Shape(
    layers=30,
    heads=9,
    key_heads=3,
    head_size=64,
    inner=1536,
    vocabulary=49152,
    positions=8192,
    theta=1e5,
)

PROMPTS = {
    "gpt2": [464, 2106, 286, 262, 13570, 1803, 6140, 287],
    "smollm2": [504, 1463, 282, 260, 7510, 1757, 5634, 281],
}
"""In each one's tokens: The history of the printing press begins in"""


@dataclass(frozen=True)
class LanguageModel:
    name: str
    folder: Path
    seeded: bool

    def network(self) -> nn.Module:
        """As transformers has it. Every call gives the same weights."""
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        if self.name == "gpt2":
            network: nn.Module = MODELS["gpt2"].network(self.seeded).get_submodule("network")
            return network
        if not self.seeded:
            network = LlamaForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
            return network
        shape = SMOLLM2_SHAPE
        settings = LlamaConfig(
            vocab_size=shape.vocabulary,
            hidden_size=shape.width(),
            intermediate_size=shape.inner,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.key_heads,
            max_position_embeddings=shape.positions,
            rms_norm_eps=shape.epsilon,
            rope_theta=shape.theta,
        )
        network = LlamaForCausalLM(settings)
        weights = shape.seeded_weights()
        network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        return network.eval()

    def file(self, int4: bool = False) -> Path:
        """The model in f32, or as onnxruntime's quantiser leaves it. It is written if need be."""
        plain = self.folder / self.name / "model.onnx"
        if self.name == "gpt2":
            if failures := export.prepare([self.name], self.folder, self.seeded):
                raise RuntimeError(failures[self.name])
        elif not plain.exists():
            weights = (
                SMOLLM2_SHAPE.seeded_weights()
                if self.seeded
                else {name: tensor.numpy() for name, tensor in self.network().state_dict().items()}
            )
            save(llama.decoder(SMOLLM2_SHAPE, llama.Form.GROUP_QUERY, weights), plain)
        if not int4:
            return plain
        quantised = plain.with_name("model_int4.onnx")
        if not quantised.exists():
            save(in_four_bits(plain), quantised)
        return quantised


def save(model: onnx.ModelProto, file: Path) -> None:
    """The file appears whole or not at all."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(".part")
    draft.write_bytes(model.SerializeToString())
    draft.replace(file)


def in_four_bits(file: Path) -> onnx.ModelProto:
    """Blocks of 32 weights, with leave to multiply in 8 bits, which is onnxruntime's fastest."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    model = with_constant_matmuls(onnx.load(file))
    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    quantised: onnx.ModelProto = quantiser.model.model
    return quantised


def with_constant_matmuls(model: onnx.ModelProto) -> onnx.ModelProto:
    """The quantiser takes only a MatMul by an initializer, and gpt2 has Gemms and a Transpose."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        settings = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        is_plain = all(value == (name in ("alpha", "beta")) for name, value in settings.items())
        if node.op_type == "Gemm" and is_plain:
            product = f"{node.output[0]}_product"
            nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [product], product))
            nodes.append(onnx.helper.make_node("Add", [product, node.input[2]], node.output))
        elif node.op_type == "Transpose" and node.input[0] in constants:
            array = onnx.numpy_helper.to_array(constants[node.input[0]])
            transposed = array.transpose(settings.get("perm")).copy()
            graph.initializer.append(onnx.numpy_helper.from_array(transposed, node.output[0]))
        else:
            nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model
