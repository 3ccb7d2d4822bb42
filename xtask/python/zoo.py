"""The models that Tachylite is tested and timed on. Adding one is a row in `MODELS`.

Every model can be built in two ways: with the weights its makers published, or *seeded*, from its
architecture alone, for machines without a network. The two have the same shapes and cost.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from data_sets import Arrays


class Inputs(Protocol):
    """What a family of models takes."""

    def axes(self) -> dict[str, dict[int, str]]:
        """The names of the dynamic axes of each input, in the order the model takes them."""

    def timed(self, batch: int) -> Arrays:
        """Inputs of the shape that benchmarks use."""

    def irregular(self) -> Arrays:
        """Inputs that differ from `timed(1)` in every dynamic axis."""


@dataclass(frozen=True)
class Pixels:
    """A batch of normalised pictures or clips."""

    shape: tuple[int, ...] = (3, 224, 224)

    def axes(self) -> dict[str, dict[int, str]]:
        return {"pixels": {0: "batch"}}

    def timed(self, batch: int) -> Arrays:
        random = np.random.default_rng(batch)
        noise = random.standard_normal((batch, *self.shape))
        # Pooling averages white noise away. A tint for each picture keeps their outputs apart, so
        # that mixing up two entries of a batch shows.
        tint = random.standard_normal((batch, self.shape[0]) + (1,) * (len(self.shape) - 1))
        return {"pixels": (0.8 * noise + 0.5 * tint).astype(np.float32)}

    def irregular(self) -> Arrays:
        return self.timed(2)


@dataclass(frozen=True)
class Tokens:
    """A batch of token sequences in BERT's vocabulary."""

    length: int = 128

    def axes(self) -> dict[str, dict[int, str]]:
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: {0: "batch", 1: "sequence"} for name in names}

    def timed(self, batch: int) -> Arrays:
        return self._padded([self.length] * batch)

    def irregular(self) -> Arrays:
        return self._padded([19, 7, 12])

    def _padded(self, lengths: list[int]) -> Arrays:
        positions = np.arange(max(lengths))
        ends = np.array(lengths)[:, None]
        mask = (positions < ends).astype(np.int64)
        # Identifiers below 1000 are reserved and mostly untrained.
        words = np.random.default_rng(len(lengths)).integers(1000, 30000, mask.shape)
        segments = positions >= ends // 2
        return dict(zip(self.axes(), (words * mask, mask, segments * mask), strict=True))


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

    def network(self, seeded: bool) -> nn.Module:
        """The network, ready for inference. Every call gives the same weights."""
        torch.manual_seed(0)
        return self.build(seeded).eval().requires_grad_(False)


def roughen(network: nn.Module) -> nn.Module:
    """Moves fresh biases and scales off 0 and 1, where dropping one would go unseen."""
    for layer in network.modules():
        if isinstance(layer, nn.LayerNorm | nn.BatchNorm2d | nn.BatchNorm3d):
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


# The model libraries take seconds to import, so each builder imports only its own.


def from_torchvision(name: str, inputs: Pixels, _seeded: bool) -> nn.Module:
    """A torchvision network. Its weights are always seeded."""
    import torchvision

    return calibrate(torchvision.models.get_model(name), inputs)


def resnet50(seeded: bool) -> nn.Module:
    import timm

    network: nn.Module = timm.create_model("resnet50.a1_in1k", pretrained=not seeded)
    return calibrate(network, Pixels()) if seeded else network


class TextEncoder(nn.Module):
    """Gives a BERT positional arguments and one output, the last hidden state."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert = bert

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        hidden: Tensor = self.bert(
            input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids
        ).last_hidden_state
        return hidden


def bert(repository: str, layers: int, width: int, seeded: bool) -> nn.Module:
    from transformers import BertConfig, BertModel

    if not seeded:
        return TextEncoder(BertModel.from_pretrained(repository, add_pooling_layer=False))
    config = BertConfig(num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width)
    return TextEncoder(roughen(BertModel(config, add_pooling_layer=False)))


class ImageClassifier(nn.Module):
    """Gives a transformers classifier one output, the logits."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.classifier(pixel_values=pixels).logits
        return logits


def vit_base(seeded: bool) -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    if not seeded:
        return ImageClassifier(
            ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
        )
    config = ViTConfig()
    config.num_labels = 1000
    return ImageClassifier(roughen(ViTForImageClassification(config)))


PICTURES = Pixels()
CLIPS = Pixels((3, 16, 112, 112))

MODELS = {
    "resnet50": Model(resnet50, PICTURES, Exporter.TORCHSCRIPT, opset=17),
    "mobilenet_v2": Model(
        partial(from_torchvision, "mobilenet_v2", PICTURES), PICTURES, Exporter.DYNAMO, opset=18
    ),
    "minilm": Model(
        partial(bert, "sentence-transformers/all-MiniLM-L6-v2", 6, 384),
        Tokens(),
        Exporter.TORCHSCRIPT,
        opset=14,
        published=("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ),
    "bert_base": Model(
        partial(bert, "google-bert/bert-base-uncased", 12, 768), Tokens(), Exporter.DYNAMO, opset=20
    ),
    "resnext50_32x4d": Model(
        partial(from_torchvision, "resnext50_32x4d", PICTURES),
        PICTURES,
        Exporter.TORCHSCRIPT,
        opset=17,
    ),
    "vit_base": Model(vit_base, PICTURES, Exporter.DYNAMO, opset=20),
    "r3d_18": Model(
        partial(from_torchvision, "r3d_18", CLIPS), CLIPS, Exporter.TORCHSCRIPT, opset=17
    ),
}

TESTED = ["resnet50", "mobilenet_v2", "minilm", "bert_base"]
"""The models that the test suite runs, and the default of every script."""
