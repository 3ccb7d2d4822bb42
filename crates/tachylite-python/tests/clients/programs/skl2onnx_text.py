"""Converts a TF-IDF text classifier with skl2onnx, and asks it about one text after another."""

import json
import random

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

WORDS = {
    "cooking": "Simmer the onions, then add salt and a little butter to the pan.",
    "sailing": "Reef the mainsail before a squall, and keep the bow to the wind!",
    "music": "A minor chord, then the cello takes the melody (and a little more).",
}

random.seed(0)
topics = random.choices(list(WORDS), k=300)
texts = [" ".join(random.choices(WORDS[topic].split(), k=random.randint(3, 9))) for topic in topics]
pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression())
pipeline.fit(texts[:200], topics[:200])
model = to_onnx(
    pipeline,
    initial_types=[("text", StringTensorType([None, 1]))],
    options={TfidfVectorizer: {"locale": "C"}},
)

session = onnxruntime.InferenceSession(model.SerializeToString())
one_by_one = [session.run(["output_label"], {"text": [[text]]})[0][0] for text in texts[200:]]
(rows,) = session.run(["output_probability"], {"text": np.array(texts[200:]).reshape(-1, 1)})
probabilities = [[row[topic] for topic in WORDS] for row in rows]
print(json.dumps({"labels": one_by_one, "probabilities": probabilities}))
