"""Speaks three sentences with Piper, without the random variation of its voice."""

import json

from piper import PiperVoice, SynthesisConfig

voice = PiperVoice.load("voice.onnx")
text = "The lava cooled quickly. It turned into black glass. Good night."
chunks = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
print(json.dumps({"".join(chunk.phonemes): chunk.audio_float_array.tolist() for chunk in chunks}))
