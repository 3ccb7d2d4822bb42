"""Embeds sentences with fastembed and MiniLM, here and in its worker processes."""

import json
from pathlib import Path

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

NAME = "Xenova/all-MiniLM-L6-v2"

TextEmbedding.add_custom_model(NAME, PoolingType.MEAN, True, ModelSource(hf=NAME), dim=384)

if __name__ == "__main__":
    model = TextEmbedding(NAME, cache_dir=".", specific_model_path="minilm")
    sentences = Path("sentences.txt").read_text().splitlines()
    result = {
        "here": [row.tolist() for row in model.embed(sentences, batch_size=8)],
        "in workers": [row.tolist() for row in model.embed(sentences, batch_size=8, parallel=2)],
    }
    print(json.dumps(result))
