"""Finds two synthetic utterances in a recording with silero-vad."""

import json

import numpy as np
import torch
from silero_vad import get_speech_timestamps, load_silero_vad

RATE = 16_000

# A voice is the harmonics of a gliding pitch, which are loudest near three moving formants.
time = np.arange(2 * RATE) / RATE
pitch = 130 + 25 * np.sin(5 * time)
formants = [550 + 250 * np.sin(19 * time), 1500 + 500 * np.sin(13 * time), 2500]
harmonics = np.arange(1, 30)[:, None]
loudness = sum(1 / (1 + ((harmonics * pitch - formant) / 90) ** 2) for formant in formants)
waves = loudness / harmonics * np.sin(2 * np.pi * harmonics * pitch.cumsum() / RATE)
voice = 0.3 * waves.sum(axis=0) * np.abs(np.sin(11 * time))
audio = np.concatenate([np.zeros(RATE), voice, np.zeros(RATE), voice[::-1], np.zeros(RATE)])
audio = torch.tensor(audio + np.random.default_rng(0).normal(0, 0.002, len(audio))).float()

model = load_silero_vad(onnx=True)
spans = get_speech_timestamps(audio, model)
result = {
    "spans": [[span["start"], span["end"]] for span in spans],
    "probabilities": model.audio_forward(audio, RATE).tolist(),
    "probabilities at 8 kHz": model.audio_forward(audio[::2], RATE // 2).tolist(),
}
print(json.dumps(result))
