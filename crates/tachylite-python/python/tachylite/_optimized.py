"""`optimized_model_filepath`. Tachylite optimises its own IR, and has no better ONNX to write."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from tachylite import _errors, _native, _stand_in
from tachylite._options import GraphOptimizationLevel, SessionOptions


def write_optimized(
    source: str | bytes, session: _native.Session, options: SessionOptions, disabled: Iterable[str]
) -> None:
    """onnxruntime's tools rewrite files this way, so they get its optimiser. Others get a copy."""
    path = Path(options.optimized_model_filepath)
    if options._initializers or options._external_files or path.suffix == ".ort":
        raise _errors.NotImplemented(
            "optimized_model_filepath cannot write added initializers, or ORT's own format"
        )
    # A library of custom operators can serve only one engine in a process.
    if _stand_in.is_standing_in() and _stand_in.real_package() and not options._libraries:
        optimize_with_onnxruntime(source, options, set(disabled))
    elif isinstance(source, bytes):
        path.write_bytes(source)
    elif session.has_external_data() and not path.parent.samefile(Path(source).parent):
        raise _errors.NotImplemented("optimized_model_filepath must be beside the external data")
    elif not (path.exists() and path.samefile(source)):
        shutil.copyfile(source, path)


def optimize_with_onnxruntime(
    source: str | bytes, options: SessionOptions, disabled: set[str]
) -> None:
    library = _stand_in.real_library()
    real = library.SessionOptions()
    real.optimized_model_filepath = os.fspath(options.optimized_model_filepath)
    # Higher levels lay the weights out for onnxruntime's kernels on this processor.
    level = min(options.graph_optimization_level, GraphOptimizationLevel.ORT_ENABLE_EXTENDED)
    real.graph_optimization_level = library.GraphOptimizationLevel(int(level))
    real.intra_op_num_threads = 1
    for key, value in options._entries.items():
        real.add_session_config_entry(key, value)
    for name, size in options._dims.items():
        real.add_free_dimension_override_by_name(name, size)
    session = library.InferenceSession(real, source, isinstance(source, str), False)
    session.initialize_session([_native.CPU_PROVIDER], [{}], disabled)
