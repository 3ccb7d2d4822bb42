"""Writes decoders of each form, with the tokens that onnxruntime's greedy decoding gives.

`FOLDER/NAME.txt` has three lines: the model's path, a prompt, and the 64 tokens after it.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import onnx
import onnxruntime

from testdata.decoders import llama
from testdata.decoders.greedy import Greedy
from testdata.decoders.llama import Form

SMALL = llama.Shape(
    layers=2, heads=4, key_heads=2, head_size=16, inner=96, vocabulary=320, positions=8192
)
PROMPT = [7, 250, 31, 99, 4]

EXPORTED = ("llama", "llama_dynamo", "gpt2")
"""Those of the zoo, whose caches are plain concatenations."""


def small_decoders() -> dict[str, onnx.ModelProto]:
    models = {}
    for form in Form:
        shares_keys = form in (Form.GROUP_QUERY, Form.STANDARD)
        shape = SMALL if shares_keys else replace(SMALL, key_heads=SMALL.heads)
        models[form.name.lower()] = llama.decoder(shape, form, shape.seeded_weights())
    models["merged"] = llama.merged_decoder(SMALL, Form.STANDARD, SMALL.seeded_weights())
    return models


def record(file: Path, listing: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    tokens = Greedy(onnxruntime.InferenceSession(file, options)).tokens(PROMPT, 64)
    lines = (str(file.resolve()), *(" ".join(map(str, line)) for line in (PROMPT, tokens)))
    listing.write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", type=Path, help="where the zoo has been exported")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)

    files = {name: arguments.models / name / "model.onnx" for name in EXPORTED}
    for name, model in small_decoders().items():
        files[name] = folder / f"{name}.onnx"
        onnx.save(model, files[name])
    for name, file in files.items():
        record(file, folder / f"{name}.txt")


if __name__ == "__main__":
    main()
