"""The eight models that speed is reported on.

Each can be built in two ways: with the weights its makers published, or *seeded*, from its
architecture alone, for machines without a network. The two have the same shapes and cost.
"""

from functools import partial

from torch import nn

from testdata.zoo.inputs import History, Pixels, Tokens
from testdata.zoo.model import (
    Exporter,
    Model,
    calibrate,
    decoder_outputs,
    first_output,
    roughen,
    with_history,
)


def from_torchvision(name: str, inputs: Pixels, _seeded: bool) -> nn.Module:
    """A torchvision network. Its weights are always seeded."""
    import torchvision

    return calibrate(torchvision.models.get_model(name), inputs)


def resnet50(seeded: bool) -> nn.Module:
    import timm

    network: nn.Module = timm.create_model("resnet50.a1_in1k", pretrained=not seeded)
    return calibrate(network, Pixels()) if seeded else network


def bert(repository: str, layers: int, width: int, seeded: bool) -> nn.Module:
    from transformers import BertConfig, BertModel

    config = BertConfig(num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width)
    if seeded:
        network = roughen(BertModel(config, add_pooling_layer=False))
    else:
        network = BertModel.from_pretrained(repository, add_pooling_layer=False)
    return first_output(network, *Tokens().axes())


def vit_base(seeded: bool) -> nn.Module:
    from transformers import ViTConfig, ViTForImageClassification

    if seeded:
        network = roughen(ViTForImageClassification(ViTConfig(num_labels=1000)))
    else:
        network = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return first_output(network, "pixel_values")


def gpt2(seeded: bool) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    if seeded:
        return with_history(roughen(GPT2LMHeadModel(GPT2Config())))
    return with_history(GPT2LMHeadModel.from_pretrained("openai-community/gpt2"))


PICTURES = Pixels()
CLIPS = Pixels((3, 16, 112, 112))
HISTORY = History(layers=12, heads=12, head_size=64, vocabulary=50257)

NAMED = {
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
    "gpt2": Model(gpt2, HISTORY, Exporter.DYNAMO, opset=18, outputs=decoder_outputs(HISTORY)),
}
