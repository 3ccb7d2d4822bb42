"""Python imports this as it starts, in any process that has this folder on `PYTHONPATH`.

A script's own folder, and whatever it adds to `sys.path`, come before `PYTHONPATH`, and may hold
the real onnxruntime. A finder comes before all of them.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder

FOLDER = __file__[: -len("/sitecustomize.py")]


class StandInFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [FOLDER]) if name == "onnxruntime" else None


sys.meta_path.insert(0, StandInFinder)

# The environment may have a module of this name too.
hidden = PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != FOLDER])
if hidden and hidden.loader and hidden.origin != __file__:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
