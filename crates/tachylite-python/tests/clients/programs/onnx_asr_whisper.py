"""Transcribes a recording with onnx-asr, whose Whisper passes `OrtValue`s between its steps."""

import json

import onnx_asr

model = onnx_asr.load_model("whisper", "whisper", providers=["CPUExecutionProvider"])
print(json.dumps({"text": model.recognize("speech.wav")}))
