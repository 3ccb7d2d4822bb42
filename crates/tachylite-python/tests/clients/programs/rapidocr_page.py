"""Reads a page with RapidOCR, which detects lines, turns them upright and recognises them."""

import json
from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageDraw
from rapidocr import RapidOCR

page = Image.new("RGB", (960, 736), "white")
lines = Path("sentences.txt").read_text().splitlines()[:12]
ImageDraw.Draw(page).text((20, 20), "\n".join(lines), "black", font_size=26, spacing=30)

models = files("rapidocr") / "models"
reader = RapidOCR(
    params={
        "Det.model_path": str(models / "PP-OCRv6_det_small.onnx"),
        "Cls.model_path": str(models / "ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
        "Rec.model_path": str(models / "PP-OCRv6_rec_small.onnx"),
    }
)
found = reader(page)
print(json.dumps({"lines": found.txts, "scores": found.scores, "boxes": found.boxes.tolist()}))
