"""Writes a published language model as `FOLDER/NAME/model.onnx`, unless it is there."""

import argparse
from pathlib import Path

from testdata.decoders.files import PROMPTS, LanguageModel

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=list(PROMPTS))
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    LanguageModel(arguments.name, arguments.folder, seeded=False).file()
