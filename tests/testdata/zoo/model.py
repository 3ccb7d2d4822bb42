"""How a model is described, and what its builders share."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from testdata.zoo.inputs import History, Inputs, Pixels


class Exporter(Enum):
    """PyTorch's two exporters write very different graphs, and users have files from both."""

    TORCHSCRIPT = "torchscript"
    DYNAMO = "dynamo"  # Keeps the weights in a file beside the model.


@dataclass(frozen=True)
class Model:
    """How to build, feed and export one model."""

    build: Callable[[bool], nn.Module]
    """Makes the network; the argument asks for seeded weights."""
    inputs: Inputs
    exporter: Exporter
    opset: int
    published: tuple[str, str] | None = None
    """A Hugging Face repository and a file in it that is used, unless seeded, as it is."""
    outputs: tuple[str, ...] = ("output",)
    quantise: Callable[[Path, Inputs], None] | None = None
    """Rewrites the exported file."""

    def network(self, seeded: bool) -> nn.Module:
        """The network, ready for inference. Every call gives the same weights."""
        torch.manual_seed(0)
        return self.build(seeded).eval().requires_grad_(False)


class Adapter(nn.Module):
    """Gives a network positional arguments and plain tensors as results, as exporters want."""

    def __init__(self, network: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.network = network
        self.call = call

    def forward(self, *arguments: Tensor) -> Any:  # noqa: ANN401
        return self.call(self.network, *arguments)


def first_output(network: nn.Module, *names: str) -> nn.Module:
    """A transformers model that takes the arguments `names`, reduced to its main result."""

    def call(network: nn.Module, *arguments: Tensor) -> Tensor:
        output: Tensor = network(**dict(zip(names, arguments, strict=True)))[0]
        return output

    return Adapter(network, call)


def with_history(decoder: nn.Module) -> nn.Module:
    """A transformers decoder that takes a `History`, and gives logits and the longer history."""
    from transformers import DynamicCache

    def call(
        decoder: nn.Module, tokens: Tensor, mask: Tensor, positions: Tensor, *past: Tensor
    ) -> tuple[Tensor, ...]:
        cache = DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = decoder(
            input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    return Adapter(decoder, call)


def decoder_outputs(history: History) -> tuple[str, ...]:
    return "logits", *history.cache("present")


def roughen(network: nn.Module) -> nn.Module:
    """Moves fresh biases and scales off 0 and 1, where dropping one would go unseen."""
    for layer in network.modules():
        if isinstance(layer, nn.LayerNorm | nn.GroupNorm | nn.BatchNorm2d | nn.BatchNorm3d):
            nn.init.uniform_(layer.weight, 0.5, 1.0)
            # A positive shift keeps most units active. Without it a deep untrained network is
            # chaotic: it amplifies rounding until no two engines agree.
            nn.init.uniform_(layer.bias, 0.0 if isinstance(layer, nn.LayerNorm) else 0.5, 1.0)
        elif isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.normal_(layer.bias, std=0.02)
    return network


def calibrate(network: nn.Module, inputs: Pixels) -> nn.Module:
    """Gives batch norms the statistics of real activations, which otherwise vanish with depth."""
    roughen(network).eval()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            layer.momentum = 1.0
            layer.train()
    with torch.no_grad():
        network(torch.from_numpy(inputs.timed(4)["pixels"]))
    return network
