"""onnxruntime-genai decodes greedily. Usage: generate.py TOKENS MODEL..."""

import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

PROMPT = [5, 17, 200, 33, 9, 120, 64]


def decode(model: genai.Model, count: int, shares_buffer: bool) -> tuple[list[int], float]:
    """The tokens, and the time of one."""
    length = len(PROMPT) + count
    settings = genai.GeneratorParams(model)
    settings.set_search_options(
        min_length=length, max_length=length, past_present_share_buffer=shares_buffer
    )
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array(PROMPT, np.int32))
    start = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    return list(generator.get_sequence(0)), (time.perf_counter() - start) / count


for folder in map(Path, sys.argv[2:]):
    model = genai.Model(str(folder))
    for shares_buffer in (False, True, True):
        tokens, seconds = decode(model, int(sys.argv[1]), shares_buffer)
        print(*(f"#{token}" for token in tokens))
    print("time", seconds, f"a token of {folder.name}")
