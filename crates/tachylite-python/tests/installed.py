"""Checks a model in a folder of ONNX's test layout. `cargo xtask install` tries a wheel so."""

import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx

import tachylite

# The wheel must carry the stand-in with its metadata, and register the backend.
tachylite.replace_onnxruntime()
assert metadata.version("onnxruntime") == sys.modules["onnxruntime"].__version__
assert "tachylite" in metadata.entry_points(group="torch_dynamo_backends").names

folder = Path(sys.argv[1])
tensors = {
    file.stem: onnx.numpy_helper.to_array(onnx.load_tensor(file))
    for file in (folder / "test_data_set_0").glob("*.pb")
}
session = tachylite.InferenceSession(folder / "model.onnx")
feed = {port.name: tensors[f"input_{number}"] for number, port in enumerate(session.get_inputs())}
expected = tensors["output_0"]
error = np.abs(session.run(None, feed)[0] - expected).max() / np.abs(expected).max()
assert error <= 1e-4, f"off by {error}"
print(f"the output is right to {error:.1e}")
