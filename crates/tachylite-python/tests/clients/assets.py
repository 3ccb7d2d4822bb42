"""Writes the models and inputs that the programs read into the current folder, unless it has them.

Published weights come from the Hugging Face Hub.
"""

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from optimum.exporters.onnx import main_export
from PIL import Image
from piper import PiperVoice, SynthesisConfig
from scipy import signal
from scipy.io import wavfile
from sentence_transformers import SentenceTransformer
from ultralytics import ASSETS, YOLO

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def export(repository: str, task: str, folder: Path) -> None:
    main_export(repository, folder, f"{task}-with-past", do_validation=False)


def write_minilm(folder: Path) -> None:
    snapshot_download("Xenova/all-MiniLM-L6-v2", local_dir=folder, ignore_patterns="*quantized*")


def write_sentences(file: Path) -> None:
    zen = subprocess.check_output([sys.executable, "-m", "this"], text=True)
    file.write_text(zen.partition("\n\n")[2])


def write_sentence_transformer(folder: Path) -> None:
    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx").save(str(folder))


def write_speech(file: Path) -> None:
    text = "Volcanic glass forms when lava cools too quickly for crystals to grow."
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    (chunk,) = PiperVoice.load("voice.onnx").synthesize(text, config)
    samples = signal.resample_poly(chunk.audio_float_array, 16_000, chunk.sample_rate)
    wavfile.write(file, 16_000, (samples * 2**14).astype(np.int16))


def write_yolo(file: Path) -> None:
    """YOLO11n with seeded weights, since the published ones are not on the Hub."""
    torch.manual_seed(0)
    model = YOLO("yolo11n.yaml")
    # As initialised, the signal dies out on its way, and every box gets the same low score. So the
    # batch norms take their statistics from the sample pictures. Their bias keeps the activations
    # nearly linear, or the network would amplify rounding.
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.bias.data.fill_(3)
    pictures = np.stack([Image.open(path).resize((320, 320)) for path in sorted(ASSETS.iterdir())])
    model.model.train()(torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255)
    model.model.pt_path = str(file)
    model.export(format="onnx", imgsz=320, dynamic=True, simplify=False)


WRITERS = {
    "sentences.txt": write_sentences,
    "voice.onnx": lambda file: shutil.copy(hf_hub_download(VOICES, VOICE), file),
    "voice.onnx.json": lambda file: shutil.copy(hf_hub_download(VOICES, f"{VOICE}.json"), file),
    "speech.wav": write_speech,
    "minilm": write_minilm,
    "sentence-transformer": write_sentence_transformer,
    "smollm2": partial(export, "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation"),
    "whisper": partial(export, "openai/whisper-tiny", "automatic-speech-recognition"),
    "yolo.onnx": write_yolo,
}

for name, write in WRITERS.items():
    if not Path(name).exists():
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            write(Path(scratch, name))
            Path(scratch, name).rename(name)
