"""One model of each of many kinds, for the operators and idioms that the named ones lack.

They are real architectures with few layers and seeded weights, and each goes through both of
PyTorch's exporters unless one cannot write it: `swin` is by TorchScript, `swin_dynamo` by dynamo.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from testdata.zoo.inputs import Field, Fields, History, Inputs, Pixels, Tokens
from testdata.zoo.model import (
    Adapter,
    Exporter,
    Model,
    calibrate,
    decoder_outputs,
    first_output,
    roughen,
    with_history,
)

VOCABULARY = 2000
WIDTH = 192
SMALL_PICTURES = Pixels((3, 96, 96))
ANY_PICTURES = Fields(
    {"pixels": Field(("batch", 3, "height", "width"))}, {"height": (224, 96), "width": (224, 136)}
)
ONE_PICTURE = Fields(
    {"pixels": Field((3, "height", "width"))}, {"height": (240, 150), "width": (320, 113)}
)
TEXT = Fields({"input_ids": Field(("batch", "sequence"), VOCABULARY)}, {"sequence": (128, 21)})
TWO_TEXTS = Fields(
    {
        "input_ids": Field(("batch", "source"), VOCABULARY),
        "decoder_input_ids": Field(("batch", "target"), VOCABULARY),
    },
    {"source": (128, 23), "target": (32, 9)},
)
SPEECH_AND_TEXT = Fields(
    {
        "input_features": Field(("batch", 80, 600)),
        "decoder_input_ids": Field(("batch", "target"), VOCABULARY),
    },
    {"target": (32, 9)},
)
SOUND = Fields({"input_values": Field(("batch", "samples"))}, {"samples": (32000, 5001)})
SPECTROGRAM = Fields({"spectrogram": Field(("batch", "frames", 80))}, {"frames": (64, 13)})
NOISY_PICTURES = Fields(
    {"sample": Field(("batch", 4, "height", "width")), "step": Field(("batch",), 10)},
    {"height": (32, 16), "width": (32, 24)},
)
HISTORY = History(layers=2, heads=2, head_size=32, vocabulary=VOCABULARY)
ENCODER = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 6}
ENCODER_DECODER = {
    f"{side}_{setting}": value
    for side in ("encoder", "decoder")
    for setting, value in (("layers", 2), ("attention_heads", 6), ("ffn_dim", 4 * WIDTH))
} | {"d_model": WIDTH}


def from_transformers(model: str, **settings: object) -> nn.Module:
    import transformers

    architecture = getattr(transformers, model)
    return roughen(architecture(architecture.config_class(**settings)))


def faster_rcnn() -> nn.Module:
    """Two-stage detection: top-k, non-max suppression, RoiAlign, and shapes that follow data."""
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    network = fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None,
        num_classes=4,
        rpn_post_nms_top_n_test=30,
        box_detections_per_img=10,
    )
    calibrate(network.backbone, SMALL_PICTURES)

    def call(network: nn.Module, picture: Tensor) -> tuple[Tensor, ...]:
        found = network([picture])[0]
        return found["boxes"], found["labels"], found["scores"]

    return Adapter(network, call)


def detr() -> nn.Module:
    """Detection by a transformer, with position codes from cumulative sums."""
    from transformers import ResNetConfig

    backbone = ResNetConfig(
        depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512], out_features=["stage4"]
    )
    network = from_transformers(
        "DetrForObjectDetection", backbone_config=backbone, init_std=0.05, **ENCODER_DECODER
    )
    # Fresh queries are alike, and so would all detections be.
    nn.init.normal_(network.get_parameter("model.query_position_embeddings.weight"))
    return Adapter(network, lambda network, pixels: network(pixel_values=pixels)[:2])


def lraspp() -> nn.Module:
    """Segmentation: dilated depthwise layers, squeeze and excitation, bilinear resizing."""
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    network = calibrate(lraspp_mobilenet_v3_large(weights_backbone=None), SMALL_PICTURES)
    return Adapter(network, lambda network, pixels: network(pixels)["out"])


def segformer() -> nn.Module:
    """Segmentation by a transformer that goes back and forth between pictures and sequences."""
    network = from_transformers("SegformerForSemanticSegmentation", depths=[1] * 4, num_labels=8)
    return first_output(network, "pixel_values")


def swin() -> nn.Module:
    """Attention in shifted windows."""
    settings = {"depths": [2, 2], "num_heads": [3, 6], "num_labels": 100}
    return first_output(from_transformers("SwinForImageClassification", **settings), "pixel_values")


def convnext() -> nn.Module:
    """7x7 depthwise layers, and norms over channels."""
    settings = {"depths": [1, 1, 2, 1], "hidden_sizes": [40, 80, 160, 320], "num_labels": 100}
    network = from_transformers(
        "ConvNextForImageClassification", layer_scale_init_value=0.5, **settings
    )
    return first_output(network, "pixel_values")


def whisper() -> nn.Module:
    """Speech to text, with an encoder and a decoder."""
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    network = from_transformers(
        "WhisperForConditionalGeneration",
        vocab_size=VOCABULARY,
        max_source_positions=300,
        **special,
        **ENCODER_DECODER,
    )
    return first_output(network, *SPEECH_AND_TEXT.fields)


def wav2vec2() -> nn.Module:
    """Speech to text from raw sound: strided and grouped 1-D convolutions, group norm."""
    network = from_transformers(
        "Wav2Vec2ForCTC", conv_dim=[128] * 7, num_hidden_layers=2, **ENCODER
    )
    return first_output(network, "input_values")


def hifigan() -> nn.Module:
    """The vocoder of text to speech: transposed and dilated 1-D convolutions."""
    return from_transformers(
        "SpeechT5HifiGan", upsample_initial_channel=128, initializer_range=0.05
    )


def t5() -> nn.Module:
    """Text to text, with relative positions in logarithmic buckets."""
    settings = {"d_model": WIDTH, "d_ff": 512, "d_kv": 32, "num_layers": 2, "num_heads": 6}
    network = from_transformers(
        "T5ForConditionalGeneration",
        vocab_size=VOCABULARY,
        feed_forward_proj="gated-gelu",
        use_cache=False,
        **settings,
    )
    return first_output(network, *TWO_TEXTS.fields)


def deberta() -> nn.Module:
    """Attention that gathers scores by relative position."""
    network = from_transformers(
        "DebertaV2Model",
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        relative_attention=True,
        position_buckets=32,
        pos_att_type=["p2c", "c2p"],
        **ENCODER,
    )
    return first_output(network, "input_ids")


def llama() -> nn.Module:
    """A decoder with rotary positions, RMS norms, and heads that share keys and values."""
    settings = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_key_value_heads": 2}
    return with_history(from_transformers("LlamaForCausalLM", **settings, **ENCODER))


class Recurrent(nn.Module):
    """A tagger with an LSTM in both directions and a GRU."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 96)
        self.lstm = nn.LSTM(96, 128, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(256, 128, batch_first=True)
        self.tags = nn.Linear(128, 17)

    def forward(self, tokens: Tensor) -> Tensor:
        sequence, _ = self.gru(self.lstm(self.embedding(tokens))[0])
        logits: Tensor = self.tags(sequence)
        return logits


class Denoiser(nn.Module):
    """A diffusion model's U-Net: group norms, attention over pixels, skips and upsampling."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
            return nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), convolution)

        self.time = nn.Linear(32, 64)
        self.stem = nn.Conv2d(4, 64, 3, padding=1, padding_mode="reflect")
        self.down = nn.ModuleList([block(64, 128, 2), block(128, 128, 2)])
        self.attention = nn.Linear(128, 3 * 128)
        self.up = nn.ModuleList([nn.Upsample(scale_factor=2), nn.ConvTranspose2d(128, 64, 4, 2, 1)])
        self.merge = nn.ModuleList([block(256, 128), block(128, 4)])

    def forward(self, sample: Tensor, step: Tensor) -> Tensor:
        angles = step[:, None] * torch.exp(-torch.arange(16) / 2)
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        picture: Tensor = self.stem(sample) + time[:, :, None, None]
        skips = []
        for down in self.down:
            skips.append(picture)
            picture = down(picture)
        pixels = self.attention(picture.flatten(2).transpose(1, 2))[:, None]
        attended = nn.functional.scaled_dot_product_attention(*pixels.chunk(3, -1))
        picture = picture + attended[:, 0].transpose(1, 2).reshape(picture.shape)
        for up, merge in zip(self.up, self.merge, strict=True):
            picture = merge(torch.cat([up(picture), skips.pop()], 1))
        return picture


def small_bert() -> nn.Module:
    return first_output(
        from_transformers("BertModel", num_hidden_layers=2, **ENCODER), *Tokens().axes()
    )


def resnet18() -> nn.Module:
    import torchvision

    return calibrate(torchvision.models.resnet18(), SMALL_PICTURES)


# Weights get 7 bits because onnxruntime's sums of 8-bit products saturate on some processors, and
# it is the oracle.


def quantise_dynamically(file: Path, _inputs: Inputs) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(file, file, reduce_range=True)


def quantise_statically(file: Path, inputs: Inputs) -> None:
    from onnxruntime.quantization import QuantType, quantize_static

    samples = iter([inputs.timed(4)])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(
        file, file, reader, per_channel=True, reduce_range=True, activation_type=QuantType.QUInt8
    )


def traced(build: Callable[[], nn.Module], inputs: Inputs, *outputs: str, opset: int = 17) -> Model:
    return Model(
        lambda _: build(), inputs, Exporter.TORCHSCRIPT, opset, outputs=outputs or ("output",)
    )


THROUGH_BOTH = {
    "detr": traced(detr, ANY_PICTURES, "logits", "boxes"),
    "lraspp": traced(lraspp, ANY_PICTURES, opset=13),
    "segformer": traced(segformer, ANY_PICTURES, opset=14),
    "swin": traced(swin, Pixels()),
    "convnext": traced(convnext, ANY_PICTURES, opset=15),
    "denoiser": traced(lambda: roughen(Denoiser()), NOISY_PICTURES),
    "whisper": traced(whisper, SPEECH_AND_TEXT),
    "wav2vec2": traced(wav2vec2, SOUND, opset=14),
    "hifigan": traced(hifigan, SPECTROGRAM, opset=11),
    "t5": traced(t5, TWO_TEXTS),
    "deberta": traced(deberta, TEXT),
    "llama": traced(llama, HISTORY, *decoder_outputs(HISTORY)),
}

KINDS = {
    **THROUGH_BOTH,
    # From opset 23 the exporter writes Attention, RMSNormalization and RotaryEmbedding.
    **{
        f"{name}_dynamo": replace(model, exporter=Exporter.DYNAMO, opset=(18, 21, 23)[index % 3])
        for index, (name, model) in enumerate(THROUGH_BOTH.items())
    },
    "recurrent": traced(Recurrent, TEXT, opset=14),
    "faster_rcnn": traced(faster_rcnn, ONE_PICTURE, "boxes", "labels", "scores"),
    "bert_int8": replace(traced(small_bert, Tokens()), quantise=quantise_dynamically),
    "resnet18_int8": replace(traced(resnet18, Pixels()), quantise=quantise_statically),
}
