"""Detects objects in ultralytics' two sample pictures with YOLO11."""

import json

from ultralytics import ASSETS, YOLO

result = {}
for picture in YOLO("yolo.onnx", task="detect").predict(ASSETS, conf=0.01, max_det=5):
    size = "x".join(map(str, picture.orig_shape))
    result[f"classes, {size}"] = [picture.names[int(number)] for number in picture.boxes.cls]
    result[f"confidences, {size}"] = picture.boxes.conf.tolist()
    result[f"boxes, {size}"] = picture.boxes.xyxy.tolist()
print(json.dumps(result))
