"""Continues a prompt, and then a padded batch of two, with optimum-onnx and SmolLM2."""

import json
import sys

from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("smollm2", padding_side="left")
model = ORTModelForCausalLM.from_pretrained("smollm2", use_io_binding="--io-binding" in sys.argv)
texts = []
for prompts in [["The sky is blue because"], ["One, two, three,", "The capital of France is a"]]:
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    texts += tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=20, do_sample=False))
print(json.dumps({"texts": texts}))
