"""Transcribes a recording with optimum-onnx and Whisper."""

import json
import sys

from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from scipy.io import wavfile
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained("whisper")
model = ORTModelForSpeechSeq2Seq.from_pretrained(
    "whisper", use_io_binding="--io-binding" in sys.argv
)
rate, samples = wavfile.read("speech.wav")
inputs = processor(samples / 2**15, sampling_rate=rate, return_tensors="pt")
print(json.dumps({"text": processor.batch_decode(model.generate(**inputs))}))
