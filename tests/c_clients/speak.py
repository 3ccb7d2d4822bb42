"""sherpa-onnx speaks a sentence, without noise. Usage: speak.py FOLDER"""

import sys
import time

import sherpa_onnx

folder = sys.argv[1]
voice = sherpa_onnx.OfflineTtsVitsModelConfig(
    model=f"{folder}/voice.onnx",
    lexicon=f"{folder}/lexicon.txt",
    tokens=f"{folder}/tokens.txt",
    noise_scale=0,
    noise_scale_w=0,
)
model = sherpa_onnx.OfflineTtsModelConfig(vits=voice, num_threads=2)
speaker = sherpa_onnx.OfflineTts(sherpa_onnx.OfflineTtsConfig(model=model))
TEXT = "lava cools into glass"
print(*speaker.generate(TEXT).samples)
start = time.perf_counter()
for _ in range(5):
    speaker.generate(TEXT)
print("time", (time.perf_counter() - start) / 5, "Piper's voice, four words")
