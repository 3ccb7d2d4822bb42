"""Reads pictures of single words with ddddocr's quantised LSTM and with its f32 one."""

import json

from ddddocr import DdddOcr
from PIL import Image, ImageDraw

pictures = []
for word in ["k7m2", "basalt", "40961", "obsidian", "x3y"]:
    pictures.append(Image.new("RGB", (24 * len(word) + 20, 64), "white"))
    ImageDraw.Draw(pictures[-1]).text((10, 8), word, "navy", font_size=40)

result = {}
for name, beta in [("quantised", False), ("f32", True)]:
    reader = DdddOcr(beta=beta, show_ad=False)
    result[name] = [reader.classification(picture) for picture in pictures]
print(json.dumps(result))
