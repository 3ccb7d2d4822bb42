"""Embeds sentences of many lengths with sentence-transformers and MiniLM."""

import json
from pathlib import Path

from sentence_transformers import SentenceTransformer

model = SentenceTransformer("sentence-transformer", backend="onnx")
sentences = Path("sentences.txt").read_text().splitlines()
result = {
    "sentences": model.encode(sentences, batch_size=8).tolist(),
    "query": model.encode("Is it better to be explicit?").tolist(),
}
print(json.dumps(result))
