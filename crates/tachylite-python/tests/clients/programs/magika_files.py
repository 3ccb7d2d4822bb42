"""Tells the types of some files from their contents, with Magika."""

import gzip
import json
from pathlib import Path

from magika import Magika

source = Path(json.__file__).read_bytes()
files = [
    source,
    gzip.compress(source, mtime=0),
    json.dumps({"name": "basalt", "tags": ["rock", "dark"], "density": 3.0}, indent=2).encode(),
    b"name,age\n" + b"Ada,36\nGrace,85\nEdsger,72\n" * 9,
    b"<!DOCTYPE html><html><head><title>Hello</title></head><body><p>Hello</p></body></html>",
    b'#include <stdio.h>\nint main(void) {\n    puts("Hello");\n    return 0;\n}\n',
]
magika = Magika()
found = [magika.identify_bytes(contents) for contents in files]
types, scores = [file.output.label for file in found], [file.score for file in found]
print(json.dumps({"types": types, "scores": scores}))
