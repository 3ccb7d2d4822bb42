"""Standing in for onnxruntime, through a folder that goes first on the module search path.

The folder has an `onnxruntime` package and the metadata of its distribution, so the import system
and `importlib.metadata` find it as they would any other.
"""

import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from tachylite._errors import Error

FOLDER = Path(__file__).absolute().with_name("_site")


def export_to_children() -> None:
    paths = os.environ.get("PYTHONPATH", "")
    if paths.split(os.pathsep)[0] != str(FOLDER):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FOLDER), paths]))


def is_standing_in() -> bool:
    return getattr(sys.modules.get("onnxruntime"), "package_name", None) == "tachylite"


def replace_onnxruntime() -> None:
    """Makes `import onnxruntime` give Tachylite, here and in the processes that this one starts.

    Raises:
        Error: the real onnxruntime has been imported, so the program may already hold parts of it.
    """
    if sys.modules.get("onnxruntime") is not None and not is_standing_in():
        raise Error(
            "onnxruntime is already imported: call replace_onnxruntime() before importing anything "
            "that uses it, or start the program with `python -m tachylite`"
        )
    if not is_standing_in():
        sys.path.insert(0, str(FOLDER))
        sys.modules.pop("onnxruntime", None)
        importlib.import_module("onnxruntime")
    export_to_children()


def real_package() -> Path | None:
    """The folder of the onnxruntime that is installed, if one is."""
    others = [entry for entry in sys.path if not Path(entry).match("tachylite/_site")]
    spec = PathFinder.find_spec("onnxruntime", others)
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def real_library() -> ModuleType:
    """The compiled module of the installed onnxruntime, which its tools need to rewrite files."""
    package = real_package()
    folders = [str(package / "capi")] if package else []
    spec = PathFinder.find_spec("onnxruntime_pybind11_state", folders)
    if spec is None or spec.loader is None:
        raise Error("this tool is part of onnxruntime, which is not installed")
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    return library
