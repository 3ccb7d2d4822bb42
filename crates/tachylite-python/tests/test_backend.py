"""ONNX's own test runner, through `tachylite.backend`.

The Rust suite runs every node test. These are the ones that pass each kind of value.
"""

import warnings

from tachylite import backend

CHOSEN = (
    "test_add_",
    "test_identity",
    "test_optional_",
    "test_sequence_",
    "test_string_",
    "test_cast_FLOAT_to_",
    "test_cast_INT",
)

# Making the cases divides by zero and overflows on purpose.
with warnings.catch_warnings(action="ignore"):
    from onnx.backend.test import BackendTest

    runner = BackendTest(backend, __name__)  # type: ignore[arg-type]

cases = runner.test_cases["OnnxBackendNodeModelTest"]
for name in [name for name in vars(cases) if name.startswith("test_")]:
    if not (name.startswith(CHOSEN) and name.endswith("_cpu")):
        delattr(cases, name)
